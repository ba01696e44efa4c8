#pragma once

#include "passes/pass_manager.h"

namespace graphshard {

// Removes what neither the kept nodes nor a function's results need.
void prune_module(Module& module, const PassOptions& options);

}  // namespace graphshard
