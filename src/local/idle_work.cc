#include "local/idle_work.h"

#include "analysis/result_sets.h"
#include "local/devices.h"
#include "local/host_work.h"
#include "local/pacing.h"

namespace graphshard {

// An optimizer scales its moments without the gradient, and a schedule would do so for all weights
// before the gradients arrive. A node waits if its operands are variables, or are kept anyway.
void delay_idle_work(Function& region, std::vector<Step>& steps, const ValueSizes& sizes) {
  ResultNeeds needs(region);
  std::vector<size_t> numbers(region.body().id_limit(), steps.size());
  std::vector<bool> is_from_variables(numbers.size());
  const auto is_at_hand = [&](Value input) {
    return is_from_variables[input.node->id()] || sizes.of(input) <= kTinyBytes;
  };
  for (size_t s = 0; s < steps.size(); ++s) {
    for (const Node* node : steps[s].nodes) {
      numbers[node->id()] = s;
      is_from_variables[node->id()] =
          is_device_segment(steps[s]) && (reads_variable(*node) || !node->is_stateful()) &&
          !has_regions(*node) && std::ranges::all_of(node->inputs(), is_at_hand);
    }
  }
  const auto step_for = [&](const Node& node) {
    const size_t own = numbers[node.id()];
    size_t next = steps.size();
    for (const Use use : node.uses()) next = std::min(next, numbers[use.user->id()]);
    if (next == own || next == steps.size() || !is_device_segment(steps[next]) ||
        devices_of(steps[next]) != devices_of(node) ||
        needs.of(*steps[next].nodes[0]) != needs.of(node) || node.has_attr(kOnHostAttr) ||
        (node.is_stateful() && !reads_variable(node)) || has_regions(node))
      return own;
    const auto is_kept = [&](Value input) {
      return is_at_hand(input) || std::ranges::any_of(input.node->uses(), [&](Use use) {
               return !use.is_control() && use.value() == input && numbers[use.user->id()] >= next;
             });
    };
    return std::ranges::all_of(node.inputs(), is_kept) ? next : own;
  };
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    if (!is_device_segment(*step)) continue;
    for (auto node = step->nodes.rbegin(); node != step->nodes.rend(); ++node)
      numbers[(*node)->id()] = step_for(**node);
  }
  std::vector<std::vector<Node*>> members(steps.size());
  for (const Step& step : steps) {
    for (Node* node : step.nodes) members[numbers[node->id()]].push_back(node);
  }
  for (size_t s = 0; s < steps.size(); ++s) steps[s].nodes = std::move(members[s]);
  std::erase_if(steps, [](const Step& step) { return step.nodes.empty(); });
}

}  // namespace graphshard
