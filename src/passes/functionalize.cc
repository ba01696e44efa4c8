#include "passes/functionalize.h"

#include "analysis/frames.h"
#include "ir/builder.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "passes/control_flow/conds.h"
#include "passes/control_flow/loops.h"
#include "passes/control_flow/partial_fetches.h"
#include "passes/reference_variables.h"
#include "passes/rewriting.h"
#include "passes/variable_references.h"

namespace graphshard {
namespace {

bool forwards_reference(const Node& node) {
  return node.is("RefIdentity") || (node.op().starts_with("Ref") && flow_op(node) != FlowOp::kNone);
}

// A second node for the queue or table behind `reference`, in the same loop and branch as that.
Value name_resource_again(const Node& user, Value reference) {
  Node* owner = reference.node;
  while (forwards_reference(*owner) && !owner->is("RefMerge")) owner = owner->input(0).node;
  if (is_reference_variable(*owner) || owner->num_inputs() > 0 || owner->signature() == nullptr ||
      owner->signature()->find_attr("shared_name") == nullptr) {
    fail_at(user, "it needs the reference from '{}', which cannot pass into a loop or a branch",
            owner->name());
  }
  owner->set_attr("shared_name", attr::string(shared_name_of(*owner)));
  Graph& graph = user.graph();
  Node* copy = graph.add_copy(*owner, owner->name());
  Node* arrived = Builder(graph, user.name()).node("Identity", {reference});
  inherit_context(user, *arrived);
  copy->add_control(arrived);
  return copy->output();
}

// No function takes a reference, so the nodes that forward one are left forwarding a plain value.
void cut_references(Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  for (Node* node : nodes) {
    if (forwards_reference(*node) || node->signature() == nullptr) continue;
    for (int i = 0; i < node->num_inputs(); ++i) {
      if (!forwards_reference(*node->input(i).node)) continue;
      const std::vector<DataType> expected = node->expected_input_types();
      if (static_cast<size_t>(i) < expected.size() && is_ref(expected[i])) {
        node->set_input(i, name_resource_again(*node, node->input(i)));
      }
    }
  }
  for (Node* node : nodes) {
    if (forwards_reference(*node)) node->set_op(node->op().substr(3));
  }
}

}  // namespace

void functionalize(Graph& graph, std::span<const std::string> kept_nodes) {
  if (!has_v1_control_flow(graph)) return;
  topological_order(graph);  // Refuses cycles, which the walks below would follow for ever.
  cut_references(graph);
  functionalize_loops(graph, kept_nodes);
  functionalize_conds(graph, kept_nodes);
  drop_stale_colocations(graph);
}

void functionalize_entry(Function& entry) {
  Graph& graph = entry.body();
  expose_partial_effects(entry);
  if (entry.results().size() < 2 || !has_v1_control_flow(graph)) return functionalize(graph);
  topological_order(graph);
  cut_references(graph);
  split_loops_by_effects(entry);
  functionalize_loops(graph, {});
  functionalize_conds(graph, {}, /*is_entry=*/true);
  drop_stale_colocations(graph);
}

void functionalize_module(Module& module, const PassOptions& options) {
  for (Graph* graph : module.graphs()) {
    if (!has_v1_control_flow(*graph)) continue;
    convert_reference_variables(*graph, kept_nodes_of(*graph, options));
    functionalize(*graph, kept_nodes_of(*graph, options));
  }
}

}  // namespace graphshard
