// The numbers that plans and estimates take for the sizes that the inputs leave open.
#pragma once

#include "analysis/program_facts.h"
#include "model/edits/entry_points.h"

namespace graphshard {

// Notes --batch and --sizes on the entries' arguments.
void state_planning_sizes(Program& program, std::span<const EntryPoint> entries,
                          const EntryOptions& options);

// For a refusal: what each input with open sizes was taken to be. Empty if there is none.
std::string assumed_sizes(const ProgramFacts& facts, std::span<const EntryPoint> entries);

}  // namespace graphshard
