// What a model's signatures, saver and collections say about its graph.
#pragma once

#include <string>
#include <vector>

#include "io/model.h"

namespace graphshard {

// The top-level nodes that a loader or a caller names: signatures, the saver, the init op, assets.
std::vector<std::string> nodes_named_by(const Model& model);

}  // namespace graphshard
