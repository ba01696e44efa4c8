#include "local/stages/task.h"

#include "local/region_builder.h"
#include "local/schedule.h"

namespace graphshard {

Task::Task(LocalProgram& program, Graph& body, DeviceSet devices, int lag)
    : program_(program),
      body_(body),
      devices_(devices),
      lag_(lag),
      idle_(*program.module->add_function("idle")),
      work_(*program.module->add_function("task")) {
  work_.body().stop_listing_names();
}

int Task::add_operand(DataType type) {
  Node* own = work_.add_arg("outer", type);
  Node* idle = idle_.add_arg("outer", type);
  for (Node* arg : {own, idle}) set_devices(*arg, devices_);
  idle_args_[own] = idle->output();
  operands_.emplace_back();
  return static_cast<int>(operands_.size()) - 1;
}

Value Task::take(Value outer) {
  if (const Value known = value_or(args_, outer)) return known;
  const int operand = add_operand(outer.type());
  set_operand(operand, outer);
  program_.give_shape(arg(operand), outer);
  return args_[outer] = arg(operand);
}

int Task::give(Value inner, Value otherwise) {
  const auto [entry, is_new] = results_.try_emplace(inner, results_.size());
  if (!is_new) return entry->second;
  const Value unchanged = otherwise
                              ? idle_args_.at(otherwise.node)
                              : build_on(idle_.body(), devices_, *inner.node,
                                         [&](Builder& b) { return empty_tensor(b, inner.type()); });
  set_devices(*work_.add_result("result", inner), devices_);
  set_devices(*idle_.add_result("result", unchanged), devices_);
  return entry->second;
}

// A task that spans devices is no single call, which would wait for all its operands and give all
// its results at once. Control edges do not reach a collective, so an Identity stands in for it.
void Task::hold_to_turn(Value turn, Value next) {
  const auto identity = [&](Value value) {
    const Value same = build_on(work_.body(), devices_, *value.node,
                                [&](Builder& b) { return b.op("Identity", {value}); });
    program_.give_shape(same, value);
    return same;
  };
  const std::vector<Node*> nodes = work_.body().nodes();
  Node* start = identity(turn).node;
  for (Node* node : nodes) {
    bool is_first = is_in_a_step(*node);
    for_each_source(*node, [&](const Node& source) { is_first &= !is_in_a_step(source); });
    if (is_first && is_collective(*node)) node->set_input(0, identity(node->input(0)));
    if (is_first) (is_collective(*node) ? node->input(0).node : node)->add_control(start);
    if (!is_function_result(*node) || (node->num_inputs() > 0 && node->input(0) == next)) continue;
    for_each_source(*node, [&](Node& last) {
      if (is_in_a_step(last))
        next.node->add_control(is_collective(last) ? identity(last.output()).node : &last);
    });
  }
}

Node* Task::finish(Value is_active, Value turn, std::string_view name) {
  const Value own_turn = take(turn);
  const Value next = build_on(work_.body(), devices_, *turn.node,
                              [&](Builder& b) { return b.op("Identity", {own_turn}); });
  give(next, own_turn);
  conditional_ = body_.add(fmt::format("stage{}/task", devices_.place), "Case");
  conditional_->add_input(is_active);
  for (const Value operand : operands_) conditional_->add_input(operand);
  conditional_->set_attr("branches", attr::functions({{idle_.name()}, {work_.name()}}));
  conditional_->set_attr(kLagAttr, attr::integer(lag_));
  conditional_->set_attr(kTaskAttr, attr::string(name));
  set_devices(*conditional_, devices_);
  restate_types(*conditional_);
  if (spans_devices(*conditional_)) hold_to_turn(own_turn, next);
  for (const Value output : conditional_->outputs())
    program_.give_shape(output, work_.results()[output.index]->input(0));
  return conditional_;
}

}  // namespace graphshard
