#include "analysis/open_sizes.h"

#include "ops/traits.h"

namespace graphshard {
namespace {

class SizeEstimator {
 public:
  explicit SizeEstimator(ProgramFacts& facts) : facts_(facts) {}

  // A symbol's tensor is computed from those of older symbols.
  void run() {
    for (const Entry& entry : facts_.program().entries) {
      for (Node* arg : entry.function->args()) take_stated_sizes(*arg);
    }
    if (largest_stated_ > 0) {
      facts_.walk_nodes(facts_.program().entries, [&](Node& node, Node* /*owner*/) {
        for (Function* body : node.is(kLoopOp) ? regions_of(node) : std::vector<Function*>()) {
          for (const Value carried : node.outputs())
            first_values_[body->args()[carried.index]] = node.input(carried.index);
        }
      });
    }
    for (uint32_t id = 0; id < symbols_.size(); ++id) {
      Symbols::Symbol& symbol = symbols_.at(id);
      if (symbol.typical > 0 || symbol.equal_to) continue;
      if (has_trait(*symbol.tensor.node, kSelectsRows)) {
        symbol.typical = selected_rows(*symbol.tensor.node);
      } else if (largest_stated_ > 0) {
        symbol.typical = like_operands(symbol.tensor, symbol.dimension);
      }
    }
  }

 private:
  void take_stated_sizes(Node& arg) {
    const std::vector<int64_t> stated = arg.attr(kTypicalSizesAttr).integers();
    if (stated.empty()) return;
    const StaticShape fed = arg.attr(kFedShapeAttr).shape();
    size_t next = 0;
    for (size_t d = 0; fed.dims && d < fed.dims->size(); ++d) {
      if ((*fed.dims)[d] >= 0) continue;
      const auto size = static_cast<double>(stated[std::min(next++, stated.size() - 1)]);
      largest_stated_ = std::max(largest_stated_, size);
      if (const auto id = symbols_.sole_symbol(facts_.of(arg.output()).dims[d]))
        symbols_.at(*id).typical = size;
    }
  }

  // The last operand has an element for each row. They are dealt out evenly, or half are picked.
  double selected_rows(const Node& node) const {
    if (!is_inferred(node)) return 0;
    const Facts& choices = facts_.of(node.inputs().back());
    if (!choices.has_rank) return 0;
    return std::max(1.0,
                    symbols_.estimate_elements(choices.dims) / std::max(node.num_outputs(), 2));
  }

  // Some symbols are of the functions of calls that stay, which have no facts.
  bool is_inferred(const Node& node) const { return facts_.has_region(node.graph()); }

  double like_operands(Value tensor, int dimension) const {
    const Node& node = *tensor.node;
    if (!is_inferred(node) || dimension >= facts_.of(tensor).rank()) return largest_stated_;
    const Dims& sizes = facts_.of(tensor).dims;
    std::vector<Value> operands(node.inputs().begin(), node.inputs().end());
    if (node.is(kLoopOp)) operands = {node.input(tensor.index)};
    if (const Value first = value_or(first_values_, &node)) operands = {first};
    if (has_trait(node, kAliasesOperand) && facts_.of(operands[0]).has_rank) {
      Dims others = sizes;
      others[dimension] = 1;
      return std::max(1.0, symbols_.estimate_elements(facts_.of(operands[0]).dims) /
                               std::max(1.0, symbols_.estimate_elements(others)));
    }
    double size = 0;
    for (const Value operand : operands) {
      const Dims& own = facts_.of(operand).dims;
      if (own.size() == sizes.size() && !facts_.of(operand).has_contents)
        size = std::max(size, symbols_.estimate(own[dimension]));
    }
    return size > 0 ? size : largest_stated_;
  }

  ProgramFacts& facts_;
  Symbols& symbols_ = facts_.symbols();
  double largest_stated_ = 0;
  absl::flat_hash_map<const Node*, Value> first_values_;  // Of what loops carry.
};

}  // namespace

void estimate_open_sizes(ProgramFacts& facts) { SizeEstimator(facts).run(); }

}  // namespace graphshard
