#pragma once

#include "ops/facts.h"
#include "ops/rule.h"

namespace graphshard {

// The shapes of one graph's tensors as far as they are known, for any graph: TF1 loops and TPU ops
// are fine, and shapes that do not fit are just unknown. It answers for the nodes that the graph
// had when it was made.
class StaticShapes {
 public:
  // Is asked first for each node. It returns true if it has set all that is known of the results.
  using Oracle = std::function<bool(Node&, std::span<const Facts* const>, std::span<Facts>)>;

  // For an argument that is a variable's handle, `arg_shapes` has the variable's shape.
  explicit StaticShapes(Graph& graph, std::span<const StaticShape> arg_shapes = {},
                        const Oracle& oracle = {});
  StaticShapes(const StaticShapes&) = delete;
  StaticShapes& operator=(const StaticShapes&) = delete;
  ~StaticShapes();

  StaticShape of(Value value) const;
  // The shape of the variable that a handle names.
  StaticShape held_by(Value handle) const;
  // Nothing if the node's shapes do not fit, or it has no rule.
  std::optional<Rule> rule_of(Node& node) const;

 private:
  class Walk;
  std::unique_ptr<Walk> walk_;
};

}  // namespace graphshard
