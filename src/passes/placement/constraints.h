// Finds which nodes of a graph must share a device, looking into the functions that it calls.
#pragma once

#include <vector>

#include "passes/placement/groups.h"

namespace graphshard {

// `order` is the graph's `import_order`, which decides between requests that do not fit together.
ColocationGroups find_colocation_groups(const Graph& graph, const std::vector<Node*>& order,
                                        DeviceSet& devices);

}  // namespace graphshard
