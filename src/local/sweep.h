// Tells a training step's forward pass from its backward pass. A saved graph does not say which is
// which, but the backward pass's products take the operands of the forward pass's again.
#pragma once

#include <optional>
#include <vector>

#include "local/program.h"

namespace graphshard {

// A region's nodes in the order in which one would write them. It holds no interface nodes.
class Sweep {
 public:
  // A region may take several steps, each with its two passes. The forward pass is then all that
  // comes before the turn of the largest, or before the given one of `turns`.
  explicit Sweep(Function& region, std::optional<int> given_turn = {});

  // Where clear forward passes end, in order. A turn holds while the nodes before it stay the same.
  const std::vector<int>& turns() const { return turns_; }

  // The forward pass layer by layer, and then the rest. Each node comes after what it needs.
  const std::vector<Node*>& order() const { return order_; }
  // All nodes, if the region computes no gradients.
  std::span<Node* const> forward() const { return std::span(order_).first(turn_); }
  std::span<Node* const> backward() const { return std::span(order_).subspan(turn_); }

  // These three are for nodes that the region had when this was made.
  // In `order`; -1 for an argument.
  int position(const Node& node) const { return positions_[node.id()]; }
  bool is_forward(const Node& node) const { return position(node) < static_cast<int>(turn_); }
  // A node after the forward pass that needs no gradient, such as an activation function's
  // derivative or the read of a slot. It comes right before its first user.
  bool is_aside(const Node& node) const { return are_aside_[node.id()]; }

 private:
  void add_summaries(std::span<Node* const> shallow, const std::vector<int>& depths);
  void reach(Node& goal, const std::vector<int>& depths);

  std::vector<Node*> order_;
  size_t turn_ = 0;
  std::vector<int> turns_;
  std::vector<int> positions_;  // By id, as `are_aside_` is.
  std::vector<bool> are_aside_;
};

// A product or a convolution, or a loop or a conditional that holds one.
bool has_contraction(Node& node);

}  // namespace graphshard
