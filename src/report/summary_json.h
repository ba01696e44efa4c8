// The parts of a summary that its JSON and a report's spell alike.
#pragma once

#include "graphshard/shard.h"
#include "report/json.h"

namespace graphshard {

Json stages_json(const ShardSummary::Estimate& estimate);
Json barrier_json(const ShardSummary::Barrier& barrier);
// The micro-batches, recomputation and stages, and the plans that this one is compared with.
Json step_json(const ShardSummary& summary);

}  // namespace graphshard
