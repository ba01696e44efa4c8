#include "tpu/import/batch_size.h"

#include <cmath>

#include "analysis/static_shapes.h"
#include "ir/builder.h"
#include "ir/diagnostics.h"
#include "ops/traits.h"
#include "passes/rewiring.h"

namespace graphshard {
namespace {

using Dimension = std::pair<Value, int>;

bool hands_on(const Node& node) { return has_trait(node, kForwards) || node.is("EnsureShape"); }

class BatchRewriter {
 public:
  BatchRewriter(const std::vector<Node*>& nodes, std::vector<Feed>& feeds, int64_t size)
      : nodes_(nodes), feeds_(feeds), size_(size), shapes_(nodes[0]->graph()) {
    for (Node* node : nodes) rules_[node] = shapes_.rule_of(*node);
    for (const Feed& feed : feeds) fed_[feed.tensor] = feed.shape;
  }

  void run() {
    for (const Feed& feed : feeds_) {
      if (!feed.shape.dims || feed.shape.dims->empty()) continue;
      if (!first_feed_) old_size_ = feed.shape.dims->front();
      if (!first_feed_) first_feed_ = feed.tensor;
      if (feed.shape.dims->front() != old_size_ || old_size_ < 2)
        fail(
            "--batch needs inputs that all begin with one fixed size of 2 or more, but '{}' has "
            "the shape {}",
            feed.tensor.name(), feed.shape.to_string());
      add({feed.tensor, 0});
    }
    if (!first_feed_) fail("--batch needs an input with a batch, and the fetches have none");
    for (size_t next = 0; next < found_.size();) follow(found_[next++]);
    refuse_baked_means();
    for (Node* node : nodes_) rewrite(*node);
    for (Feed& feed : feeds_) feed.shape = resized(feed.shape, feed.tensor);
  }

 private:
  StaticShape shape_of(Value value) const { return value_or(fed_, value, shapes_.of(value)); }

  int64_t size_of(const Dimension& dimension) const {
    const StaticShape shape = shape_of(dimension.first);
    return shape.dims && dimension.second < std::ssize(*shape.dims)
               ? (*shape.dims)[dimension.second]
               : -1;
  }

  bool is_fed(Node& node) const {
    return std::ranges::any_of(node.outputs(), [&](Value value) { return fed_.contains(value); });
  }

  void add(const Dimension& dimension) {
    if (!batched_.insert(dimension).second) return;
    if (size_of(dimension) % old_size_ != 0) refuse(*dimension.first.node);
    found_.push_back(dimension);
    with_batch_.insert(dimension.first.node);
  }

  [[noreturn]] static void refuse(const Node& node) {
    fail_at(node,
            "--batch cannot follow the batch through this op; fetch a tensor before it, or feed "
            "one after it");
  }

  void follow(Dimension dimension) {
    const auto [value, d] = dimension;
    if (!fed_.contains(value))
      follow_through(*value.node, value.node->num_inputs() + value.index, d);
    for (const Use use : uses_of(value)) {
      if (rules_.contains(use.user) && !has_trait(*use.user, kReadsShape))
        follow_through(*use.user, use.input, d);
    }
  }

  void follow_through(Node& node, int tensor, int d) {
    const int inputs = node.num_inputs();
    if (hands_on(node))
      return add({tensor_of(node, tensor < inputs ? tensor + inputs : tensor - inputs), d});
    if (node.is("Const") || node.is("Range")) return;
    const std::optional<Rule>& rule = rules_.at(&node);
    const int factor = rule ? rule->factor_of(tensor, d) : kWhole;
    if (factor == kWhole || (rule->factors[factor].resizes && !node.is("Tile"))) {
      // It may spread one row over the batch.
      if (tensor >= inputs && node.is("Tile") && size_of({node.input(0), d}) == 1) return;
      refuse(node);
    }
    factors_[&node] |= uint64_t{1} << factor;
    for (int t = 0; t < std::ssize(rule->tensors); ++t) {
      const int along = rule->dimension_of(t, factor);
      if (along >= 0 && size_of({tensor_of(node, t), along}) != 1) add({tensor_of(node, t), along});
    }
  }

  // A sum over the batch that is divided by the number 224 cannot be told from any other quotient.
  void refuse_baked_means() const {
    absl::flat_hash_set<const Node*> summed;
    for (const Node* node : nodes_) {
      const auto is_summed = [&](Value input) { return summed.contains(input.node); };
      const std::optional<Rule>& rule = rules_.at(node);
      const uint64_t factors = value_or(factors_, node);
      for (int f = 0; factors != 0 && f < std::ssize(rule->factors); ++f) {
        if ((factors >> f & 1U) != 0 && rule->factors[f].reduction != Reduction::kNone &&
            traits_of(*node).work != Work::kGathers)
          summed.insert(node);
      }
      if (std::ranges::none_of(node->inputs(), is_summed)) continue;
      summed.insert(node);
      if (has_trait(*node, kElementwise) &&
          std::ranges::any_of(node->inputs(), [&](Value v) { return may_be_count(v); }))
        fail_at(*node, "--batch cannot tell whether its constant stands for the old batch of {}",
                old_size_);
    }
  }

