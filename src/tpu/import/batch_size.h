#pragma once

#include "passes/tidy.h"

namespace graphshard {

// A TPU graph has its batch size in the constants of reshapes, fills and ranges. This follows the
// first dimension of `feeds` through the rules of the `nodes`, which are in order, and rewrites
// those constants. A `size` of -1 leaves the batch open. It is an Error if the batch cannot be
// followed.
void change_batch_size(const std::vector<Node*>& nodes, std::vector<Feed>& feeds, int64_t size);

}  // namespace graphshard
