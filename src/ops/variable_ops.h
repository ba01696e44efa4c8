#pragma once

#include "ir/graph.h"

namespace graphshard {

// Of an op that updates some rows of its variables: the operand that names them.
int indices_operand(const Node& node);

}  // namespace graphshard
