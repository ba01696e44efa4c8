#pragma once

#include "local/program.h"

namespace graphshard {

// Gives variables their stages, in `program.step`. Those that one op takes together, such as a
// weight and its slots, share one.
class VariableHomes {
 public:
  // Raises an Error if the stages that are given part such variables.
  explicit VariableHomes(LocalProgram& program);

  int of(int variable) const { return program_.step.variable_stages[variable]; }
  // Unless it has one already.
  void settle(int variable, int stage);
  // The variables that no signature uses go where the fewest bytes are.
  void settle_rest(int stages);

 private:
  void join(int a, int b);

  LocalProgram& program_;
  std::vector<int> next_;  // The variables of a group form a ring.
};

}  // namespace graphshard
