#include "passes/compiled_calls.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/call_graph.h"
#include "passes/rewriting.h"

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
  const std::span<const DataType> results = node.output_types();
  return std::all_of(node.inputs().begin(), node.inputs().end(),
                     [&](Value input) { return is_array(input.type()); }) &&
         std::all_of(results.begin(), results.end(),
                     [&](DataType type) { return is_array(type) && type != DataType::kResource; });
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
  const bool passes_value = !check.is("Assert");
  if (!passes_value) {
    for (const Value input : check.inputs()) check.add_control(input.node);
    check.set_inputs({});
  }
  check.set_op(passes_value ? "Identity" : "NoOp");
  remove_attrs_if(check, [](std::string_view key) { return !key.starts_with('_'); });
  infer_attrs_from_inputs(check);
}

}  // namespace

Compiled compilation_within(const Node& owner) {
  if (is_compiled(owner)) return compiled_mark(owner);
  Function* callee = called_function(owner);
  const bool must_compile = owner.attr(kMustCompileAttr).boolean() ||
                            (callee != nullptr && callee->attr(kMustCompileAttr).boolean());
  return must_compile ? Compiled::kYes : Compiled::kNo;
}

void mark_compiled(Node& node, Compiled mark) {
  if (node.is("Assert") || node.op().starts_with("CheckNumerics")) return remove_check(node);
  if (takes_mark(node, mark)) set_compiled(node, mark);
}

}  // namespace graphshard
