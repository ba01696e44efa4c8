#pragma once

#include "passes/pass_manager.h"

namespace graphshard {

// Whether it is an If, Case or While that asks TensorFlow to turn it into Switch and Merge.
bool is_lowered_by_tensorflow(const Node& node);
// Does that to one such node of a function.
void lower_to_switch_and_merge(Node& node);

// Turns If, Case and While into Switch, Merge and TF1 loops, in functions too. What XLA or a TPU is
// to compile stays, as do the functions of other ops, such as a dataset's.
void lower_control_flow(Module& module, const PassOptions& options);

}  // namespace graphshard
