// What one phase makes and a later one needs is kept for each micro-batch, or computed again.
#pragma once

#include "local/micro_batches/phases.h"

namespace graphshard {

// Copies into later phases the nodes that are better computed again, and notes each barrier with
// its cost in `program.barriers`, as one of entry number `entry`.
void settle_crossings(Phases& phases, TimeFlow& flow, LocalProgram& program, int entry);

}  // namespace graphshard
