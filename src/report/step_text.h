// The parts of a summary's text that are about time: how a call is spread over it, and estimates.
#pragma once

#include "graphshard/shard.h"

namespace graphshard {

// The micro-batches with their barriers, the stages, and what is recomputed.
std::string step_text(const ShardSummary& summary);

// With the plans that this one is compared with.
std::string estimates_text(const ShardSummary& summary);

}  // namespace graphshard
