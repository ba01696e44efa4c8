// A micro-batch is a place along a mesh axis that runs in time. The partitioner treats that axis as
// any other, so its collectives may name devices and time at once.
#pragma once

#include "local/program.h"

namespace graphshard {

// Afterwards the axis of time stands alone, in an _AllReduce, an _AllGather or a _ShardIndex. A
// gradient is summed over time first, and then once over the devices.
void separate_time_from_devices(LocalProgram& program);

// Whether it is such a collective or index.
bool is_along_time(const Node& node, const Mesh& mesh);

// The gathers of sharded weights, if they are too large to be kept for all micro-batches.
std::vector<Node*> gathers_to_repeat(Function& region, const LocalProgram& program);

}  // namespace graphshard
