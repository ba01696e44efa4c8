#include "analysis/compiled.h"
#include "ir/builder.h"
#include "ops/traits.h"
#include "passes/restructure.h"

namespace graphshard {
namespace {

// The tensors that one reshape's [batch * heads] runs through, as their first dimension. Each gets
// [batch, heads] there. The ops between them are *lifted* to that rank, and all others get
// reshapes.
class Fold {
 public:
  Fold(ProgramFacts& facts, Node& reshape, absl::flat_hash_set<const Node*>& taken)
      : facts_(facts),
        size_(facts.of(reshape.output()).dims[0]),
        heads_(facts.of(reshape.input(0)).dims[1].scale) {
    nodes_ = reached_from({&reshape}, [&](Node& node, const auto& reach) {
      taken.insert(&node);
      for (const Value input : node.inputs()) {
        if (takes_lifted(node, input) && !taken.contains(input.node) && can_lift(*input.node))
          reach(*input.node);
      }
      for (const Use use : data_uses(node)) {
        Node& user = *use.user;
        if (!taken.contains(&user) && can_lift(user) &&
            (takes_lifted(user, use.value()) || kind_of(user) == Kind::kByShape))
          reach(user);
      }
    });
  }

  // Else the dimension may as well be the rows of a matrix.
  bool has_batched_product() const {
    return std::ranges::any_of(nodes_, [](const Node* node) { return is_contraction(*node); });
  }

  // This reads the facts, and must come before any fold is rewritten.
  void plan() {
    for (Node* node : nodes_) {
      for (int i = 0; i < node->num_inputs(); ++i) {
        if (takes_lifted(*node, node->input(i)) && (i == 0 || kind_of(*node) != Kind::kAlongAxes))
          lifted_operands_.push_back({node, i});
      }
      steps_.push_back(
          {node, kind_of(*node), facts_.of(node->output()).rank(),
           node->num_inputs() > 1 ? facts_.of(node->inputs().back()).constant() : std::nullopt});
    }
  }

  void rewrite() {
    const absl::flat_hash_set<const Node*> inside(nodes_.begin(), nodes_.end());
    absl::flat_hash_set<std::pair<const Node*, int>> lifted;
    for (const Use use : lifted_operands_) lifted.emplace(use.user, use.input);
    for (Node* node : nodes_) {
      for (const Use use : data_uses(*node)) {
        if (!lifted.contains({use.user, use.input})) lead_out(use);
      }
    }
    for (const Use use : lifted_operands_) {
      const Value operand = use.value();
      if (inside.contains(operand.node)) continue;
      use.redirect(
          add(*use.user, "Reshape", {operand, unfolded(*use.user, shape_of(*use.user, operand))}));
    }
    for (const Step& step : steps_) lift(step);
  }

 private:
  enum class Kind : uint8_t {
    kOther,
    kAnyRank,    // It counts dimensions from the end.
    kByShape,    // An operand gives its result's shape.
    kAlongAxes,  // Its last operand lists dimensions.
    kTranspose,
    kGather,
    kTile,  // Of one sequence's heads, for each of the batch.
  };
  struct Step {
    Node* node;
    Kind kind;
    int rank;
    std::optional<std::vector<int64_t>> last_operand;
  };

  static Kind kind_of(const Node& node) {
    if (node.is("Reshape") || (makes_numbers(node) && !is_compiled(node))) return Kind::kByShape;
    if (node.is("Transpose")) return Kind::kTranspose;
    if (node.is("GatherV2")) return Kind::kGather;
    if (node.is("Tile")) return Kind::kTile;
    if (is_one_of(node.op(), std::array{"Sum", "Mean", "Max", "Min"})) return Kind::kAlongAxes;
    const bool is_elementwise =
        has_trait(node, kElementwise) && !node.attr("data_format").present();
    return is_elementwise ||
                   is_one_of(node.op(), std::array{"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3",
                                                   "Softmax", "LogSoftmax"})
               ? Kind::kAnyRank
               : Kind::kOther;
  }

  static bool makes_numbers(const Node& node) {
    return is_one_of(node.op(), std::array{"Fill", "RandomUniform", "StatelessRandomUniformV2"});
  }

