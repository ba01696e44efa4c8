#include "tpu/import/hidden_collectives.h"

#include <numeric>

#include "ir/internal_ops.h"
#include "local/devices.h"
#include "local/schedule.h"
#include "local/write_phases.h"
#include "passes/node_lists.h"
#include "support/wire.h"

namespace graphshard {
namespace {

constexpr std::string_view kHiddenOp = "_HiddenCollective";
constexpr std::string_view kBarrierOp = "NoOp";

void register_hidden_op(Module& module) {
  // An OpDef: its name, a list of operands, a result, and that it has state.
  WireWriter op;
  op.bytes(1, kHiddenOp)
      .bytes(2, WireWriter().bytes(1, "operands").bytes(6, "Tin").view())
      .bytes(3, WireWriter().bytes(1, "output").bytes(4, "T").view())
      .integer(17, 1);
  module.add_custom_op(module.arena().copy(op.view()));
}

bool is_hidden(const Node& node) { return node.is(kHiddenOp); }

void show(Node& node, AxisList axis) {
  const std::string op(node.attr("op").string());
  for (const std::string_view key : {std::string_view("op"), std::string_view("Tin"), kOnceAttr})
    node.remove_attr(key);
  node.set_op(op);
  if (op == kBarrierOp) {
    node.remove_attr("T");
    node.set_attr(kBookkeepingAttr, attr::boolean(true));
  } else {
    node.set_attr("axes", attr::integers(axis.to_vector()));
  }
}

}  // namespace

void hide_collectives(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (!is_collective(*node) && !node->is(kShardIndexOp)) continue;
    register_hidden_op(node->module());
    node->set_attr("op", attr::string(node->op()));
    node->set_attr("Tin", attr::types(types_of(node->inputs())));
    node->set_op(kHiddenOp);
  }
}

Node* add_hidden_barrier(Builder& b) {
  register_hidden_op(b.graph().module());
  return b.node(kHiddenOp, {},
                {{"op", attr::string(kBarrierOp)},
                 {"Tin", attr::types({})},
                 {"T", attr::type(DataType::kBool)}});
}

void spread_over_replicas(LocalProgram& program, int replicas) {
  std::vector<Mesh::Axis> axes = program.mesh.axes();
  const AxisList axis = AxisList::of({std::ssize(axes)});
  axes.push_back({"replica", replicas});
  program.mesh = Mesh(axes);
  for (const Entry& entry : program.entries)
    entry.function->set_attr(kPerDeviceAttr, attr::boolean(true));
  std::vector<int> all(replicas);
  std::iota(all.begin(), all.end(), 0);
  std::vector<Node*> hidden;
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      // One device's own barriers may lie where replicas go different ways.
      if (is_barrier(*node)) node->remove_attr(kBookkeepingAttr);
      if (is_hidden(*node)) hidden.push_back(node);
      const auto exchanges = [](const Node& inner) {
        return is_hidden(inner) && inner.attr("op").string() != kShardIndexOp;
      };
      if (has_regions(*node) && any_within({node}, exchanges)) set_groups(*node, axis, {all});
    }
  }
  for (Node* node : hidden) show(*node, axis);
  // Each was a step of its own, as a node that runs once is.
  for (auto& [region, steps] : program.schedules) {
    std::erase_if(steps, [](const Step& step) { return !is_in_a_step(*step.nodes[0]); });
    for (Step& step : steps) step.kind = step_kind(*step.nodes[0]);
  }
}

}  // namespace graphshard
