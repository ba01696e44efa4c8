#pragma once

#include "ir/graph.h"

namespace graphshard {

// Has each of TensorFlow's dropouts among `nodes` hand on its input as it is, and returns their
// number. It is an Error if a mask is needed elsewhere too, as by a gradient.
int remove_dropouts(const std::vector<Node*>& nodes);

}  // namespace graphshard
