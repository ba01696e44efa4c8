// Plans and estimates need a number for each size that only the run gives.
#pragma once

#include "analysis/program_facts.h"

namespace graphshard {

// Sets the symbols' typical values, from those that the entries' arguments state.
void estimate_open_sizes(ProgramFacts& facts);

}  // namespace graphshard
