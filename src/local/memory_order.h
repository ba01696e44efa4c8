// TensorFlow's executor runs whatever is ready, breadth first, and so holds many tensors at once. A
// GPU runs its kernels on one stream, so a fixed order costs it nothing. A CPU keeps to the order
// only as far as waves.h says.
#pragma once

#include "local/program.h"

namespace graphshard {

// Moves work that holds nothing by waiting into the segment that needs it, and puts the nodes of
// each segment in an order that keeps few bytes live. The program must have its schedule. For
// CPUs, regions with only small tensors stay as they are.
void order_for_memory(LocalProgram& program, bool has_gpus);

// Adds the control edges that make each segment's kernels run in the order of the schedule.
void chain_kernels(LocalProgram& program);

}  // namespace graphshard
