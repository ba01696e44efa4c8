#pragma once

#include "graphshard/inspect.h"
#include "ir/graph.h"

namespace graphshard {

// For `Inspection::tpu_ends`. The outputs are guesses, from what losses and the outfeed take.
Inspection::Signature find_tpu_ends(Graph& graph);

}  // namespace graphshard
