#pragma once

#include <span>
#include <string>

#include "ir/graph.h"

namespace graphshard {

// Turns each TF1 loop into a While, and the conds inside it into If and Case.
void functionalize_loops(Graph& graph, std::span<const std::string> kept_nodes);

}  // namespace graphshard
