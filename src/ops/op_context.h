#pragma once

#include "ir/diagnostics.h"
#include "ops/facts.h"
#include "ops/rule.h"

namespace graphshard {

// One dimension in a description: its size, and the factor that it runs along.
struct Axis {
  int factor = kWhole;
  Dim size = Dim::unknown();
  Dim minor = 1;  // `size` is the factor's times this.
};

inline constexpr Axis kAnyLength = {};

using Axes = absl::InlinedVector<Axis, 6>;

// Raised where a description needs what is not known. The node then runs replicated.
struct NoRule {
  std::string_view reason;
};

// A node, what is known of its operands, and the results that inference fills in.
struct NodeQuery {
  Node& node;
  std::span<const Facts* const> operands;
  std::span<Facts> results;
  Symbols& symbols;
  Containers& containers;
};

// What a description works with: it reads the operands' facts, and states the node's rule and with
// it the results' shapes. An operand that it does not bind stays replicated.
class OpContext {
 public:
  explicit OpContext(const NodeQuery& query);

  // A description that never asks for the node holds for all nodes with the same op, attrs and
  // operands, and runs once for them all.
  Node& node() const {
    saw_node_ = true;
    return node_;
  }
  bool saw_node() const { return saw_node_; }
  bool is(std::string_view op) const { return node_.is(op); }
  DataType operand_type(int operand) const { return node_.input(operand).type(); }
  AttrValue attr(std::string_view key) const { return node_.attr(key); }
  Symbols& symbols() const { return symbols_; }
  Containers& containers() const { return containers_; }
  int num_operands() const { return static_cast<int>(operands_.size()); }
  int num_results() const { return static_cast<int>(results_.size()); }

  // Reading operands. These raise NoRule if the answer is not known.
  const Facts& facts(int operand) const;
  const Dims& dims(int operand) const;
  int rank(int operand) const { return static_cast<int>(dims(operand).size()); }
  std::vector<int64_t> integers(int operand) const;
  int64_t integer(int operand) const;
  // The elements of an integer vector of known length; some may be unknown.
  Dims elements(int operand) const;
  // The value of an integer scalar, or unknown.
  Dim scalar(int operand) const;
  // Counts a negative axis from the end; an error if it is out of range.
  int axis(int64_t index, size_t rank) const;
  // For each of `rank` axes, whether it is listed.
  std::vector<bool> axis_flags(const std::vector<int64_t>& listed, size_t rank) const;
  // An error unless the operand has a rank in this range.
  void require_rank(int operand, int least, int most) const;

  // Making axes.
  Axis free(Dim size);
  Axes free(const Dims& sizes);
  static Axis whole(Dim size) { return {kWhole, size}; }
  static Axes whole(const Dims& sizes);
  // Along the same factor at another size; the rule's handler must bridge the two.
  Axis resized(Axis axis, Dim size);
  // `axis` as the major part of a larger dimension.
  Axis times(Axis axis, Dim minor) const;

  // Saying more of an axis's factor.
  void reduce(Axis axis, Reduction reduction) { factor(axis).reduction = reduction; }
  // The same, where the op on each shard does not give a term.
  void reduce_in_handler(Axis axis, Reduction reduction) {
    reduce(axis, reduction);
    needs_code(axis);
  }
  void keep_whole(Axis axis);
  void keep_whole(const Axes& axes);
  void needs_code(Axis axis) { factor(axis).needs_code = true; }
  void needs_at_least(Axis axis, int64_t size) { factor(axis).least = size; }
  void has_equal_parts(Axis axis, int count) { factor(axis).parts = count; }
  void pad_even_if_empty(Axis axis) { factor(axis).pads_if_empty = true; }

  // From here on the two sizes are one. The output checks that they are.
  void equate(Dim a, Dim b) { equated_ |= symbols_.equate(a, b, node_.graph()); }

  // Binding tensors. Sizes along one factor must agree, or it is an error.
  Axes operand(int operand);
  void bind(int operand, const Axes& axes);
  // Binds all but the last `trailing` dimensions of each operand, NumPy's way.
  Axes broadcast(std::span<const int> operands, std::span<const int> trailing = {});
  // Binds the dimensions after those that `broadcast` bound.
  void bind_trailing(int operand, const Axes& axes);
  // Binds an operand that is broadcast to `axes`.
  void bind_stretched(int operand, const Axes& axes);
  void shape_operand(int operand, const Axes& axes, bool is_hint = false);
  void result(int result, const Axes& axes);
  Facts& result_facts(int result) { return results_[result]; }

  // Handles. A handle that a description ignores makes its container stay replicated.
  int container(int operand);
  // The variable that this VarHandleOp names, or none if it is not to be sharded.
  int named_variable() const { return containers_.variable(node_); }
  Axes held(int operand);
  void bind_held(int operand, const Axes& axes);
  void result_handle(int result, int container, const Axes& held = {});
  bool took_handle(int operand) const { return is_one_of(operand, handles_taken_); }
  // The op's effect is on what a handle holds, so its other results need no factors.
  void writes_through_handle() { writes_through_handle_ = true; }

  void use_handler(std::string_view handler) { rule_.handler = handler; }
  void always_use_handler(std::string_view handler) { rule_.always_use(handler); }
  void take_any_layout() { rule_.takes_any_layout = true; }
  void set_linearity(Linearity linearity) { rule_.linearity = linearity; }

  Rule finish();
  // Whether the description learnt that two sizes are equal.
  bool equated() const { return equated_; }

 private:
  Factor& factor(Axis axis) {
    return axis.factor == kWhole ? ignored_ : rule_.factors[axis.factor];
  }
  void bind_dimension(int operand, int dimension, Dim size, Axis axis);
  void set_factor(int tensor, int dimension, Axis axis);
  void set_factors(int tensor, const Axes& axes);
  void stretch_dimension(int operand, int dimension, Axis axis);
  Dim broadcast_size(Dim a, Dim b);
  [[noreturn]] void fail_on_shapes() const;
  bool can_split(int factor) const;

  Node& node_;
  std::span<const Facts* const> operands_;
  std::span<Facts> results_;
  Symbols& symbols_;
  Containers& containers_;
  Rule rule_;
  Factor ignored_;  // Takes what is said of an axis that has no factor.
  uint64_t kept_whole_ = 0;
  absl::InlinedVector<int, 2> handles_taken_;
  bool writes_through_handle_ = false;
  bool equated_ = false;
  mutable bool saw_node_ = false;
};

Dims sizes_of(const Axes& axes);
Axes joined(Axes first, const Axes& second);
// `axes[begin:end]`.
Axes part(const Axes& axes, size_t begin, size_t end);
inline Axes tail(const Axes& axes, size_t begin) { return part(axes, begin, axes.size()); }

}  // namespace graphshard
