#pragma once

#include <span>
#include <string>

#include "ir/graph.h"

namespace graphshard {

bool has_v1_control_flow(const Graph& graph);

// Turns the Switch and Merge nodes of a graph without loops into If and Case. A caller of an
// entry, unlike that of another function, may ask for only some of its results.
void functionalize_conds(Graph& graph, std::span<const std::string> kept_nodes,
                         bool is_entry = false);

}  // namespace graphshard
