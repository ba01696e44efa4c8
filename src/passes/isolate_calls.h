#pragma once

#include "passes/pass_manager.h"

namespace graphshard {

// Whether `node` is a PartitionedCall or StatefulPartitionedCall that returns a resource.
bool returns_resource(const Node& node);

// Puts an Identity on every input and output of each such call at the top level, so that a placer
// can give each resource's edge a device of its own.
void isolate_calls(Module& module, const PassOptions& options);

}  // namespace graphshard
