#pragma once

#include "local/stages/layers.h"
#include "target/target.h"

namespace graphshard {

// A stage for each layer. One with a variable whose stage `program.step` gives goes there. The
// others are dealt out in runs, so that the stages take about as long and fit in memory.
std::vector<int> balance_stages(const std::vector<Layer>& layers, const LocalProgram& program,
                                const Target& target);

}  // namespace graphshard
