// Which nodes of a local program write variables, and which may raise an error.
#pragma once

#include "local/program.h"

namespace graphshard {

// Whether a local node may fail; of a loop or a conditional, ask the nodes inside.
bool may_fail(const Node& local);

// Whether it may fail in one iteration of a loop, having passed in the first.
bool may_fail_later(const Node& local);

// Whether the node changes a variable of which each device has a shard or a copy.
bool is_device_write(const Node& node);
// Whether a function or a region inside it has such a node.
bool writes_variables(Function& function);

}  // namespace graphshard
