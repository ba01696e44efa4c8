#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// A number for each node, by id, that two nodes share if the same `roots` need them; 0 if none
// does. Fusing nodes of one number makes no fetch run more than it did.
std::vector<int> number_by_need(const Graph& graph, std::span<Node* const> roots);

}  // namespace graphshard
