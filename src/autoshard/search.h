#pragma once

#include "autoshard/search_task.h"
#include "cost/compared_plan.h"

namespace graphshard {

struct SearchResult {
  Plan plan;
  std::vector<ComparedPlan> compared;
};

// The plan with the least estimated time that fits. If none does, the one with least memory.
SearchResult search_plan(ProgramFacts& facts, const SearchTask& task);

// One device, and the best of each standard plan for the task's devices. They keep nothing of what
// the user gave.
std::vector<ComparedPlan> standard_plans(ProgramFacts& facts, const SearchTask& task);

}  // namespace graphshard
