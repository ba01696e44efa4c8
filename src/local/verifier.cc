#include "local/verifier.h"

#include <algorithm>
#include <numeric>

#include "ir/diagnostics.h"
#include "local/devices.h"
#include "local/replication.h"
#include "local/schedule.h"
#include "local/shapes.h"

namespace graphshard {
namespace {

// Returns how many places the axes have.
int verify_axes(const Node& node, const std::vector<int64_t>& axes, const Mesh& mesh) {
  uint32_t used = 0;
  for (const int64_t axis : axes) {
    if (axis < 0 || axis >= std::ssize(mesh.axes()) || (used >> axis & 1U) != 0)
      fail_at(node, "its axes must be different ones of the mesh {}", mesh.to_string());
    used |= 1U << axis;
  }
  return mesh.num_shards(AxisList::of(axes));
}

void verify_device_set(const Node& node, const Mesh& mesh) {
  const std::vector<int64_t> set = node.attr(kDevicesAttr).integers();
  if (set.empty() || set[0] < 0 || set[0] >= verify_axes(node, {set.begin() + 1, set.end()}, mesh))
    fail_at(node, "its device set needs a place along its axes");
}

void verify_communication(const Node& node, const Mesh& mesh) {
  const int places = verify_axes(node, node.attr("axes").integers(), mesh);
  std::vector<int64_t> named = node.attr(kGroupsAttr).integers();
  std::erase(named, -1);
  std::sort(named.begin(), named.end());
  std::vector<int64_t> all(node.has_attr(kGroupsAttr) ? places : 0);
  std::iota(all.begin(), all.end(), 0);
  if (named != all)
    fail_at(node, "its replica groups must name each of its {} places once", places);
  if (node.is(kSendRecvOp)) {
    const DeviceSet senders{axes_of(node), static_cast<int>(node.attr("source").integer())};
    if (devices_holding(node.input(0)) != senders)
      fail_at(node, "its source is not the device set of its operand");
  } else if ((axes_of(node).mask() & devices_of(node).axes.mask()) != 0) {
    fail_at(node, "its axes lead out of its device set");
  }
  const std::vector<int64_t> sources = node.attr("sources").integers();
  const auto is_place = [&](int64_t source) { return source >= 0 && source < places; };
  if (node.is(kPermuteOp) &&
      (std::ssize(sources) != places || !std::all_of(sources.begin(), sources.end(), is_place)))
    fail_at(node, "it needs a source for each of its {} places", places);
}

void verify_local_node(Node& node, const LocalProgram& program) {
  if (is_collective(node) || node.is(kShardIndexOp) || (has_regions(node) && node.has_attr("axes")))
    verify_communication(node, program.mesh);
  if (is_collective(node)) verify_collective_shapes(node, program);
  if (variable_number(node) >= std::ssize(program.variables))
    fail_at(node, "the program has no variable {}", variable_number(node));
}

void verify_operands_are_there(const Node& node) {
  for (int i = 0; i < node.num_inputs(); ++i) {
    const Value input = node.input(i);
    if (!node.is(kSendRecvOp) && !devices_holding(input).includes(devices_taking(node, i)))
      fail_at(node, "its operand '{}' is on other devices, and is not sent", input.name());
  }
}

void verify_schedule(Function& region, const std::vector<Step>& steps) {
  std::vector<bool> has_run(region.body().id_limit());
  const auto is_ready = [&](const Node* node) {
    return has_run[node->id()] || !is_in_a_step(*node);
  };
  for (const Step& step : steps) {
    const Node& first = *step.nodes.front();
    for (const Node* node : step.nodes) {
      if (is_ready(node)) fail_at(*node, "it needs no step, or is in two");
      const bool is_like_first = step.kind == Step::Kind::kSegment || node == &first ||
                                 (is_collective(*node) && step.kind == Step::Kind::kCollective &&
                                  fusion_key(*node) == fusion_key(first));
      if (step_kind(*node) != step.kind || !is_like_first || devices_of(*node) != devices_of(step))
        fail_at(*node, "it cannot share a step with '{}'", first.name());
      const auto has_come = [&](Value input) { return is_ready(input.node); };
      if (!std::all_of(node->inputs().begin(), node->inputs().end(), has_come) ||
          !std::all_of(node->controls().begin(), node->controls().end(), is_ready))
        fail_at(*node, "it is scheduled before a node that it needs");
      if (step.kind == Step::Kind::kSegment) has_run[node->id()] = true;
    }
    for (const Node* node : step.nodes) has_run[node->id()] = true;
  }
  for (const Node* node : region_order(region)) {
    if (!is_ready(node)) fail_at(*node, "it is in no step");
    verify_operands_are_there(*node);
  }
}

}  // namespace

void verify_local_program(const LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    for (const Node* node : region->body().nodes()) {
      if (node->has_attr(kDevicesAttr)) verify_device_set(*node, program.mesh);
    }
    for (Node* node : region->body().nodes()) verify_local_node(*node, program);
    if (const auto found = program.schedules.find(region); found != program.schedules.end())
      verify_schedule(*region, found->second);
  }
  if (!is_per_device(program)) Replication(program).verify();
}

}  // namespace graphshard
