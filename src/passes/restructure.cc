#include "passes/restructure.h"

#include <cmath>

#include "ir/builder.h"
#include "passes/rewiring.h"

namespace graphshard {
namespace {

// The facts know only the nodes that are needed, so no other may be among a node's users.
void remove_unneeded(Function& region) {
  remove_unused(region);
  for (const Node* node : region.body().nodes()) {
    for (Function* inner : regions_of(*node)) remove_unneeded(*inner);
  }
}

bool can_be_inlined(const Node& conditional, Function& branch) {
  const auto stays_inside = [](const Node* node) {
    return !is_interface(*node) &&
           (node->is_stateful() || is_stand_in(*node) || !node->controls().empty());
  };
  return conditional.controls().empty() &&
         std::ranges::none_of(conditional.uses(), &Use::is_control) && !is_manual(conditional) &&
         !conditional.has_attr(kOnceAttr) &&
         std::ranges::none_of(region_order(branch), stays_inside);
}

void inline_branch(Node& conditional, Function& branch) {
  Graph& graph = conditional.graph();
  absl::flat_hash_map<const Node*, Node*> copies;
  const auto outside = [&](Value value) {
    if (!is_function_arg(*value.node)) return copies.at(value.node)->output(value.index);
    return conditional.input(operand_for_arg(conditional, place_in(branch.args(), *value.node)));
  };
  for (Node* node : region_order(branch)) {
    if (is_interface(*node)) continue;
    Node* copy = graph.add_copy(*node, node->name());
    copy->set_inputs(mapped(node->inputs(), outside));
    copies[node] = copy;
  }
  for (const Value output : conditional.outputs())
    graph.replace_uses(output, outside(branch.results()[output.index]->input(0)));
}

// A scalar that follows from constants by exact or correctly rounded arithmetic.
std::optional<double> real_value(const ProgramFacts& facts, Value value, int depth = 8) {
  const Facts& known = facts.of(value);
  const Node& node = *value.node;
  if (!known.has_rank || known.rank() > 0) return std::nullopt;
  if (const auto numbers = known.constant()) return static_cast<double>(numbers->front());
  if (value.type() != DataType::kFloat && value.type() != DataType::kDouble) return std::nullopt;
  if (node.is("Const")) return node.attr("value").tensor().reals().front();
  using Function = double (*)(double, double);
  static const absl::flat_hash_map<std::string_view, Function> kFunctions = {
      {"Cast", [](double a, double) { return a; }},
      {"Floor", [](double a, double) { return std::floor(a); }},
      {"Ceil", [](double a, double) { return std::ceil(a); }},
      {"Sqrt", [](double a, double) { return std::sqrt(a); }},
      {"AddV2", [](double a, double b) { return a + b; }},
      {"Sub", [](double a, double b) { return a - b; }},
      {"Mul", [](double a, double b) { return a * b; }},
      {"RealDiv", [](double a, double b) { return a / b; }}};
  const Function function = value_or(kFunctions, node.op());
  if (function == nullptr || depth == 0) return std::nullopt;
  const std::optional<double> first = real_value(facts, node.input(0), depth - 1);
  const std::optional<double> last =
      first && node.num_inputs() > 1 ? real_value(facts, node.input(1), depth - 1) : first;
  if (!last) return std::nullopt;
  const double result = function(*first, *last);
  return value.type() == DataType::kFloat ? static_cast<float>(result) : result;
}

}  // namespace

bool prune_dead_branches(const ProgramFacts& facts) {
  std::vector<std::pair<Node*, Function*>> decided;
  facts.walk_nodes(facts.program().entries, [&](Node& node, Node* /*owner*/) {
    if (!has_regions(node) || node.is(kLoopOp)) return;
    Function* taken = facts.taken_branch(node);
    if (taken != nullptr && regions_of(node).size() > 1) decided.emplace_back(&node, taken);
  });
  // The innermost first, so that those around them may be inlined too.
  std::ranges::reverse(decided);
  for (const auto& [conditional, taken] : decided) {
    remove_unused(*taken);
    if (can_be_inlined(*conditional, *taken)) {
      inline_branch(*conditional, *taken);
    } else {
      conditional->set_attr("branches", attr::functions({{taken->name()}}));
    }
  }
  return !decided.empty();
}

bool fold_real_sizes(const ProgramFacts& facts) {
  std::vector<std::pair<Node*, double>> sizes;
  facts.walk_nodes(facts.program().entries, [&](Node& node, Node* /*owner*/) {
    if (node.num_inputs() != 1 || !node.is("Cast") || !is_floating(node.input(0).type()) ||
        !is_one_of(node.output().type(), std::array{DataType::kInt32, DataType::kInt64}))
      return;
    const std::optional<double> size = real_value(facts, node.input(0));
    if (size && std::abs(*size) <= INT32_MAX) sizes.emplace_back(&node, *size);
  });
  for (const auto& [cast, size] : sizes) {
    const DataType type = cast->output().type();
    become(*cast, "Const", {},
           {{"dtype", attr::type(type)},
            {"value",
             attr::tensor(encode_integers(type, {}, std::array{static_cast<int64_t>(size)}))}});
  }
  return !sizes.empty();
}

bool unflatten_gathers(const ProgramFacts& facts) {
  const auto is_reshape = [](const Node& node) { return node.is("Reshape") && !is_manual(node); };
  const auto is_flattened = [&](Value matrix) {
    if (!is_reshape(*matrix.node) || facts.of(matrix).rank() != 2) return false;
    const Dims& before = facts.of(matrix.node->input(0)).dims;
    return before.size() > 2 && before.back() == facts.of(matrix).dims[1];
  };
  std::vector<Node*> gathers;
  facts.walk_nodes(facts.program().entries, [&](Node& node, Node* /*owner*/) {
    if (node.num_inputs() != 3 || facts.rule(node).handler != "gather" ||
        node.attr("batch_dims").integer() != 1 || !is_flattened(node.input(0)) ||
        !is_flattened(node.input(1)) || !std::ranges::all_of(node.uses(), [&](Use use) {
          return use.input == 0 && is_reshape(*use.user);
        }))
      return;
    const auto leading = [&](int operand) {
      const Dims& sizes = facts.of(node.input(operand).node->input(0)).dims;
      return Dims(sizes.begin(), sizes.end() - 1);
    };
    if (leading(0) == leading(1)) gathers.push_back(&node);
  });
  for (Node* gather : gathers) {
    const int last = facts.of(gather->input(0).node->input(0)).rank() - 1;
    for (const int operand : {0, 1})
      gather->set_input(operand, gather->input(operand).node->input(0));
    gather->set_input(
        2, Builder(gather->graph(), gather->name()).integer(last, gather->input(2).type()));
    gather->set_attr("batch_dims", attr::integer(last));
    gather->remove_attr("_output_shapes");
  }
  return !gathers.empty();
}

void restructure(const Program& program, std::optional<ProgramFacts>& facts) {
  constexpr int kMostRounds = 32;
  const auto infer_again_if = [&](bool has_changed, bool skips_dead_branches = false) {
    if (!has_changed) return false;
    for (const Entry& entry : program.entries) remove_unneeded(*entry.function);
    facts.emplace(program, skips_dead_branches);
    return true;
  };
  facts.emplace(program, /*skips_dead_branches=*/true);
  // A size may decide a conditional, and that another size.
  for (int round = 1; round <= kMostRounds; ++round) {
    const bool skips = round < kMostRounds;
    if (!infer_again_if(prune_dead_branches(*facts) || fold_real_sizes(*facts), skips)) break;
  }
  infer_again_if(avoid_table_copies(*facts));
  infer_again_if(unflatten_gathers(*facts));
  infer_again_if(unfold_heads(*facts));
}

}  // namespace graphshard
