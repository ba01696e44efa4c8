// Changes what a `_Loop` takes and carries.
#pragma once

#include "local/program.h"

namespace graphshard {

// Returns the body's argument. The caller adds the body's result.
Value add_carried(Node& loop, Value initial);
Value add_invariant(Node& loop, Value operand);

// Nothing may use their outputs, and only their own results may need their arguments.
void remove_carried(LocalProgram& program, Node& loop, std::span<const int> places);

}  // namespace graphshard
