#include "analysis/static_shapes.h"

#include "analysis/node_inference.h"
#include "ir/call_graph.h"
#include "ir/module.h"
#include "ir/traversal.h"
#include "ir/verifier.h"
#include "support/error.h"
#include "support/huge_pages.h"
#include "support/text.h"

namespace graphshard {
namespace {

// Variables keep their declared shapes; nothing is known of what other containers hold.
class DeclaredVariables : public Containers {
 public:
  int add(const StaticShape& shape) {
    shapes_.push_back(Facts::of(shape));
    return static_cast<int>(shapes_.size()) - 1;
  }
  int create(const Node& /*creator*/) override { return add({}); }
  int variable(const Node& handle) override { return add(handle.attr("shape").shape()); }
  const Facts& held(int container) const { return shapes_[container]; }
  Facts read(int container) override { return shapes_[container]; }

 private:
  std::vector<Facts> shapes_;
};

// Ops whose results all have the shape of their first operand.
bool keeps_first_shape(std::string_view op) {
  static const std::vector<std::string_view> kOps = split(
      "Assign AssignAdd AssignSub CollectivePermute CrossReplicaSum Enter Exit GuaranteeConst "
      "LoopCond NextIteration Print RefEnter RefExit RefIdentity RefNextIteration RefSwitch "
      "Switch TPUReplicatedInput TPUReplicatedOutput XlaAllReduce XlaSharding _SwitchN",
      ' ');
  return is_one_of(op, kOps);
}

// Nothing but numbers is known of it.
bool is_plain_tensor(const Facts& facts) {
  constexpr int kHighestRank = 16;
  return facts.has_rank && facts.rank() <= kHighestRank && !facts.is_handle() &&
         facts.gradient_axes == nullptr && all_static(facts.dims) && all_static(facts.contents);
}

// What holds for both.
Facts common_facts(const Facts& a, const Facts& b) {
  if (!a.has_rank || !b.has_rank || a.rank() != b.rank()) return {};
  Facts both = Facts::of(a.dims);
  for (int d = 0; d < a.rank(); ++d) {
    if (a.dims[d] != b.dims[d] || !a.dims[d].is_static()) both.dims[d] = Dim::unknown();
  }
  if (a.container == b.container) both.container = a.container;
  return both;
}

// Taking a gradient renames a conditional's branches so, and leaves the first one's shapes in its
// `output_shapes`.
bool has_false_output_shapes(const Node& node) {
  if (!node.op().ends_with("If") && !node.op().ends_with("Case")) return false;
  return std::ranges::any_of(functions_named_by(node), [](const Function* branch) {
    return branch->name().find("_rewritten") != std::string_view::npos;
  });
}

}  // namespace

class StaticShapes::Walk {
 public:
  Walk(Graph& graph, std::span<const StaticShape> arg_shapes, const Oracle& oracle,
       bool is_branch = false)
      : is_branch_(is_branch), first_result_(graph.id_limit(), kNotReached) {
    for (size_t i = 0; graph.function() != nullptr && i < arg_shapes.size(); ++i) {
      if (i < graph.function()->args().size()) given_[graph.function()->args()[i]] = arg_shapes[i];
    }
    std::vector<Node*> order;
    try {
      order = topological_order(graph);
    } catch (const Error&) {
      return;
    }
    size_t count = 0;
    for (const Node* node : order) {
      check_tensor_count(*node, count);
      count += node->num_outputs();
    }
    facts_.reserve(count);
    prefer_huge_pages(facts_.data(), count * sizeof(Facts));
    // A loop's Merge is first taken to keep the shape that it enters with.
    do {
      facts_.clear();
      answers_.clear();
      std::ranges::fill(first_result_, kNotReached);
      for (Node* node : order) visit(*node, oracle);
    } while (widen_merges(order));
  }

  const Facts& facts(Value value) const {
    const uint32_t id = value.node->id();
    if (id >= first_result_.size() || first_result_[id] == kNotReached) return unknown_;
    const size_t at = first_result_[id] + value.index;
    return at < facts_.size() && value.index < value.node->num_outputs() ? facts_[at] : unknown_;
  }

