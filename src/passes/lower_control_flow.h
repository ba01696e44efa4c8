#pragma once

#include "passes/pass_manager.h"

namespace graphshard {

// Turns If, Case and While into Switch, Merge and TF1 loops, in functions too. What XLA or a TPU is
// to compile stays, as do the functions of other ops, such as a dataset's.
void lower_control_flow(Module& module, const PassOptions& options);

}  // namespace graphshard
