#include "passes/compiled_calls.h"

#include "ir/call_graph.h"
#include "ir/traversal.h"
#include "ops/traits.h"
#include "passes/functional_ops.h"
#include "passes/rewiring.h"

namespace graphshard {
namespace {

// These do the same in XLA and in TensorFlow.
bool is_plain_variable_op(std::string_view op) {
  return op == "ReadVariableOp" || op == "VariableShape" || op == "VarIsInitializedOp" ||
         op == "DisableCopyOnRead" || op == "DestroyResourceOp" || op.starts_with("Assign") ||
         op.starts_with("ResourceApply") || op.starts_with("ResourceSparseApply");
}

// XLA seeds stateful random ops by itself, differently for each load, so any numbers will do.
bool stateful_op_needs_xla(const Node& node) {
  const std::string_view op = node.op();
  if (op.starts_with("Xla")) return true;
  const bool uses_variable =
      op.starts_with("Resource") || op.starts_with("Rng") || op.starts_with("Stateful");
  return uses_variable && !is_plain_variable_op(op);
}

// A list, an optional or a string cannot be passed to or from compiled code.
bool has_only_arrays(const Node& node) {
  const auto is_array = [](DataType type) {
    return type != DataType::kString && type != DataType::kVariant && !is_ref(type);
  };
  return std::ranges::all_of(node.inputs(), [&](Value input) { return is_array(input.type()); }) &&
         std::ranges::all_of(node.output_types(), [&](DataType type) {
           return is_array(type) && type != DataType::kResource;
         });
}

// A slice's bounds would be compiled in, anew for each iteration. XLA can do without them only
// where they do not decide its size; all other slices are the same in TensorFlow.
bool is_range_of_loop(const Node& node, Compiled mark) {
  if (mark != Compiled::kInLoop || !node.op().starts_with("StridedSlice")) return false;
  const auto is_constant = [&](int input) { return node.input(input).node->is("Const"); };
  return node.attr("shrink_axis_mask").integer() == 0 && !(is_constant(1) && is_constant(2));
}

bool takes_mark(const Node& node, Compiled mark) {
  if (node.may_name_functions() && !functions_named_by(node).empty()) return true;
  if (node.is("Const") || node.is("FakeParam") || is_range_of_loop(node, mark)) return false;
  // TensorFlow runs these, with XLA's treatment of an index that is out of range.
  if (node.is("TensorListGetItem") || node.is("TensorListSetItem") || node.is("TensorListGather"))
    return true;
  return has_only_arrays(node) && (!node.is_stateful() || stateful_op_needs_xla(node));
}

// An Assert's operands are still waited for, as they may bring side effects.
void remove_check(Node& check) {
  if (!check.is("Assert"))
    return become(check, "Identity", {check.inputs().begin(), check.inputs().end()});
  for (const Value input : check.inputs()) check.add_control(input.node);
  become(check, "NoOp", {});
}

bool must_compile(const Node& owner) {
  Function* callee = called_function(owner);
  return owner.attr(kMustCompileAttr).boolean() ||
         (callee != nullptr && callee->attr(kMustCompileAttr).boolean());
}

bool is_constant_call(const Node& call) {
  return !call.is_stateful() && std::ranges::all_of(call.inputs(), [](Value input) {
    return skip_identities(input).node->is("Const");
  });
}

}  // namespace

Compiled compilation_within(const Node& owner) {
  if (is_compiled(owner)) return compiled_mark(owner);
  return must_compile(owner) ? Compiled::kYes : Compiled::kNo;
}

int CompiledCalls::scope_of(const Node& node) const { return value_or(scopes_, &node); }

CompiledCalls::Call CompiledCalls::begin(const Node& call) {
  const Compiled mark = compilation_within(call);
  if (mark == Compiled::kNo) return {};
  const int outer = scope_of(call);
  if (outer == kFolded || (!is_compiled(call) && is_constant_call(call))) return {mark, kFolded};
  return {mark, outer == 0 || must_compile(call) ? ++num_scopes_ : outer};
}

void CompiledCalls::mark(const Call& call, std::span<Node* const> inlined) {
  if (call.mark == Compiled::kNo) return;
  for (Node* node : inlined) {
    scopes_[node] = call.scope;
    const bool is_random = is_named_stateless(*node) && functional_op(*node).empty();
    if (has_trait(*node, kAsserts)) {
      remove_check(*node);
    } else if (takes_mark(*node, call.mark) && !(is_random && call.scope == kFolded)) {
      set_compiled(*node, call.mark);
      if (is_random) random_ops_.push_back(node);
    }
  }
}

void CompiledCalls::pin_random_ops(const Graph& graph) {
  if (random_ops_.empty()) return;
  std::vector<bool> is_foldable(graph.id_limit());
  for (const Node* node : topological_order(graph)) {
    const int scope = scope_of(*node);
    const auto is_known = [&](Value input) {
      return is_foldable[input.node->id()] && scope_of(*input.node) == scope;
    };
    is_foldable[node->id()] =
        scope != 0 && !node->is_stateful() &&
        (measures_sizes(*node) || std::ranges::all_of(node->inputs(), is_known));
  }
  for (Node* node : random_ops_) {
    if (!is_foldable[node->id()]) node->set_attr(kPinnedAttr, attr::boolean(true));
  }
}

}  // namespace graphshard