  bool may_be_count(Value value) const {
    while (value.node->num_inputs() == 1) value = value.node->input(0);
    if (!value.node->is("Const") || shape_of(value).num_elements() != 1) return false;
    const TensorView tensor = value.node->attr("value").tensor();
    const bool is_real = tensor.type() == DataType::kFloat || tensor.type() == DataType::kDouble;
    if (!is_real && !is_integer(tensor.type())) return false;
    const double number =
        std::abs(is_real ? tensor.reals()[0] : static_cast<double>(tensor.integers()[0]));
    const double batches = std::max(number, 1 / number) / static_cast<double>(old_size_);
    return std::abs(batches - std::round(batches)) < 1e-6 * batches;
  }

  StaticShape resized(StaticShape shape, Value value) const {
    for (int d = 0; shape.dims && d < std::ssize(*shape.dims); ++d) {
      int64_t& size = (*shape.dims)[d];
      if (batched_.contains({value, d})) size = size_ < 0 ? -1 : size / old_size_ * size_;
    }
    return shape;
  }

  // The result's shape, as an operand: the sizes that it had, and the new batch.
  Value new_shape(Builder& b, Node& node, const std::vector<int64_t>& old, DataType type) const {
    std::vector<Value> sizes;
    for (int d = 0; d < std::ssize(old); ++d) {
      const bool has_batch = batched_.contains({node.output(), d});
      if (!has_batch || size_ >= 0) {
        sizes.push_back(b.integer(has_batch ? old[d] / old_size_ * size_ : old[d], type));
        continue;
      }
      const Value shape = b.op("Shape", {first_feed_}, {{"out_type", attr::type(type)}});
      const Value batch = b.op("GatherV2", {shape, b.integer(0), b.integer(0)});
      sizes.push_back(b.op("Mul", {batch, b.integer(old[d] / old_size_, type)}));
    }
    return b.op("Pack", sizes);
  }

  void rewrite(Node& node) {
    if (!with_batch_.contains(&node)) return;
    const std::vector<StaticShape> shapes =
        mapped(node.outputs(), [&](Value v) { return resized(shape_of(v), v); });
    node.set_attr("_output_shapes", attr::shapes(shapes));
    if (node.has_attr("shape")) node.set_attr("shape", attr::shape(shapes[0]));
    if (hands_on(node) || is_fed(node)) return;
    Builder b(node.graph(), node.name());
    std::vector<int64_t> old = shape_of(node.output()).dims.value_or(std::vector<int64_t>());
    if (node.is("Const")) {
      const std::optional<std::string> element = node.attr("value").tensor().sole_element();
      if (!element) fail_at(node, "--batch cannot resize this constant, whose rows differ");
      become(node, "Fill", {new_shape(b, node, old, DataType::kInt32), b.constant(*element)});
    } else if (node.is("Range")) {
      const Value count = b.cast(b.op("Squeeze", {new_shape(b, node, old, DataType::kInt32)}),
                                 node.output().type());
      node.set_input(1, b.op("AddV2", {node.input(0), b.op("Mul", {count, node.input(2)})}));
    } else if (node.is("Tile")) {
      const Value own =
          b.op("Shape", {node.input(0)}, {{"out_type", attr::type(node.input(1).type())}});
      node.set_input(1, b.op("FloorDiv", {new_shape(b, node, old, own.type()), own}));
    } else {
      for (const ShapeOperand& shape : rules_.at(&node)->shape_operands) {
        const auto is_batch = [&](const ShapeOperand::Element& element) {
          return element.factor != kWhole &&
                 (value_or(factors_, &node) >> element.factor & 1U) != 0;
        };
        if (std::ranges::none_of(shape.elements, is_batch)) continue;
        if (shape.elements.size() != old.size()) refuse(node);
        node.set_input(shape.operand, new_shape(b, node, old, node.input(shape.operand).type()));
      }
      widen_slice(b, node);
    }
  }

  // A slice that takes the whole batch may say so by its size.
  void widen_slice(Builder& b, Node& slice) const {
    if (slice.is("Slice")) {
      slice.set_input(2,
                      new_shape(b, slice, *shape_of(slice.output()).dims, slice.input(2).type()));
    } else if (slice.is("StridedSlice") && (slice.attr("end_mask").integer() & 1) == 0 &&
               (slice.attr("ellipsis_mask").integer() & 1) == 0) {
      refuse(slice);
    }
  }

  const std::vector<Node*>& nodes_;
  std::vector<Feed>& feeds_;
  int64_t size_;
  StaticShapes shapes_;
  absl::flat_hash_map<const Node*, std::optional<Rule>> rules_;
  absl::flat_hash_map<Value, StaticShape> fed_;
  int64_t old_size_ = 0;
  Value first_feed_;
  std::vector<Dimension> found_;
  absl::flat_hash_set<Dimension> batched_;
  absl::flat_hash_set<const Node*> with_batch_;
  absl::flat_hash_map<const Node*, uint64_t> factors_;  // A bit for each that runs along the batch.
};

}  // namespace

void change_batch_size(const std::vector<Node*>& nodes, std::vector<Feed>& feeds, int64_t size) {
  BatchRewriter(nodes, feeds, size).run();
}

}  // namespace graphshard
