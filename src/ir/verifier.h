#pragma once

#include "ir/module.h"

namespace graphshard {

// Checks a node against its op's signature: required attrs, and the number and types of inputs.
// An op of unknown signature passes.
void verify_node(const Node& node);
void verify_nodes(const Graph& graph);

// For work that keeps something for each tensor: an error if the node's, with `count` others, are
// too many.
void check_tensor_count(const Node& node, size_t count);

// Checks every node of every graph, the functions that they name, and that only TF1 loops form
// cycles. Raises an Error at the first fault.
void verify_module(Module& module);

}  // namespace graphshard
