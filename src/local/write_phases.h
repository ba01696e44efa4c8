// When an op fails on one device, TensorFlow stops the others wherever they are: some would have
// made a write and some not. So the devices go through *phases* together, with a barrier between
// two of them. A phase has either ops that may fail, or writes, and never both.
// One device needs them too, as the control edges that held a write behind such an op are gone.
#pragma once

#include "local/program.h"

namespace graphshard {

inline bool is_barrier(const Node& node) {
  return node.has_attr(kBookkeepingAttr) && node.num_inputs() == 0 && node.num_outputs() == 0;
}

// Adds the barriers, as nodes that run once, and notes which variables signatures update.
void separate_writes_from_failures(LocalProgram& program);

}  // namespace graphshard
