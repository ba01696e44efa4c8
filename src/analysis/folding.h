#pragma once

#include <span>

#include "ops/facts.h"

namespace graphshard {

// Follows the values of small integer tensors through the ops that compute shapes. The results'
// shapes must be known already.
// Returns whether it looked at what uses the node.
bool fold_contents(const Node& node, std::span<const Facts* const> operands,
                   std::span<Facts> results, Symbols& symbols);

}  // namespace graphshard
