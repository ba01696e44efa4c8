#include "backend/tensorflow/compiled_groups.h"

#include "analysis/compiled.h"
#include "ir/traversal.h"
#include "ops/traits.h"
#include "passes/node_lists.h"
#include "passes/outline.h"
#include "passes/rewriting.h"

namespace graphshard {
namespace {

// Lists a node's inputs whose values XLA needs when it compiles, in place of the op's own list.
constexpr std::string_view kConstantInputsAttr = "_XlaCompileTimeConstantInputs";

// A larger constant is an argument, so that layers with constant weights share their function.
bool is_compiled_in(const Node& node) {
  constexpr size_t kLargestConstant = 1024;
  return node.is("Const") && node.controls().empty() &&
         node.attr("value").bytes().size() <= kLargestConstant;
}

// XLA pads such results to a bound. Passed out, they get their true size, and can be cut by it.
bool has_data_dependent_size(const Node& node) {
  if (node.is("Slice") || node.is("StridedSlice")) return node.has_attr(kConstantInputsAttr);
  return has_trait(node, kDataDependentSize);
}

// Counters and sizes are not worth a compilation.
bool needs_xla(const Node* node) {
  static const absl::flat_hash_set<std::string_view> kExactOnIntegers = {
      "AddV2", "ConcatV2",  "Equal",      "ExpandDims", "Greater", "GreaterEqual",
      "Less",  "LessEqual", "LogicalAnd", "Maximum",    "Minimum", "Mul",
      "Pack",  "Reshape",   "Squeeze",    "Sub"};
  if (compiled_mark(*node) == Compiled::kOptional) return false;
  if (!kExactOnIntegers.contains(node->op())) return true;
  const DataType type = node->input(0).type();
  return type != DataType::kInt32 && type != DataType::kInt64 && type != DataType::kBool;
}

// A loop's index must stay a run-time value, or each iteration would be compiled anew.
void leave_indices_open(Node& node) {
  if (node.is("Slice") && !node.input(1).node->is("Const")) {
    node.set_attr(kConstantInputsAttr, attr::strings({"size"}));
  } else if (node.op().starts_with("StridedSlice") &&
             node.attr("shrink_axis_mask").integer() != 0) {
    const bool is_gradient = node.is("StridedSliceGrad");
    if (node.input(1).node->is("Const") && node.input(2).node->is("Const")) return;
    node.set_attr(kConstantInputsAttr,
                  is_gradient ? attr::strings({"shape", "strides"}) : attr::strings({"strides"}));
  }
}

// TensorFlow folds a draw from constants with its own kernel, even a pinned one, and that gives
// other numbers than XLA. These constants prevent it by staying arguments.
std::vector<Node*> constants_behind_pinned_draws(const Subgraph& members) {
  absl::flat_hash_set<const Node*> foldable;
  const auto is_known = [&](Value input) {
    return is_compiled_in(*input.node) || foldable.contains(input.node);
  };
  std::vector<Node*> constants;
  for (Node* node : members.nodes()) {
    if (!measures_sizes(*node) && !std::ranges::all_of(node->inputs(), is_known)) continue;
    foldable.insert(node);
    if (!is_named_stateless(*node) || !node->has_attr(kPinnedAttr)) continue;
    Node* source = node;
    while (members.contains(source) && source->num_inputs() > 0)
      source = source->input(source == node && node->num_inputs() > 1 ? 1 : 0).node;
    constants.push_back(source);
  }
  return constants;
}

// A compiled function that is being described: its nodes, and what crosses its edge.
class CompiledGroup {
 public:
  // `members` come in an order in which they can run.
  CompiledGroup(std::vector<Node*> members, std::vector<Value> results)
      : members_(std::move(members)), results_(std::move(results)) {
    absl::flat_hash_set<Value> seen;
    for (const Node* member : members_.nodes()) {
      for (const Value input : member->inputs()) {
        if (is_argument(input) && seen.insert(input).second) args_.push_back(input);
      }
    }
  }

  // Makes `call` compute the results. It is a stateful op, or TensorFlow would fold it with its own
  // kernels where the arguments are constant.
  void become_call(Node& call, FunctionLibrary& library) const {
    const Function& function = library.shared(key(), "compiled", [&](Function& f) { fill(f); });
    const EncodedAttr results = attr::types(types_of(results_));
    call.set_op("StatefulPartitionedCall");
    remove_all_attrs(call);
    call.set_inputs(args_);
    call.set_attr("Tin", attr::types(types_of(args_)));
    call.set_attr("Tout", results);
    call.set_attr("f", attr::function({function.name()}));
    call.set_attr(kMustCompileAttr, attr::boolean(true));
    skip_shape_inference(call);
  }

 private:
  bool is_argument(Value value) const {
    return !members_.contains(value.node) &&
           (!is_compiled_in(*value.node) || is_one_of(value.node, passed_constants_));
  }

  // Equal for groups that differ only in names.
  std::string key() const {
    std::string key = "compiled";
    const auto add = [&](std::string_view text) {
      key += fmt::format(" {}:{}", text.size(), text);
    };
    absl::flat_hash_map<Value, size_t> arg_numbers;
    for (const Value arg : args_) arg_numbers.try_emplace(arg, arg_numbers.size());
    const auto add_value = [&](Value value) {
      if (members_.contains(value.node)) {
        key += fmt::format(" m{}:{}", members_.position(value.node), value.index);
      } else if (is_argument(value)) {
        key += fmt::format(" a{}:{}", arg_numbers.at(value), static_cast<int>(value.type()));
      } else {
        add(value.node->attr("value").bytes());
      }
    };
    for (const Node* member : members_.nodes()) {
      key += '\n';
      add(member->op());
      for (const Attr& attr : member->attrs()) {
        add(attr.key);
        add(attr.value.bytes());
      }
      for (const Value input : member->inputs()) add_value(input);
    }
    key += '\n';
    for (const Value result : results_) add_value(result);
    return key;
  }

