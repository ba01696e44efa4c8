#pragma once

#include "local/program.h"

namespace graphshard {

// XLA computes an element-wise op within the kernels of its users, if these are element-wise too or
// reduce. This takes the tensors between them out of the ops' work.
void discount_fused_tensors(LocalProgram& program);

}  // namespace graphshard
