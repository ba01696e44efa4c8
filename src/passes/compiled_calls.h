#pragma once

#include <absl/container/flat_hash_map.h>

#include <span>
#include <vector>

#include "analysis/compiled.h"

namespace graphshard {

// How the nodes within a call, a loop or a conditional are compiled.
Compiled compilation_within(const Node& owner);

// Marks what is inlined from compiled functions into one graph, but for the nodes that TensorFlow's
// own kernels are to run. The checks that XLA ignores are taken out.
class CompiledCalls {
 public:
  // What must be read from a call before it is inlined.
  struct Call {
    Compiled mark = Compiled::kNo;
    // Numbers the function that Grappler optimises it as a part of: the nearest compiled one.
    int scope = 0;
  };

  Call begin(const Node& call);
  void mark(const Call& call, std::span<Node* const> inlined);

  // XLA draws other numbers from a seed than TensorFlow does when it folds constants. Once all is
  // inlined, this keeps it from folding the draws whose seeds it could not see in the original.
  void pin_random_ops(const Graph& graph);

 private:
  // Of a call without state whose operands are constants: TensorFlow folds all of it.
  static constexpr int kFolded = -1;

  int scope_of(const Node& node) const;

  absl::flat_hash_map<const Node*, int> scopes_;
  std::vector<Node*> random_ops_;
  int num_scopes_ = 0;
};

}  // namespace graphshard