  void fill(Function& function) const {
    Graph& body = function.body();
    absl::flat_hash_map<Value, Value> inner;
    for (const Value arg : args_) inner[arg] = add_input(function, arg.type());
    const std::vector<Node*> copies = copy_subgraph(members_, body, [&](Use use) {
      const Value outer = use.value();
      Value& known = inner[outer];
      if (!known) known = body.add_copy(*outer.node, outer.node->name())->output();
      return known;
    });
    for (const Value result : results_)
      add_output(function, copies[members_.position(result.node)]->output(result.index));
    for (Node* node : body.nodes()) {
      if (is_interface(*node)) continue;
      node->set_device("");
      for (const std::string_view key : {kCompiledAttr, kMayCompileAttr}) node->remove_attr(key);
      if (node->is_stateful()) function.add_control_result(node);
    }
    function.set_attr(kMustCompileAttr, attr::boolean(true));
  }

  Subgraph members_;
  std::vector<Node*> passed_constants_ = constants_behind_pinned_draws(members_);
  std::vector<Value> results_;
  std::vector<Value> args_;
};

void replace_by_call(const std::vector<Node*>& members, FunctionLibrary& library) {
  Graph& graph = members[0]->graph();
  const Boundary boundary = boundary_of(Subgraph(members));
  Node* call = graph.add("compiled", "NoOp");
  CompiledGroup(members, boundary.outputs).become_call(*call, library);
  for (Node* earlier : boundary.control_inputs) call->add_control(earlier);
  for (int i = 0; i < std::ssize(boundary.outputs); ++i)
    graph.replace_uses(boundary.outputs[i], call->output(i));
  std::vector<Node*> constants;
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    for (const Value input : (*member)->inputs()) {
      if (input.node->is("Const")) constants.push_back(input.node);
    }
    graph.move_control_uses(*member, call);
    graph.remove(*member);
  }
  for (Node* constant : constants) {
    if (!constant->is_removed() && constant->uses().empty()) graph.remove(constant);
  }
}

bool joins_a_group(const Node& node) { return is_compiled(node) && !node.is_stateful(); }

// What follows from constants joins its first user, so that it is still constant there.
void delay_constant_work(const std::vector<Node*>& order, std::vector<size_t>& stages) {
  std::vector<bool> is_constant(stages.size());
  const auto is_known = [&](Value input) {
    return is_compiled_in(*input.node) || is_constant[input.node->id()];
  };
  for (const Node* node : order) {
    is_constant[node->id()] = joins_a_group(*node) && !has_data_dependent_size(*node) &&
                              std::ranges::all_of(node->inputs(), is_known);
  }
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!is_constant[(*node)->id()] || (*node)->uses().empty()) continue;
    size_t latest = SIZE_MAX;
    for (const Use use : (*node)->uses())
      latest = std::min(latest, stages[use.user->id()] - (joins_a_group(*use.user) ? 0 : 1));
    stages[(*node)->id()] = latest;
  }
}

// A node's stage is the most groups that a path to it has left. So no path leaves the marked nodes
// of one stage and comes back to them.
std::vector<std::vector<Node*>> groups_by_stage(const Graph& graph) {
  std::vector<size_t> stages(graph.id_limit());
  const std::vector<Node*> order = topological_order(graph);
  for (const Node* node : order) {
    const bool is_member = joins_a_group(*node);
    size_t& stage = stages[node->id()];
    for_each_source(*node, [&](const Node& source) {
      const bool leaves = joins_a_group(source) && (!is_member || has_data_dependent_size(source));
      stage = std::max(stage, stages[source.id()] + (leaves ? 1 : 0));
    });
  }
  delay_constant_work(order, stages);
  std::vector<std::vector<Node*>> groups;
  for (Node* node : order) {
    if (!joins_a_group(*node)) continue;
    const size_t stage = stages[node->id()];
    if (groups.size() <= stage) groups.resize(stage + 1);
    groups[stage].push_back(node);
  }
  return groups;
}

}  // namespace

void copy_compilation(const Node& local, Node& copy) {
  if (is_compiled(local) && !has_trait(local, kTensorList)) {
    set_compiled(copy, compiled_mark(local));
    if (local.has_attr(kPinnedAttr)) copy.set_attr(kPinnedAttr, local.attr(kPinnedAttr));
    if (compiled_mark(local) == Compiled::kInLoop) leave_indices_open(copy);
  } else if (is_in_jit_scope(local) && !local.is_stateful() && copy.device().empty() &&
             !local.is("Slice") && !has_trait(local, kTensorList)) {
    // As with `--xla`, a Slice or a list would break the cluster that TensorFlow forms.
    for (const std::string_view key : {kMayCompileAttr, kJitScopeAttr}) {
      if (local.has_attr(key)) copy.set_attr(key, local.attr(key));
    }
  }
}

void compile_marked_nodes(Function& function, FunctionLibrary& library) {
  const std::vector<Node*> marked = nodes_where(function.body(), is_compiled);
  if (marked.empty()) return;
  for (const std::vector<Node*>& group : groups_by_stage(function.body())) {
    if (std::ranges::any_of(group, needs_xla)) replace_by_call(group, library);
  }
  for (Node* node : marked) {
    if (node->is_removed()) continue;
    node->is_stateful() ? compile_alone(*node, library) : node->remove_attr(kCompiledAttr);
  }
}

void compile_alone(Node& node, FunctionLibrary& library) {
  CompiledGroup({&node}, node.outputs()).become_call(node, library);
}

}  // namespace graphshard
