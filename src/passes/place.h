#pragma once

#include "passes/pass_manager.h"

namespace graphshard {

// Gives every top-level node one of `options.devices`, as TensorFlow's placer would.
void place(Module& module, const PassOptions& options);

}  // namespace graphshard
