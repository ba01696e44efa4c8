#pragma once

#include <vector>

#include "ir/graph.h"

namespace graphshard {

// The order in which TensorFlow imports nodes: a function's arguments, and then always the first
// node whose inputs it has. A cycle is an error.
std::vector<Node*> import_order(const Graph& graph);

}  // namespace graphshard