  bool has_fold(Value value) const {
    const Facts& known = facts_.of(value);
    return !known.is_handle() && !known.has_contents && known.rank() > 1 && known.dims[0] == size_;
  }

  bool takes_lifted(Node& node, Value operand) const {
    const Kind kind = kind_of(node);
    if (kind == Kind::kByShape || kind == Kind::kTile || !has_fold(operand)) return false;
    return kind != Kind::kAnyRank || facts_.of(operand).rank() == facts_.of(node.output()).rank();
  }

  bool can_lift(Node& node) const {
    if (node.num_outputs() != 1 || is_function_arg(node) || has_regions(node) || is_manual(node) ||
        node.has_attr(kMarkAttr) || node.has_attr(kOnceAttr) || !has_fold(node.output()))
      return false;
    const Rule& rule = facts_.rule(node);
    const int factor = rule.factor_of(node.num_inputs(), 0);
    const auto runs_along = [&](int operand) {
      return factor != kWhole && has_fold(node.input(operand)) &&
             rule.factor_of(operand, 0) == factor;
    };
    switch (kind_of(node)) {
      case Kind::kAnyRank:
        return factor != kWhole && has_plain_operands(node, factor);
      case Kind::kByShape:
        return true;
      case Kind::kAlongAxes:
        return runs_along(0) && (facts_.of(node.input(1)).constant() || is_only_reshaped(node));
      case Kind::kTranspose:
        return runs_along(0) && facts_.of(node.input(1)).constant();
      case Kind::kGather:
        return runs_along(0) && runs_along(1) && node.attr("batch_dims").integer() > 0 &&
               facts_.of(node.input(2)).constant();
      case Kind::kTile:
        return facts_.of(node.input(0)).has_rank && facts_.of(node.input(0)).dims[0].is(heads_);
      case Kind::kOther:
        break;
    }
    return false;
  }

  // Each has the fold, or is broadcast along it.
  bool has_plain_operands(Node& node, int factor) const {
    const int rank = facts_.of(node.output()).rank();
    for (int i = 0; i < node.num_inputs(); ++i) {
      const Facts& operand = facts_.of(node.input(i));
      const bool is_broadcast = operand.has_rank && facts_.rule(node).dimension_of(i, factor) < 0 &&
                                (operand.rank() < rank || operand.dims[0].is(1));
      if (!is_broadcast && !takes_lifted(node, node.input(i))) return false;
    }
    return true;
  }

  // A gradient's sum over the axes that were broadcast, which may drop any dimension but the fold.
  bool is_only_reshaped(const Node& sum) const {
    return facts_.of(sum.input(1)).gradient_axes != nullptr &&
           std::ranges::all_of(sum.uses(), [](Use use) { return use.user->is("Reshape"); });
  }

  // A node that works for `user`.
  static Value add(const Node& user, std::string_view op, const std::vector<Value>& inputs,
                   const NewAttrs& attrs = {}) {
    Builder b(user.graph(), user.name());
    b.set_origin(user.origin());
    Node* made = b.node(op, inputs, attrs);
    set_compiled(*made, compiled_mark(user));
    if (user.has_attr(kEpochAttr)) made->set_attr(kEpochAttr, user.attr(kEpochAttr));
    return made->output();
  }

  static Value numbers(const Node& user, const std::vector<int64_t>& values,
                       DataType type = DataType::kInt32) {
    return constant(user, encode_integers(type, {std::ssize(values)}, values));
  }
  static Value number(const Node& user, int64_t value, DataType type = DataType::kInt32) {
    return constant(user, encode_integers(type, {}, std::array{value}));
  }
  static Value constant(const Node& user, const std::string& tensor) {
    return add(user, "Const", {},
               {{"dtype", attr::type(TensorView(tensor).type())}, {"value", attr::tensor(tensor)}});
  }
  static Value shape_of(const Node& user, Value tensor, DataType type = DataType::kInt32) {
    return add(user, "Shape", {tensor}, {{"out_type", attr::type(type)}});
  }
  static Value part(const Node& user, Value sizes, int64_t first, int64_t count) {
    return add(user, "Slice", {sizes, numbers(user, {first}), numbers(user, {count})});
  }

