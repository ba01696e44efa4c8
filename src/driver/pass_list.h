#pragma once

#include <span>

#include "passes/pass_manager.h"

namespace graphshard {

// The passes that `opt` offers.
std::span<const Pass> all_passes();

}  // namespace graphshard
