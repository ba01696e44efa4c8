#pragma once

#include "local/program.h"
#include "target/target.h"

namespace graphshard {

// Gives each node and each variable the devices of one stage, and the mesh its axis of stages back.
// It fills in the stages that `program.step` leaves open. Raises an Error for too few layers.
void assign_stages(LocalProgram& program, const Target& target);

}  // namespace graphshard
