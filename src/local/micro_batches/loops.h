#pragma once

#include "local/program.h"
#include "target/target.h"

namespace graphshard {

// On a node of such a loop that is made anew wherever it is needed: true for a sharded weight, and
// false for sizes and slices.
inline constexpr std::string_view kRemadeAttr = "_remade";

// Turns the axis of time into loops, one for each phase. A sum over time becomes an accumulator,
// so the update happens once, with the whole batch's gradients. A loop's second value counts its
// iterations.
void loop_over_micro_batches(LocalProgram& program, const Target& target);

}  // namespace graphshard
