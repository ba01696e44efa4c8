// The back end for XLA. docs/xla.md describes the folder that it writes.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace graphshard {

// The local program has the signatures and the initialiser, and no saver.
std::unique_ptr<Backend> stablehlo_backend();

}  // namespace graphshard
