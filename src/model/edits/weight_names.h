// Which tensor of a safetensors file a variable takes.
#pragma once

#include <optional>
#include <span>

#include "model/safetensors.h"

namespace graphshard {

class WeightNames {
 public:
  struct Match {
    std::string name;  // Empty if a rule says that the variable keeps its value.
    const StoredWeight* weight = nullptr;  // Null if a rule gives a name that the file lacks.
    bool is_transposed = false;
  };

  // Each rule is "VARIABLE=TENSOR". The last that matches wins.
  WeightNames(const StoredWeights& weights, std::span<const std::string> rules);

  // For a variable that goes by these names. Without a rule one of them must be the tensor's, where
  // "/" and "." count as the same.
  std::optional<Match> find(std::span<const std::string> names);
  std::vector<std::string> unused_rules() const;

 private:
  struct Rule {
    std::string text;
    std::vector<std::string> from;  // What stands between its stars.
    std::vector<std::string> to;
    bool is_used = false;
  };

  const StoredWeights& weights_;
  std::multimap<std::string, std::string> by_plain_name_;
  std::vector<Rule> rules_;
};

}  // namespace graphshard
