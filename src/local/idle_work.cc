#include "local/idle_work.h"

#include "analysis/result_sets.h"
#include "local/devices.h"
#include "local/host_work.h"
#include "local/pacing.h"
#include "local/schedule.h"

namespace graphshard {
namespace {

// An optimizer scales its moments without the gradient, and an activation function's derivative
// needs only the forward pass. Such a node waits if that holds fewer bytes, summed over the steps.
class IdleWork {
 public:
  IdleWork(Function& region, const std::vector<Step>& steps, const ValueSizes& sizes)
      : steps_(steps),
        sizes_(sizes),
        needs_(region),
        numbers_(region.body().id_limit(), steps.size()),
        is_from_variables_(numbers_.size()) {
    const auto at_hand = [&](Value input) { return is_at_hand(input); };
    for (size_t s = 0; s < steps.size(); ++s) {
      const bool is_segment = is_device_segment(steps[s]);
      for (const Node* node : steps[s].nodes) {
        numbers_[node->id()] = s;
        is_from_variables_[node->id()] =
            is_segment && has_no_effect(*node) &&
            (std::ranges::all_of(node->inputs(), at_hand) || is_assigned(*node));
      }
    }
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      if (!is_device_segment(*step)) continue;
      for (auto node = step->nodes.rbegin(); node != step->nodes.rend(); ++node)
        numbers_[(*node)->id()] = best_step(**node);
    }
  }

  size_t step_of(const Node& node) const { return numbers_[node.id()]; }

 private:
  static bool has_no_effect(const Node& node) {
    return (reads_variable(node) || !node.is_stateful()) && !has_regions(node);
  }

  // The variable takes over the buffer, so to keep the value costs nothing.
  static bool is_assigned(const Node& node) {
    return std::ranges::any_of(
        node.uses(), [](Use use) { return !use.is_control() && use.user->is("AssignVariableOp"); });
  }

  bool is_at_hand(Value value) const {
    return is_from_variables_[value.node->id()] || sizes_.of(value) <= kTinyBytes;
  }

  bool can_move(const Node& node, size_t step) const {
    return has_no_effect(node) && !node.has_attr(kOnHostAttr) &&
           is_device_segment(steps_[step_of(node)]) && is_device_segment(steps_[step]) &&
           devices_of(steps_[step]) == devices_of(node) &&
           needs_.of(*steps_[step].nodes[0]) == needs_.of(node);
  }

  // The bytes times the steps that it adds to have the node's operands at a later step. An operand
  // that nothing needs earlier may itself be made later.
  double cost_of_waiting(const Node& node, size_t step, int depth) const {
    double cost = 0;
    for (const Value input : node.inputs()) {
      if (is_at_hand(input)) continue;
      size_t last = 0;
      bool may_follow = depth > 0 && !has_trait(*input.node, kReduces);
      for (const Use use : input.node->uses()) {
        if (!use.is_control() && use.value() == input) last = std::max(last, step_of(*use.user));
        may_follow = may_follow && (use.user == &node || step_of(*use.user) >= step);
      }
      if (last >= step) continue;
      const double kept = sizes_.of(input) * static_cast<double>(step - last);
      may_follow = may_follow && is_in_a_step(*input.node) && can_move(*input.node, step);
      cost += may_follow ? std::min(kept, cost_of_waiting(*input.node, step, depth - 1)) : kept;
    }
    return cost;
  }

  size_t best_step(Node& node) const {
    constexpr int kLookahead = 6;
    const size_t own = step_of(node);
    size_t next = steps_.size();
    for (const Use use : node.uses()) next = std::min(next, step_of(*use.user));
    if (next == own || next == steps_.size() || !can_move(node, next)) return own;
    const double cost = cost_of_waiting(node, next, kLookahead);
    const double gain = sizes_.of_results(node) * static_cast<double>(next - own);
    return cost == 0 || (cost < gain && !has_trait(node, kReduces)) ? next : own;
  }

  const std::vector<Step>& steps_;
  const ValueSizes& sizes_;
  ResultNeeds needs_;
  std::vector<size_t> numbers_;  // By id, as `is_from_variables_` is.
  std::vector<bool> is_from_variables_;
};

}  // namespace

void delay_idle_work(Function& region, std::vector<Step>& steps, const ValueSizes& sizes) {
  if (steps.size() < 2) return;
  const IdleWork work(region, steps, sizes);
  std::vector<std::vector<Node*>> members(steps.size());
  for (const Step& step : steps) {
    for (Node* node : step.nodes) members[work.step_of(*node)].push_back(node);
  }
  for (size_t s = 0; s < steps.size(); ++s) steps[s].nodes = std::move(members[s]);
  std::erase_if(steps, [](const Step& step) { return step.nodes.empty(); });
}

}  // namespace graphshard
