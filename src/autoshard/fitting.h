// Makes a plan fit in memory without a search for other layouts.
#pragma once

#include "autoshard/contest.h"

namespace graphshard {

// The plan that keeps the greatest share of its activations and still fits, or without any
// recomputation if it fits so. The plan's own share is the least that is tried, and stays if even
// that does not fit.
Plan with_least_recomputation(Contest& contest, Plan plan, int most_guesses = INT32_MAX);

// The flags with which the plan would fit, or "" if there are none.
std::string flags_that_fit(ProgramFacts& facts, const SearchTask& task, const Plan& plan);

}  // namespace graphshard