  StaticShape held_by(Value handle) {
    const Facts& known = facts(handle);
    return known.is_handle() ? variables_.read(known.container).static_shape() : StaticShape();
  }

  std::optional<Rule> rule_of(Node& node) {
    const auto operands = mapped(node.inputs(), [&](Value input) { return &facts(input); });
    std::vector<Facts> results(node.num_outputs());
    try {
      Rule rule = infer_node({node, operands, results, symbols_, variables_}).rule;
      return rule.why_replicated.empty() ? std::optional(std::move(rule)) : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;
    }
  }

 private:
  static constexpr size_t kNotReached = SIZE_MAX;

  void visit(Node& node, const Oracle& oracle) {
    const size_t first = facts_.size();
    facts_.resize(first + node.num_outputs());
    first_result_[node.id()] = first;
    const std::span<Facts> results(facts_.data() + first, facts_.size() - first);
    if (results.empty()) return;
    operands_.clear();
    for (const Value input : node.inputs()) operands_.push_back(&facts(input));
    if (oracle && oracle(node, operands_, results)) return;
    // Layers repeat, so most nodes pose a question that an earlier one has answered.
    const bool is_plain = spell_question(node);
    if (const auto earlier = is_plain ? answers_.find(question_) : answers_.end();
        earlier != answers_.end()) {
      std::copy_n(&facts_[earlier->second], results.size(), results.begin());
      return;
    }
    if (infer(node, results) && is_plain && std::ranges::all_of(results, is_plain_tensor))
      answers_[question_] = first;
  }

  // Puts all that the results depend on into `question_`. False if that would be long or symbolic.
  bool spell_question(const Node& node) {
    constexpr size_t kLongestAttr = 128;
    if (node.is("_Arg") || node.is("VarHandleOp") || node.op().ends_with("Merge") ||
        node.signature() == nullptr)
      return false;
    question_.clear();
    const auto append = [&](std::string_view text) {
      question_.push_back(static_cast<char>(text.size()));
      question_.append(text);
    };
    const auto append_sizes = [&](const auto& sizes) {
      question_.push_back(static_cast<char>(sizes.size()));
      for (const Dim size : sizes)
        question_.append(reinterpret_cast<const char*>(&size.scale), sizeof size.scale);
    };
    question_.append(node.op()).push_back('\0');
    for (const Attr& attr : node.attrs()) {
      if (attr.key.starts_with('_') && attr.key != "_output_shapes") continue;
      if (attr.key.size() > kLongestAttr || attr.value.bytes().size() > kLongestAttr) return false;
      append(attr.key);
      append(attr.value.bytes());
    }
    append("");
    for (const Facts* operand : operands_) {
      const Facts& tensor = operand->is_handle() ? variables_.held(operand->container) : *operand;
      if (!is_plain_tensor(tensor)) return false;
      question_.push_back(operand->is_handle() ? 'h' : tensor.has_contents ? 'c' : 't');
      append_sizes(tensor.dims);
      append_sizes(tensor.contents);
    }
    return true;
  }

  // Returns whether the results hold for like nodes. A stateful op may look at its neighbours.
  bool infer(Node& node, std::span<Facts> results) {
    if (visit_without_description(node, results)) return true;
    // A description would refuse these by an exception, which is slow.
    const bool has_ranks = std::ranges::all_of(operands_, &Facts::has_rank);
    const NodeQuery query{node, operands_, results, symbols_, variables_};
    try {
      if (has_ranks || node.is("Reshape") || node.op().starts_with("Shape"))
        return infer_node(query).is_general || !node.is_stateful();
    } catch (const Error&) {
      std::ranges::fill(results, Facts());
    }
    infer_replicated_node(query, "");
    return true;
  }

