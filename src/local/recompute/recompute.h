// Has the backward pass compute activations again, so that the forward pass need not keep them.
#pragma once

#include "local/program.h"

namespace graphshard {

// On an Identity that only holds copies back until a gradient is there. Nothing may fuse it away.
inline constexpr std::string_view kGateAttr = "_gate";

// In each region, as many as `program.step.kept_share` asks for.
void recompute_activations(LocalProgram& program, bool is_for_gpus);

}  // namespace graphshard
