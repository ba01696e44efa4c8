#pragma once

#include <cstddef>

#include "spmd/local_region.h"

namespace graphshard {

// Lets XLA compile, along with a compiled node, the slices, pads and arithmetic that partitioning
// it has added: the local nodes from `first_id` on. They would otherwise cut the compiled code
// apart.
void mark_compiled_helpers(LocalRegion& region, Node& global, size_t first_id);

}  // namespace graphshard
