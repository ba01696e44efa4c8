// The second step from Switch and Merge to If: which nodes go into which If.
#pragma once

#include <deque>
#include <vector>

#include "passes/control_flow/guarded_graph.h"

namespace graphshard {

// A branch of a planned If or Case, or the graph itself.
struct BranchId {
  int cond = -1;  // In `BranchPlan::conds`; -1 for the graph itself.
  int branch = 0;

  bool operator==(const BranchId&) const = default;
};

struct PlannedCond {
  const Predicate* predicate;
  BranchId parent;
  size_t depth;                // Of its branches; the graph itself has 0.
  std::vector<Node*> members;  // Its joins and all nodes of its branches, however deep.
};

// One predicate may need several Ifs: a gradient's branch runs after what the forward branch feeds.
// The Ifs of a plan form no cycle.
struct BranchPlan {
  std::vector<Node*> order;       // Topological.
  std::deque<PlannedCond> conds;  // Each after its parent.
  // By node id. A join has the If that it is a result of, and `kEveryBranch`.
  std::vector<BranchId> places;
};

// An If runs whole, so it must not hold a node that a fetch would have left out: nodes share one
// only if `needs`, which is by id, has one number for them.
BranchPlan plan_branches(const GuardedGraph& guarded, std::vector<int> needs);

}  // namespace graphshard
