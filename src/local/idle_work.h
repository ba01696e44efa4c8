#pragma once

#include "local/value_sizes.h"

namespace graphshard {

// A schedule runs each node as early as it can. This moves those whose results would only wait into
// the segment that needs them.
void delay_idle_work(Function& region, std::vector<Step>& steps, const ValueSizes& sizes);

}  // namespace graphshard
