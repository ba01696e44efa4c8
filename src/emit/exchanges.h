#pragma once

#include <span>
#include <vector>

#include "emit/function_library.h"
#include "spmd/local_program.h"

namespace graphshard {

class Collectives;

// What each device has of one value of the local program. Devices may share a tensor.
using PerDevice = std::vector<Value>;

// Emits exchanges of one kind over the same axes as plain dataflow. TensorFlow's collective ops are
// slower on CPUs and fail under concurrent calls, so they serve only if `collectives` is given,
// which must be able to do all of `nodes`.
// `operands[i]` are the operands of `nodes[i]`; the results come in the same order.
std::vector<PerDevice> emit_exchanges(std::span<Node* const> nodes,
                                      const std::vector<std::vector<PerDevice>>& operands,
                                      const Target& target, FunctionLibrary& library,
                                      Builder& builder, Collectives* collectives = nullptr);

}  // namespace graphshard