  // A first size of -1 stays so.
  Value unfolded(const Node& user, Value shape) const {
    const Value heads = numbers(user, {heads_}, shape.type());
    const Value batch = add(user, "FloorDiv", {part(user, shape, 0, 1), heads});
    return add(user, "ConcatV2", {batch, heads, part(user, shape, 1, -1), number(user, 0)});
  }

  static Value folded(const Node& user, Value shape) {
    const Value both = add(user, "Mul", {part(user, shape, 0, 1), part(user, shape, 1, 1)});
    return add(user, "ConcatV2", {both, part(user, shape, 2, -1), number(user, 0)});
  }

  // Gives an op that is not lifted what it had.
  static void lead_out(Use use) {
    Node& user = *use.user;
    const Value tensor = use.value();
    if (user.is("Reshape") && use.input == 0) return;
    if (!user.is("Shape"))
      return use.redirect(add(user, "Reshape", {tensor, folded(user, shape_of(user, tensor))}));
    user.graph().replace_uses(user.output(),
                              folded(user, shape_of(user, tensor, user.output().type())));
  }

  void lift(const Step& step) const {
    Node& node = *step.node;
    node.remove_attr("_output_shapes");
    const int last = node.num_inputs() - 1;
    const auto shifted = [&] {
      return mapped(*step.last_operand, [](int64_t axis) { return axis < 0 ? axis : axis + 1; });
    };
    const DataType type = node.input(last).type();
    if (step.kind == Kind::kByShape) {
      const int shape = makes_numbers(node) ? 0 : 1;
      node.set_input(shape, unfolded(node, node.input(shape)));
    } else if (step.kind == Kind::kAlongAxes) {
      node.set_input(1, step.last_operand
                            ? numbers(node, shifted(), type)
                            : add(node, "AddV2", {node.input(1), number(node, 1, type)}));
    } else if (step.kind == Kind::kTranspose) {
      std::vector<int64_t> order = {0};
      for (const int64_t axis : *step.last_operand)
        order.push_back((axis + step.rank) % step.rank + 1);
      node.set_input(1, numbers(node, order, type));
    } else if (step.kind == Kind::kGather) {
      node.set_attr("batch_dims", attr::integer(node.attr("batch_dims").integer() + 1));
      node.set_input(2, number(node, shifted()[0], type));
    } else if (step.kind == Kind::kTile) {
      const Value counts = node.input(1);
      node.set_input(0, add(node, "ExpandDims", {node.input(0), number(node, 0)}));
      node.set_input(1, add(node, "ConcatV2",
                            {part(node, counts, 0, 1), numbers(node, {1}, type),
                             part(node, counts, 1, -1), number(node, 0)}));
    }
  }

  ProgramFacts& facts_;
  Dim size_;
  int64_t heads_;
  std::vector<Node*> nodes_;
  std::vector<Use> lifted_operands_;
  std::vector<Step> steps_;
};

bool folds_heads(ProgramFacts& facts, Node& node) {
  constexpr size_t kRankWithHeads = 4;
  if (node.num_inputs() != 2 || node.num_outputs() != 1) return false;
  const Dims& from = facts.of(node.input(0)).dims;
  const Dims& to = facts.of(node.output()).dims;
  return from.size() == kRankWithHeads && to.size() == kRankWithHeads - 1 && node.is("Reshape") &&
         from[1].is_static() && from[1].scale > 1 && !from[0].is(1) && !from[0].is(0) &&
         to[0] == facts.symbols().multiply(from[0], from[1]) &&
         !facts.of(node.output()).has_contents && !is_manual(node) && !node.has_attr(kOnceAttr);
}

}  // namespace

bool unfold_heads(ProgramFacts& facts) {
  std::vector<Fold> folds;
  absl::flat_hash_set<const Node*> taken;
  facts.walk_nodes(facts.program().entries, [&](Node& node, Node* /*owner*/) {
    if (!folds_heads(facts, node) || taken.contains(&node)) return;
    if (Fold fold(facts, node, taken); fold.has_batched_product()) folds.push_back(std::move(fold));
  });
  for (Fold& fold : folds) fold.plan();
  for (Fold& fold : folds) fold.rewrite();
  return !folds.empty();
}

}  // namespace graphshard
