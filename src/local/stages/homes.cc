#include "local/stages/homes.h"

#include "local/stages/layers.h"
#include "support/error.h"

namespace graphshard {

VariableHomes::VariableHomes(LocalProgram& program)
    : program_(program), next_(program.variables.size()) {
  program.step.variable_stages.resize(next_.size(), StepPlan::kOpen);
  std::iota(next_.begin(), next_.end(), 0);
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      if (has_regions(*node) || !takes_handle(*node)) continue;
      const std::vector<int> variables = variables_used_by(*node);
      for (const int variable : variables) join(variables[0], variable);
    }
  }
}

void VariableHomes::join(int a, int b) {
  if (of(a) != StepPlan::kOpen && of(b) != StepPlan::kOpen && of(a) != of(b)) {
    fail("the variables '{}' and '{}' cannot be on stages {} and {}: one op takes both",
         program_.variables[a].variable.name, program_.variables[b].variable.name, of(a), of(b));
  }
  for (int other = next_[a]; other != b; other = next_[other]) {
    if (other != a) continue;
    settle(a, of(b));
    settle(b, of(a));
    std::swap(next_[a], next_[b]);
    return;
  }
}

void VariableHomes::settle(int variable, int stage) {
  if (stage == StepPlan::kOpen) return;
  for (; of(variable) == StepPlan::kOpen; variable = next_[variable])
    program_.step.variable_stages[variable] = stage;
}

void VariableHomes::settle_rest(int stages) {
  std::vector<int64_t> loads(stages);
  for (const bool is_open : {false, true}) {
    for (int v = 0; v < std::ssize(next_); ++v) {
      if ((of(v) == StepPlan::kOpen) != is_open) continue;
      const bool is_first = program_.variables[v].variable.is_opaque;
      settle(v, is_first ? 0 : static_cast<int>(std::ranges::min_element(loads) - loads.begin()));
      loads[of(v)] += bytes_on_device(program_.variables[v], program_.mesh, 0);
    }
  }
}

}  // namespace graphshard
