// What it costs to keep a value, and to compute it again. Neither depends on the hardware, so that
// a saved plan gives the same program anywhere.
#pragma once

#include "local/program.h"

namespace graphshard {

// The value in whose buffer this one lies: itself, unless it is a view.
Value buffer_of(const LocalProgram& program, Value value);

// A guess where only the run knows. It is 0 for sizes, scalars and handles.
double bytes_filled(const LocalProgram& program, Value value);

// Those of its buffer, but 0 for what is there anyway: arguments, constants, variables and
// gathered weights, with their views.
double bytes_to_keep(const LocalProgram& program, Value value);

// In the time that it takes to read or write one byte.
double time_to_run(const LocalProgram& program, Node& node);

}  // namespace graphshard
