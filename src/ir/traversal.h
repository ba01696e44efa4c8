#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// What `roots` need, themselves included, each node after its data and control inputs. The order
// depends on the roots and the edges, not on the file's order. The edge from a TF1 loop's
// NextIteration to its Merge does not order; any other cycle is an error.
std::vector<Node*> needed_in_order(const Graph& graph, std::span<Node* const> roots);

// The same for all nodes.
std::vector<Node*> topological_order(const Graph& graph);

// Removes what `roots` do not need. A function keeps its arguments and what its results need.
// Returns whether anything went.
bool prune(Graph& graph, std::vector<Node*> roots = {});

// The same for a function without cycles, and much quicker.
void remove_unused(Function& function);

}  // namespace graphshard
