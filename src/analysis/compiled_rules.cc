// XLA and TensorFlow's kernels differ on some operands, and a compiled node must be split only in
// ways that keep XLA's results.

#include "analysis/compiled.h"
#include "analysis/node_inference.h"
#include "ops/description.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {
namespace {

void describe_approximate_top_k(OpContext& c) {
  Axes axes = c.operand(0);
  const int along = c.axis(c.attr("reduction_dimension").integer(), axes.size());
  const bool gives_k = c.attr("aggregate_to_topk").boolean();
  axes[along] = OpContext::whole(gives_k ? Dim(c.attr("k").integer()) : Dim::unknown());
  c.result(0, axes);
  c.result(1, axes);
  c.always_use_handler("approximate_top_k");
}

void describe_xla_sort(OpContext& c) {
  c.require_rank(0, 1, INT32_MAX);
  const Axes axes = c.operand(0);
  c.keep_whole(axes.back());
  if (c.num_operands() > 1) c.bind(1, axes);
  for (int r = 0; r < c.num_results(); ++r) c.result(r, axes);
}

// The result has the batch dimensions, then the others of the left operand, then of the right one.
void describe_xla_dot(OpContext& c) {
  const std::string_view numbers = c.attr("dimension_numbers").string();
  const Axes left = c.operand(0);
  Axes right = OpContext::whole(c.dims(1));
  std::vector<bool> left_is_paired(left.size());
  std::vector<bool> right_is_paired(right.size());
  // The fields of a DotDimensionNumbers that list the left and the right dimensions are adjacent.
  const auto pair_up = [&](uint32_t field) {
    const std::vector<int64_t> of_left = repeated_integers(numbers, field);
    const std::vector<int64_t> of_right = repeated_integers(numbers, field + 1);
    if (of_left.size() != of_right.size()) throw NoRule{"its dimensions do not pair up"};
    Axes paired;
    for (size_t i = 0; i < of_left.size(); ++i) {
      const int l = c.axis(of_left[i], left.size());
      const int r = c.axis(of_right[i], right.size());
      left_is_paired[l] = right_is_paired[r] = true;
      paired.push_back(right[r] = left[l]);
    }
    return paired;
  };
  for (const Axis& contracted : pair_up(1)) c.reduce(contracted, Reduction::kAdd);
  Axes result = pair_up(3);
  for (size_t d = 0; d < left.size(); ++d) {
    if (!left_is_paired[d]) result.push_back(left[d]);
  }
  for (size_t d = 0; d < right.size(); ++d) {
    if (!right_is_paired[d]) result.push_back(right[d] = c.free(right[d].size));
  }
  c.bind(1, right);
  c.result(0, result);
}

// For the ops that only XLA runs; null for all others.
DescribeFunction xla_description(std::string_view op) {
  static const absl::flat_hash_map<std::string_view, DescribeFunction> kDescriptions = {
      {"ApproxTopK", describe_approximate_top_k},
      {"XlaDot", describe_xla_dot},
      {"XlaDotV2", describe_xla_dot},
      {"XlaEinsum", [](OpContext& c) { describe_op(op_row("Einsum"), c); }},
      {"XlaKeyValueSort", describe_xla_sort},
      {"XlaReducePrecision", [](OpContext& c) { c.result(0, c.operand(0)); }},
      {"XlaSort", describe_xla_sort},
  };
  return value_or(kDescriptions, op);
}

// The handlers that are not listed rely on how TensorFlow's kernel treats ties, NaNs, infinities or
// bad indices.
bool keeps_xla_results(std::string_view handler) {
  static const std::vector<std::string_view> kHandlers = split(
      "batch_norm batch_norm_grad batch_to_space broadcast_gradient concat cumulative diagonal "
      "ensure_shape euclidean_norm kernel mean mirror_pad one_hot open_reshape pad reverse roll "
      "slice softmax space_to_batch split strided_slice strided_slice_grad tile window "
      "with_hidden_result with_hidden_shapes matrices_of_diagonals",
      ' ');
  return is_one_of(handler, kHandlers);
}

// Whether a shard can draw its own rows: of XLA's random numbers, only these follow from their
// place in Philox's stream. A draw that Grappler may fold must stay as it is.
bool can_draw_by_rows(const Node& node, std::span<const Facts* const> operands) {
  constexpr int64_t kThreeFry = 2;
  if (!node.has_attr(kPinnedAttr)) return false;
  if (!node.is("StatelessRandomUniformV2") || node.attr("dtype").type() != DataType::kFloat)
    return false;
  const std::optional<std::vector<int64_t>> algorithm = operands[3]->constant();
  return algorithm && algorithm->size() == 1 && algorithm->front() != kThreeFry;
}

void forbid_all_splits(Rule& rule) {
  for (int factor = 0; factor < std::ssize(rule.factors); ++factor) rule.forbid_split(factor);
}

void keep_first_split(Rule& rule) {
  for (int factor = 1; factor < std::ssize(rule.factors); ++factor) rule.forbid_split(factor);
}

// XLA refuses to scatter into a dimension of size 0.
void avoid_empty_targets(Rule& rule) {
  for (Factor& factor : rule.factors) {
    if (factor.needs_code) factor.least = std::max<int64_t>(factor.least, 1);
  }
}

// The handlers that this names are in `spmd/handlers/compiled.cc`.
void adapt_rule(const Node& node, std::span<const Facts* const> operands, Rule& rule) {
  const std::string_view handler = rule.handler;
  if (has_trait(node, kTensorList)) {
    if (is_compiled(node) && handler.empty()) rule.always_use("compiled_list_access");
  } else if (node.op().ends_with("Bincount")) {
    forbid_all_splits(rule);  // XLA's result for a shard, or an empty one, has another shape.
  } else if (is_compiled(node) && is_named_stateless(node) && !node.has_attr(kPinnedAttr)) {
    forbid_all_splits(rule);
    rule.always_use("compiled_foldable_draw");
  } else if (handler == "random") {
    if (node.is_stateful() || can_draw_by_rows(node, operands)) return keep_first_split(rule);
    forbid_all_splits(rule);
    rule.handler = {};
    rule.always_uses_handler = false;
  } else if (handler == "gather") {
    rule.handler = "compiled_gather";
  } else if (handler == "gather_nd") {
    rule.handler = "compiled_gather_nd";
  } else if (handler == "sparse_cross_entropy") {
    rule.handler = "compiled_sparse_cross_entropy";
  } else if (handler == "unsorted_segments") {
    avoid_empty_targets(rule);
  } else if (handler == "scatter_nd" || handler == "update_rows") {
    if (!is_compiled(node)) return;
    rule.handler = "compiled_scatter";
    avoid_empty_targets(rule);
  } else if (!keeps_xla_results(handler)) {
    for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
      if (rule.factors[factor].needs_code) rule.forbid_split(factor);
    }
  }
}

}  // namespace

NodeInference infer_compiled_node(const NodeQuery& query) {
  if (const DescribeFunction describe = xla_description(query.node.op())) {
    OpContext context(query);
    try {
      describe(context);
    } catch (const NoRule& refusal) {
      return infer_replicated_node(query, refusal.reason);
    }
    return described_by(context, query);
  }
  NodeInference inference = infer_node(query);
  adapt_rule(query.node, query.operands, inference.rule);
  return inference;
}

}  // namespace graphshard