  bool visit_without_description(Node& node, std::span<Facts> results) {
    if (const auto given = given_.find(&node); given != given_.end()) {
      results[0] = Facts::of(given->second);
      if (node.output().type() == DataType::kResource) {
        results[0] = {.has_rank = true, .container = variables_.add(given->second)};
      }
    } else if (node.op().ends_with("Merge") && results.size() == 2 && !operands_.empty()) {
      results[0] = merged_facts(node);
      results[1] = Facts::of(Dims());
    } else if (keeps_first_shape(node.op()) && !operands_.empty()) {
      std::ranges::fill(results, *operands_[0]);
      for (Facts& result : results) result.has_contents &= !node.op().starts_with("TPU");
    } else if (node.is("IdentityN") && operands_.size() == results.size()) {
      for (size_t i = 0; i < results.size(); ++i) results[i] = *operands_[i];
    } else if (has_false_output_shapes(node)) {
      // Only one level deep, as nested conditionals may share their branches without bound.
      if (is_branch_) return false;
      join_branches(node, results);
    } else if (const auto noted = node.attr("output_shapes").shapes();
               noted.size() == results.size()) {
      for (size_t i = 0; i < results.size(); ++i) results[i] = Facts::of(noted[i]);
    } else {
      return false;
    }
    for (int i = 0; i < std::ssize(results); ++i)
      name_unknown_sizes(node.output(i), results[i], symbols_);
    return true;
  }

  void join_branches(const Node& conditional, std::span<Facts> results) {
    std::vector<StaticShape> given;
    for (int i = 1; i < conditional.num_inputs(); ++i) {
      const Value operand = conditional.input(i);
      given.push_back(facts(operand).is_handle() ? held_by(operand)
                                                 : facts(operand).static_shape());
    }
    bool is_first = true;
    for (Function* branch : functions_named_by(conditional)) {
      const Walk inside(branch->body(), given, {}, true);
      for (size_t r = 0; r < std::min(results.size(), branch->results().size()); ++r) {
        const Facts own = Facts::of(inside.facts(branch->results()[r]->input(0)).static_shape());
        results[r] = is_first ? own : common_facts(results[r], own);
      }
      is_first = false;
    }
  }

  Facts merged_facts(const Node& merge) const {
    if (const auto widened = widened_.find(&merge); widened != widened_.end())
      return widened->second;
    std::optional<Facts> merged;
    for (const Value input : merge.inputs()) {
      if (input.node->op().ends_with("NextIteration")) continue;
      merged = common_facts(merged.value_or(facts(input)), facts(input));
    }
    return merged.value_or(Facts());
  }

  bool widen_merges(const std::vector<Node*>& order) {
    bool changed = false;
    for (Node* node : order) {
      if (!node->op().ends_with("Merge") || node->num_outputs() != 2) continue;
      Facts merged = facts(node->output());
      for (const Value input : node->inputs()) merged = common_facts(merged, facts(input));
      if (merged.static_shape() == facts(node->output()).static_shape()) continue;
      merged.container = Facts::kNoContainer;
      widened_[node] = merged;
      changed = true;
    }
    return changed;
  }

  bool is_branch_;
  Symbols symbols_;
  DeclaredVariables variables_;
  absl::flat_hash_map<const Node*, StaticShape> given_;
  absl::flat_hash_map<const Node*, Facts> widened_;
  std::vector<size_t> first_result_;
  std::vector<Facts> facts_;
  std::vector<const Facts*> operands_;
  Facts unknown_;
  std::string question_;
  absl::flat_hash_map<std::string, size_t> answers_;  // Where the results start in `facts_`.
};

StaticShapes::StaticShapes(Graph& graph, std::span<const StaticShape> arg_shapes,
                           const Oracle& oracle)
    : walk_(std::make_unique<Walk>(graph, arg_shapes, oracle)) {}

StaticShapes::~StaticShapes() = default;

StaticShape StaticShapes::of(Value value) const { return walk_->facts(value).static_shape(); }

std::optional<Rule> StaticShapes::rule_of(Node& node) const { return walk_->rule_of(node); }

StaticShape StaticShapes::held_by(Value handle) const { return walk_->held_by(handle); }

}  // namespace graphshard
