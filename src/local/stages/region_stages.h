#pragma once

#include "local/stages/homes.h"
#include "target/target.h"

namespace graphshard {

DeviceSet devices_of_stage(const StepPlan& step, int stage);

// Gives these devices to a node, and to all within its regions but what runs once.
void put_on_devices(Node& node, DeviceSet devices);

// Gives each node of an entry a stage, and each variable that it uses. The forward pass is cut
// between layers; a gradient goes where its forward op is, and an update where its gradient is.
void assign_region_stages(Function& entry, VariableHomes& homes, LocalProgram& program,
                          const Target& target);

}  // namespace graphshard
