// Joins values that exist under different guards.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "ir/builder.h"
#include "passes/control_flow/guarded_graph.h"

namespace graphshard {

// Values that exist exactly when `guard` holds.
struct GuardedValues {
  std::vector<Value> values;
  const Guard* guard;
};

// Adds guarded nodes that stand in for `model`, under its name's scope.
class JoinBuilder {
 public:
  JoinBuilder(GuardedGraph& guarded, const Node& model);

  Node* add(const Guard* guard, std::string_view op, const std::vector<Value>& inputs,
            const NewAttrs& attrs = {});
  Value number(const Guard* guard, double value, DataType type);

  // The first of `alternatives` that exists, as a Merge gives it.
  GuardedValues merge(std::vector<GuardedValues> alternatives);
  // The value without a guard: where it does not exist, the graph fails as it runs.
  Value require(Value value, const Guard* guard);

 private:
  using Filler = std::function<Value(const Guard*)>;

  Node* place(Node* node, const Guard* guard);
  GuardedValues join(const Guard* outer, const Predicate* predicate,
                     const std::vector<std::vector<Value>>& branches);
  bool join_siblings(std::vector<GuardedValues>& alternatives);
  GuardedValues join_strangers(const GuardedValues& a, const GuardedValues& b);
  Value widen(Value value, const Guard* from, const Guard* to, const Filler& filler);

  GuardedGraph& guarded_;
  GuardPool& pool_;
  const Node& model_;
  Builder builder_;
};

}  // namespace graphshard
