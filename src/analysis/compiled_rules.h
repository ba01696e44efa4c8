// XLA and TensorFlow's kernels differ on some operands, and a compiled node must be split only in
// ways that keep XLA's results.
#pragma once

#include <span>

#include "analysis/node_inference.h"

namespace graphshard {

// As `infer_node`, for a node that is compiled or in a `jit_scope`.
NodeInference infer_compiled_node(Node& node, std::span<const Facts* const> operands,
                                  std::span<Facts> results, Symbols& symbols,
                                  Containers& containers);

}  // namespace graphshard
