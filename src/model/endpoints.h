// An output has no object graph, and so none of the original's Python functions. But a signature
// that only calls one of them can be called like it, given its arguments' and results' structure.
#pragma once

#include <optional>

#include "model/model.h"

namespace graphshard {

// The collection `graphshard_endpoints`, with a JSON text for each such function and signature:
// runtime/endpoints.py reads them. None if there are none.
std::optional<Collection> describe_endpoints(const Model& model);

}  // namespace graphshard
