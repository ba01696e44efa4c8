#include "cost/estimate.h"

#include "cost/entry_walk.h"
#include "ops/traits.h"

namespace graphshard {

std::vector<Estimate> estimate(const LocalProgram& program, const CostModel& cost,
                               const std::vector<int>& entries) {
  const std::vector<int64_t> variable_bytes = variable_bytes_by_device(program, program.mesh);
  std::vector<int> stages(variable_bytes.size());
  for (int device = 0; program.step.has_stages() && device < std::ssize(stages); ++device)
    stages[device] = program.mesh.coordinate(device, program.step.stage_axis);
  std::vector<Estimate> estimates;
  for (int e = 0; e < std::ssize(program.entries); ++e) {
    if (!entries.empty() && !is_one_of(e, entries)) continue;
    EntryWalk walk(program, cost);
    estimates.push_back(walk.run(*program.entries[e].function).finish(variable_bytes, stages));
    Estimate& call = estimates.back();
    // Calls that write variables take turns. A GPU's links work beside it, and a CPU's do not.
    const auto writes = [](const Node& node) {
      return declared_effect(node) == Effect::kWritesVariables;
    };
    call.seconds_between_calls =
        any_within(program.entries[e].function->body().nodes(), writes) ? call.seconds()
        : cost.hardware().is_cpu                                        ? call.busy_seconds()
                                 : std::max(call.compute_seconds, call.collective_seconds);
  }
  return estimates;
}

}  // namespace graphshard
