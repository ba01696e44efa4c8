#include "local/recompute/gates.h"

#include "local/devices.h"
#include "local/effects.h"
#include "local/recompute/recompute.h"
#include "local/region_builder.h"

namespace graphshard {
namespace {

Node* add_identity(LocalProgram& program, Value value, const Node& user) {
  const Value made = build_on(user.graph(), devices_of(user), user,
                              [&](Builder& b) { return b.op("Identity", {value}); });
  program.give_shape(made, value);
  return made.node;
}

}  // namespace

Gates::Gates(LocalProgram& program, Function& region, const Sweep& sweep)
    : program_(program),
      sweep_(sweep),
      needs_(region),
      gradients_(region.body().id_limit()),
      writes_(gradients_.size()) {
  for (Node* node : sweep.order()) {
    int& own = writes_[node->id()];
    for_each_source(*node, [&](const Node& from) { own = std::max(own, writes_[from.id()]); });
    if (has_regions(*node) ? any_within({node}, is_device_write) : is_device_write(*node)) ++own;
  }
  const auto position = [&](Use use) { return sweep.position(*use.user); };
  for (auto at = sweep.backward().rbegin(); at != sweep.backward().rend(); ++at) {
    const Node& node = **at;
    if (!sweep.is_aside(node)) {
      gradients_[node.id()] = latest_gradient_among(node.inputs());
    } else if (!node.uses().empty()) {
      const Node& first = *std::ranges::min(node.uses(), {}, position).user;
      if (devices_of(first) == devices_of(node)) gradients_[node.id()] = gradient_before(first);
    }
  }
}

Value Gates::latest_gradient_among(std::span<const Value> operands) const {
  Value latest;
  for (const Value operand : operands) {
    const Node& source = *operand.node;
    if (sweep_.is_forward(source) || sweep_.is_aside(source) ||
        operand.type() == DataType::kResource)
      continue;
    if (!latest || sweep_.position(source) > sweep_.position(*latest.node)) latest = operand;
  }
  return latest;
}

Gates::Wait Gates::wait_for(Value gradient) const {
  return {needs_.of(*gradient.node), writes_[gradient.node->id()]};
}

Gates::Wait Gates::combined(Wait a, Wait b) {
  return {needs_.sets().intersect(a.results, b.results), std::max(a.writes, b.writes)};
}

bool Gates::may_wait(const Node& node, Wait wait) {
  return wait.writes <= writes_[node.id()] && needs_.sets().includes(wait.results, needs_.of(node));
}

void Gates::hold_back(Node& node, Value gradient) {
  const DeviceSet devices = devices_of(node);
  Node*& gate = gates_[{gradient, devices.axes.empty() ? -1 : devices.place}];
  if (gate == nullptr) {
    gate = add_identity(program_, gradient, node);
    gate->set_attr(kGateAttr, attr::boolean(true));
  }
  if (!is_collective(node)) return node.add_control(gate);
  // A collective takes no control edge.
  Node* operand = add_identity(program_, node.input(0), node);
  operand->add_control(gate);
  node.set_input(0, operand->output());
}

}  // namespace graphshard
