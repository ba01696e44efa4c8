#pragma once

#include <span>
#include <string>

#include "autoshard/batch_probe.h"
#include "autoshard/plan.h"

namespace graphshard {

// The text of a layouts file that gives the same plan again. `user_rules` are the PATTERN=SPEC
// lines behind the layouts that the search did not choose.
std::string layouts_text(const Plan& plan, const ProgramFacts& facts,
                         std::span<const int> signatures, std::span<const KeyedInput> inputs,
                         std::span<const std::string> user_rules);

// The lines of that file that give the search's main choices: what is split, and how the step runs.
std::vector<std::string> outline_of(const Plan& plan, const Program& program,
                                    std::span<const KeyedInput> inputs);

// The flags that give a standard plan: one whose batch is split along `data`, and that has nothing
// which only a file can say. `most_bytes` is the limit that its recomputation was fitted to.
std::string flags_of(const Plan& plan, const Program& program, std::span<const KeyedInput> inputs,
                     double most_bytes);

}  // namespace graphshard
