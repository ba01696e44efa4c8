#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// The edge from a TF1 loop's NextIteration to its Merge.
bool closes_loop(const Node& source, const Node& user);

// The tensor that a chain of Identity nodes forwards.
Value skip_identities(Value value);

// What `roots` need, themselves included, each node after its data and control inputs. The order
// depends on the roots and the edges, not on the file's order. An edge that closes
// a loop does not order; any other cycle is an error.
std::vector<Node*> needed_in_order(const Graph& graph, std::span<Node* const> roots);

// The same for all nodes.
std::vector<Node*> topological_order(const Graph& graph);

// Removes what `roots` do not need. A function keeps its arguments and what its results need.
void prune(Graph& graph, std::vector<Node*> roots = {});

// The same for a function without cycles, and much quicker.
void remove_unused(Function& function);

// For a walk in an order other than that of creation: starts to load the nodes after `at`.
inline void prefetch_after(std::span<Node* const> order, size_t at) {
  constexpr size_t kFar = 8;
  if (at + kFar >= order.size()) return;
  __builtin_prefetch(order[at + kFar]);
  __builtin_prefetch(reinterpret_cast<const char*>(order[at + kFar]) + alignof(Node));
  __builtin_prefetch(order[at + kFar / 2]->inputs().data());
  __builtin_prefetch(order[at + kFar / 2]->name().data());
}

}  // namespace graphshard
