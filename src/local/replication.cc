#include "local/replication.h"

#include "ir/diagnostics.h"
#include "ops/description.h"

namespace graphshard {
namespace {

constexpr int64_t kFollowsDataflow = -1;
static_assert(AxisList::kMostAxes <= 8, "a mask of axes is kept in a byte");

bool writes_resources(const Node& node) {
  if (node.num_inputs() < 2 || node.input(0).type() != DataType::kResource || has_regions(node))
    return false;
  return declared_effect(node) == Effect::kWritesVariables || traits_of(node).stores.operand >= 0 ||
         node.is("TensorArraySplitV3");
}

}  // namespace

void state_varying_axes(Value value, uint32_t axes) {
  std::vector<int64_t> stated = value.node->attr(kVariesAttr).integers();
  stated.resize(value.node->num_outputs(), kFollowsDataflow);
  stated[value.index] = axes;
  state_varying_axes(*value.node, std::move(stated));
}

void state_varying_axes(Node& node, std::vector<int64_t> masks) {
  masks.resize(node.num_outputs(), kFollowsDataflow);
  node.set_attr(kVariesAttr, attr::integers(masks));
}

// A value's mask only gains axes, so each edge is followed a few times at most.
Replication::Replication(const LocalProgram& program)
    : program_(program),
      mesh_(program.mesh),
      all_axes_(mesh_.splitting_axes().mask() | mesh_.time_axis().mask()) {
  for (const Entry& entry : program.entries) add_region(*entry.function, nullptr);
  for (const Region& region : regions_) {
    for (Node* node : region.nodes) add_sources(*node);
  }
  while (!pending_.empty()) {
    const Value value = pending_.back();
    pending_.pop_back();
    const uint32_t axes = varying_axes(value);
    for (const Use use : value.node->uses()) {
      if (!use.is_control() && use.value() == value) pass_on(use, axes);
    }
  }
}

void Replication::add_region(Function& function, Node* owner) {
  const Graph& graph = function.body();
  Region region{owner, graph.nodes(), std::vector<uint32_t>(graph.id_limit()), {}};
  uint32_t count = 0;
  for (Node* node : region.nodes) {
    region.first_output[node->id()] = count;
    count += node->num_outputs();
    for (Function* inner : regions_of(*node)) add_region(*inner, node);
  }
  region.masks.resize(count);
  for (int i = 0; owner != nullptr && i < std::ssize(function.results()); ++i)
    result_numbers_[function.results()[i]] = i;
  if (regions_.size() <= graph.number()) regions_.resize(graph.number() + 1);
  regions_[graph.number()] = std::move(region);
}

uint32_t Replication::varying_axes(Value value) const {
  const Region& region = regions_[value.node->graph().number()];
  return region.masks[region.first_output[value.node->id()] + value.index];
}

void Replication::add(Value value, uint32_t axes) {
  Region& region = regions_[value.node->graph().number()];
  uint8_t& mask = region.masks[region.first_output[value.node->id()] + value.index];
  if ((axes & all_axes_ & ~uint32_t{mask}) == 0) return;
  mask |= axes & all_axes_;
  pending_.push_back(value);
}

void Replication::add_sources(Node& node) {
  if (node.has_attr(kVariesAttr)) {
    const std::vector<int64_t> stated = node.attr(kVariesAttr).integers();
    for (int r = 0; r < std::ssize(stated); ++r) {
      if (stated[r] != kFollowsDataflow) add(node.output(r), static_cast<uint32_t>(stated[r]));
    }
  } else if (node.is(kShardIndexOp) || node.is(kReduceScatterOp) || node.is(kAllToAllOp)) {
    add(node.output(), axes_of(node).mask());
  } else if (node.is("VarHandleOp") && variable_number(node) >= 0) {
    add_to_outputs(node, program_.variables[variable_number(node)].layout.split_axes());
  } else if (node.is_stateful() && draws(declared_effect(node))) {
    add_to_outputs(node, mesh_.splitting_axes().mask());
  }
}

void Replication::add_to_outputs(Node& node, uint32_t axes) {
  const int count = node.num_outputs();
  if (count == 0 || node.has_attr(kOnceAttr)) return;
  const std::vector<int64_t> stated =
      node.has_attr(kVariesAttr) ? node.attr(kVariesAttr).integers() : std::vector<int64_t>();
  // An array's flow is a scalar that only orders its ops.
  for (int r = 0; r < (node.is("TensorArrayGradV3") ? 1 : count); ++r) {
    if (stated.empty() || stated[r] == kFollowsDataflow) add(node.output(r), axes);
  }
}

void Replication::pass_on(Use use, uint32_t axes) {
  Node& user = *use.user;
  if (is_function_result(user)) {
    Node* owner = regions_[user.graph().number()].owner;
    if (owner == nullptr || owner->has_attr(kVariesAttr)) return;
    Function& region = *user.graph().function();
    const int index = result_numbers_.at(&user);
    add(owner->output(index), axes);
    if (owner->is(kLoopOp)) add(region.args()[index]->output(), axes);
    // Devices that leave a loop at different times leave it with different values.
    if (owner->is(kLoopOp) && index == 0) add_to_outputs(*owner, axes);
  } else if (has_regions(user)) {
    const int arg = use.input - operand_for_arg(user, 0);
    if (arg < 0) return add_to_outputs(user, axes);
    for (Function* region : regions_of(user)) add(region->args()[arg]->output(), axes);
    if (arg < num_carried(user)) add(user.output(arg), axes);
    if (use.input == 0) add_to_outputs(user, axes);
  } else if (user.is(kAllReduceOp) || user.is(kAllGatherOp)) {
    add_to_outputs(user, axes & ~axes_of(user).mask());
  } else if (user.is(kPermuteOp)) {
    add_to_outputs(user, after_permute(user, axes));
  } else if (!has_trait(user, kIgnoresElements)) {
    add_to_outputs(user, axes);
  }
}

// The result differs along an axis if neighbours on it receive from devices that differ.
uint32_t Replication::after_permute(const Node& permute, uint32_t axes) const {
  const AxisList group = axes_of(permute);
  const AxisList differing = group.among(axes);
  const std::vector<int64_t> sources = permute.attr("sources").integers();
  const auto received = [&](int device) {
    const auto source = static_cast<int>(sources[mesh_.shard_of(device, group)]);
    return mesh_.shard_of(mesh_.neighbour(0, group, source), differing);
  };
  uint32_t result = axes & ~group.mask();
  for (int i = 0; i < group.size(); ++i) {
    const AxisList axis = AxisList::of({group[i]});
    for (int place = 0; place < std::ssize(sources) && (result & axis.mask()) == 0; ++place) {
      const int device = mesh_.neighbour(0, group, place);
      if (received(device) != received(mesh_.neighbour(device, axis, 0))) result |= axis.mask();
    }
  }
  return result;
}

void Replication::refuse_if(uint32_t axes, const Node& node, std::string_view what) const {
  if (axes == 0) return;
  fail_at(node, "internal error: {} may differ between the devices along '{}', and must not", what,
          mesh_.names_of(AxisList::of_mask(axes)));
}

void Replication::verify_value(Value value, uint32_t allowed) const {
  // A loop or a conditional that nothing uses has been removed, but not the nodes inside it.
  const uint32_t region = value.node->graph().number();
  if (region >= regions_.size() || regions_[region].nodes.empty()) return;
  refuse_if(varying_axes(value) & ~allowed, *value.node, "its result");
}

void Replication::verify() const {
  for (const Entry& entry : program_.entries) {
    verify_region(*entry.function, 0);
    for (const Node* result : entry.function->results())
      refuse_if(varying_axes(result->input(0)), *result->input(0).node, "the output that it gives");
  }
}

// `control` has the axes along which devices may differ in whether they run the region.
void Replication::verify_region(Function& function, uint32_t control) const {
  for (Node* node : regions_[function.body().number()].nodes) verify_node(*node, control);
}

void Replication::verify_node(Node& node, uint32_t control) const {
  const bool runs_once = node.has_attr(kOnceAttr);
  if (runs_once || is_collective(node)) refuse_if(control, node, "the condition of its branch");
  if (runs_once) {
    for (const Value input : node.inputs())
      refuse_if(varying_axes(input), node, "it runs once, but its operand");
  } else if (writes_resources(node)) {
    uint32_t written = control;
    for (const Value input : node.inputs()) written |= varying_axes(input);
    refuse_if(written & ~varying_axes(node.input(0)), node,
              "what it writes to a replicated resource");
  }
  if (!has_regions(node)) return;
  const uint32_t own = varying_axes(node.is(kLoopOp) ? node.output(0) : node.input(0));
  if (node.is(kLoopOp) && !is_manual(node)) refuse_if(own, node, "the loop's condition");
  for (Function* region : regions_of(node)) verify_region(*region, control | own);
}

}  // namespace graphshard
