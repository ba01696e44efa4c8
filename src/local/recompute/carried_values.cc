#include "local/recompute/carried_values.h"

namespace graphshard {
namespace {

void set_operands(Node& loop, const std::vector<Value>& operands, size_t carried) {
  loop.set_attr("T", attr::types(types_of(std::span(operands).first(carried))));
  loop.set_attr("Tin", attr::types(types_of(std::span(operands).subspan(carried))));
  loop.set_inputs(operands);
}

template <typename Item>
std::vector<Item> without(std::span<const Item> items, std::span<const int> places) {
  std::vector<Item> kept;
  for (int i = 0; i < std::ssize(items); ++i) {
    if (!is_one_of(i, places)) kept.push_back(items[i]);
  }
  return kept;
}

}  // namespace

Value add_carried(Node& loop, Value initial) {
  Function& body = *regions_of(loop)[0];
  const int place = num_carried(loop);
  Node* arg = body.add_arg("carried", initial.type());
  std::vector<Node*> args = body.args();
  std::rotate(args.begin() + place, args.end() - 1, args.end());
  body.set_args(std::move(args));
  std::vector<Value> operands(loop.inputs().begin(), loop.inputs().end());
  operands.insert(operands.begin() + place, initial);
  set_operands(loop, operands, place + 1);
  return arg->output();
}

Value add_invariant(Node& loop, Value operand) {
  std::vector<Value> operands(loop.inputs().begin(), loop.inputs().end());
  operands.push_back(operand);
  set_operands(loop, operands, num_carried(loop));
  return regions_of(loop)[0]->add_arg("outer", operand.type())->output();
}

void remove_carried(LocalProgram& program, Node& loop, std::span<const int> places) {
  Function& body = *regions_of(loop)[0];
  const std::vector<Value> outputs = without<Value>(loop.outputs(), places);
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (outputs[i].index == i) continue;
    loop.graph().replace_uses(outputs[i], loop.output(i));
    program.shapes.erase(loop.output(i));
    program.give_shape(loop.output(i), outputs[i]);
  }
  for (int i = std::ssize(outputs); i < loop.num_outputs(); ++i)
    program.shapes.erase(loop.output(i));
  set_operands(loop, without(loop.inputs(), places), outputs.size());
  body.set_results(without<Node*>(body.results(), places));
  remove_unused(body);
  body.set_args(without<Node*>(body.args(), places));
}

}  // namespace graphshard
