// TensorFlow runs a node as soon as its operands are there, and merges equal nodes. So a copy must
// wait for the gradient that it will meet. A *gate* is an Identity of that gradient, and holds the
// copy back by a control edge.
#pragma once

#include "analysis/result_sets.h"
#include "local/sweep.h"

namespace graphshard {

class Gates {
 public:
  // Only nodes that the region has now may be asked about.
  Gates(LocalProgram& program, Function& region, const Sweep& sweep);

  // The gradient that comes last before the node's results are needed, and which its devices have.
  // Null for a node that can run with the forward pass.
  Value gradient_before(const Node& node) const { return gradients_[node.id()]; }

  // What a node takes on by waiting for some gradients.
  struct Wait {
    ResultSets::Set results = ResultSets::kAll;  // That need them all.
    int writes = 0;                              // On the longest path to them.
  };
  Wait wait_for(Value gradient) const;
  Wait combined(Wait a, Wait b);
  // False if a fetch would then run more than it did, or a write would come before the node.
  bool may_wait(const Node& node, Wait wait);

  // `node` may be a new one. It must have its operands.
  void hold_back(Node& node, Value gradient);

 private:
  Value latest_gradient_among(std::span<const Value> operands) const;

  LocalProgram& program_;
  const Sweep& sweep_;
  ResultNeeds needs_;
  std::vector<Value> gradients_;  // By id, as `writes_` is.
  std::vector<int> writes_;
  absl::flat_hash_map<std::pair<Value, int>, Node*> gates_;  // By gradient and stage.
};

}  // namespace graphshard
