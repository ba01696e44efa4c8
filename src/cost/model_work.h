#pragma once

#include "analysis/program_facts.h"
#include "target/hardware.h"

namespace graphshard {

// What one device would take for the products and convolutions of a region of the global program,
// at its peak rate. No plan changes it, so work that a plan repeats does not count as useful.
double seconds_at_peak(ProgramFacts& facts, Function& region, const Hardware& hardware);

}  // namespace graphshard
