#include "local/recompute/loop_pair.h"

#include "local/devices.h"
#include "local/recompute/carried_values.h"
#include "local/recompute/prices.h"
#include "local/region_builder.h"
#include "local/replication.h"
#include "local/schedule.h"

namespace graphshard {
namespace {

constexpr std::string_view kEmptyListOp = "EmptyTensorList";
constexpr std::string_view kPushOp = "TensorListPushBack";
constexpr std::string_view kPopOp = "TensorListPopBack";

Function& body_of(const Node& loop) { return *regions_of(loop)[0]; }

bool is_plain_loop(const Node& node) {
  return node.is(kLoopOp) && !node.has_attr(kVariesAttr) && !node.has_attr(kGroupsAttr) &&
         !node.has_attr(kMicroBatchesAttr) && !node.has_attr(kOnceAttr);
}

// The one node that touches a carried list in each iteration, if it is such an op.
Node* only_op_on(const Node& loop, int place, std::string_view op) {
  const Node& arg = *body_of(loop).args()[place];
  Node& node = *body_of(loop).results()[place]->input(0).node;
  const bool is_alone =
      node.is(op) && node.input(0).node == &arg && arg.uses().size() == 1 &&
      uses_of(node.output()).size() == 1 && body_of(loop).results()[place]->input(0).index == 0 &&
      !node.has_attr(kOnceAttr) && std::ranges::none_of(node.uses(), &Use::is_control);
  return is_alone ? &node : nullptr;
}

int place_of_list(const Node& op) {
  return place_in(op.graph().function()->args(), *op.input(0).node);
}

}  // namespace

// Each list starts empty, and takes or gives one element in each iteration. So all that are popped
// together were pushed together.
std::vector<LoopPair> LoopPair::all_in(LocalProgram& program, Function& region) {
  std::vector<LoopPair> pairs;
  for (Node* loop : region.body().nodes()) {
    if (!is_plain_loop(*loop)) continue;
    std::optional<LoopPair> pair;
    for (const Value list : loop->outputs()) {
      if (!loop->input(list.index).node->is(kEmptyListOp)) continue;
      const std::vector<Use> uses = uses_of(list);
      if (uses.size() != 1) continue;
      auto [backward, place] = uses[0];
      if (!is_plain_loop(*backward) || place >= num_carried(*backward) ||
          devices_of(*backward) != devices_of(*loop) || !uses_of(backward->output(place)).empty())
        continue;
      const List found{only_op_on(*loop, list.index, kPushOp),
                       only_op_on(*backward, place, kPopOp)};
      if (found.push == nullptr || found.pop == nullptr) continue;
      if (!pair) pair = LoopPair(program, *loop, *backward);
      if (pair->backward_ == backward) pair->lists_.push_back(found);
    }
    if (!pair) continue;
    Function& body = body_of(*loop);
    pair->block_ = filtered(region_order(body), [](Node* node) { return !is_interface(*node); });
    for (int i = 0; i < num_carried(*loop); ++i) {
      if (const Value arg = body.args()[i]->output(); !program.shapes.contains(arg))
        program.give_shape(arg, body.results()[i]->input(0));
    }
    pairs.push_back(std::move(*pair));
  }
  return pairs;
}

CutProblem LoopPair::problem() const {
  Function& body = body_of(*forward_);
  const std::vector<Value> wanted = mapped(lists_, &List::element);
  std::vector<Value> states;
  std::vector<Value> kept_anyway;
  for (int i = 0; i < num_carried(*forward_); ++i) {
    states.push_back(body.args()[i]->output());
    // The next iteration pushes it.
    const Value next = body.results()[i]->input(0);
    if (is_one_of(states.back(), wanted) && !is_function_arg(*buffer_of(*program_, next).node))
      kept_anyway.push_back(next);
  }
  return {*program_, block_, wanted, kept_anyway, states};
}

void LoopPair::apply(const CutProblem::Answer& answer) {
  absl::flat_hash_set<const Node*> chosen;
  for (size_t place = 0; place < block_.size(); ++place) {
    if (answer.is_copied[place]) chosen.insert(block_[place]);
  }
  if (chosen.empty()) return;
  const auto is_dropped = [&](const List& list) { return chosen.contains(list.element().node); };
  for (const List& list : lists_) {
    if (!is_dropped(list)) brought_[list.element()] = list.pop->output(1);
  }
  Graph& into = body_of(*backward_).body();
  for (Node* node : block_) {
    if (!chosen.contains(node)) continue;
    Node* copy = add_recomputation(*program_, *node, into);
    for (const Value input : std::vector(node->inputs().begin(), node->inputs().end()))
      copy->add_input(bring_over(input));
    for (const Value output : node->outputs()) brought_[output] = copy->output(output.index);
  }
  std::vector<int> pushed;
  std::vector<int> popped;
  for (const List& list : filtered(lists_, is_dropped)) {
    into.replace_uses(list.pop->output(1), brought_.at(list.element()));
    pushed.push_back(place_of_list(*list.push));
    popped.push_back(place_of_list(*list.pop));
  }
  remove_carried(*program_, *backward_, popped);
  remove_carried(*program_, *forward_, pushed);
}

Value LoopPair::bring_over(Value value) {
  if (const auto known = brought_.find(value); known != brought_.end()) return known->second;
  const Node& node = *value.node;
  const int arg = is_function_arg(node) ? place_in(body_of(*forward_).args(), node) : -1;
  Value same;
  if (arg >= num_carried(*forward_)) {
    same = add_invariant(*backward_, forward_->input(arg));
  } else if (is_rematerialized(node)) {
    same = body_of(*backward_).body().add_copy(node, node.name())->output();
  } else {
    same = pass_in_new_list(value);
  }
  program_->give_shape(same, value);
  return brought_[value] = same;
}

Value LoopPair::pass_in_new_list(Value value) {
  const NewAttrs type = {{"element_dtype", attr::type(value.type())}};
  // The same op on the same devices. Its last operands say that sizes are unknown.
  const auto add = [&](const Node& like, std::vector<Value> operands, int unknown_sizes) {
    return build_on(like.graph(), devices_of(like), *value.node, [&](Builder& b) {
      for (int i = 0; i < unknown_sizes; ++i) operands.push_back(b.integer(-1));
      return b.op(like.op(), operands, type);
    });
  };
  const auto& [push, pop] = lists_[0];
  const int place = num_carried(*forward_);
  const Value empty = add(*forward_->input(place_of_list(*push)).node, {}, 2);
  const Value pushed = add(*push, {add_carried(*forward_, empty), value}, 0);
  body_of(*forward_).add_result("next", pushed);
  const Value rest = add(*pop, {add_carried(*backward_, forward_->output(place))}, 1);
  body_of(*backward_).add_result("next", rest);
  return rest.node->output(1);
}

}  // namespace graphshard
