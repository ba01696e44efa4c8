#pragma once

#include <absl/container/flat_hash_map.h>

#include <span>
#include <vector>

#include "analysis/node_inference.h"
#include "ir/module.h"

namespace graphshard {

// Rules for the calls that are not inlined, as that would make the program grow exponentially. A
// function is walked once for each set of operand shapes. Its factors are the dimensions that pass
// through all its ops freely, so that each device can call it on its shards as it is.
class CallRules {
 public:
  CallRules(Symbols& symbols, Containers& containers)
      : symbols_(symbols), containers_(containers) {}

  // As `infer_node`, for any node.
  NodeInference infer(Node& node, std::span<const Facts* const> operands, std::span<Facts> results);

 private:
  class BodyWalk;

  // For each argument, then each result: its sizes, and a number for the factor of each dimension.
  struct Summary {
    bool is_pure = true;
    std::vector<Facts> facts;
    std::vector<std::vector<int>> factors;
  };

  const Summary& summary_of(Function& function, std::span<const Facts* const> operands);

  Symbols& symbols_;
  Containers& containers_;
  absl::flat_hash_map<std::pair<const Function*, std::vector<Dim>>, std::unique_ptr<Summary>>
      summaries_;
};

}  // namespace graphshard
