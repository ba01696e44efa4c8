// For its gradient, a loop pushes its activations on lists, one list for each. The gradient's loop
// pops them. That one can do without the lists whose elements it can compute from the others'.
#pragma once

#include "local/recompute/min_cut.h"

namespace graphshard {

// A loop, and the loop that computes its gradient.
class LoopPair {
 public:
  static std::vector<LoopPair> all_in(LocalProgram& program, Function& region);

  const Node& forward() const { return *forward_; }
  // The forward loop's body is the block.
  CutProblem problem() const;
  // Once, with an answer to that problem.
  void apply(const CutProblem::Answer& answer);

 private:
  struct List {
    Node* push;
    Node* pop;

    Value element() const { return push->input(1); }
  };

  LoopPair(LocalProgram& program, Node& forward, Node& backward)
      : program_(&program), forward_(&forward), backward_(&backward) {}

  // For a value of the forward loop's body, the same in the backward loop's.
  Value bring_over(Value value);
  Value pass_in_new_list(Value value);

  LocalProgram* program_;
  Node* forward_;
  Node* backward_;
  std::vector<List> lists_;
  std::vector<Node*> block_;
  absl::flat_hash_map<Value, Value> brought_;
};

}  // namespace graphshard
