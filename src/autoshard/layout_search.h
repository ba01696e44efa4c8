// Looks for layouts with the solver, which may split anything in any way.
#pragma once

#include "autoshard/contest.h"
#include "autoshard/plan_drafts.h"

namespace graphshard {

// Enters the best that it finds for a step that runs as the model wrote it. With a limit of 0,
// those are the smallest.
void search_layouts(ProgramFacts& facts, const SearchTask& task, const PlanDrafts& drafts,
                    Contest& contest);

// Enters other layouts for the winner's mesh and step.
void vary_layouts(ProgramFacts& facts, const SearchTask& task, const PlanDrafts& drafts,
                  Contest& contest);

}  // namespace graphshard
