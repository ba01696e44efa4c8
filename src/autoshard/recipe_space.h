#pragma once

#include "autoshard/recipe.h"
#include "autoshard/search_task.h"
#include "autoshard/workload.h"

namespace graphshard {

// All that keep what the user gave. The first has no axis but for the batch and the user's stages.
std::vector<Arrangement> list_arrangements(const SearchTask& task, const Workload& workload);

// The plainest come first.
std::vector<Recipe> list_recipes(const Arrangement& arrangement, const SearchTask& task,
                                 const Workload& workload);

}  // namespace graphshard
