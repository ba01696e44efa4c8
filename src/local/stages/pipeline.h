#pragma once

#include "local/program.h"
#include "target/target.h"

namespace graphshard {

// Turns each loop of micro-batches that has work on several stages into a pipeline, whose body is
// tasks (lags.h). The loop runs until the last task has had the last micro-batch, so the program
// does not grow with their number.
void pipeline_loops(LocalProgram& program, const Target& target);

// How many iterations of a loop may be under way at once.
int open_iterations(const Node& loop, const LocalProgram& program);

}  // namespace graphshard
