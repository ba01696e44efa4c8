// The first step from Switch and Merge to If: a form in which every node states when it runs.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <span>
#include <string>
#include <vector>

#include "passes/control_flow/guard.h"

namespace graphshard {

// The branch in the last choice of a join's guard.
inline constexpr int kEveryBranch = -2;

// A graph without loops, rewritten in place so that
//   - there is no Switch: a node's guard says when it runs, and it has among its ancestors the
//     predicate of each choice;
//   - every Merge is a join: input k, an Identity, is the value for branch k of the last predicate
//     of the Merge's guard;
//   - a Const of a branch has no guard and no control edges, and is to be copied to its users.
struct GuardedGraph {
  GuardedGraph(Graph& graph, std::span<const std::string> kept_nodes);

  const Guard& guard_of(const Node& node) const { return *guards[node.id()]; }
  static bool is_join(const Node& node) { return node.is("Merge"); }

  Graph& graph;
  GuardPool pool;
  std::vector<const Guard*> guards;  // By node id.
  absl::flat_hash_set<const Node*> loose_constants;
  // Predicates that were made to say whether a Merge has any input.
  absl::flat_hash_set<const Predicate*> merge_predicates;
  std::vector<Node*> kept;
};

}  // namespace graphshard
