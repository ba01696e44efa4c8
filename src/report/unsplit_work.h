// What a plan does not split, why, and what would help.
#pragma once

#include "graphshard/shard.h"
#include "sharding/propagation.h"
#include "sharding/sharded_program.h"

namespace graphshard {

// Fills in `whole_ops` and `unsplit`.
void summarize_unsplit_work(const Layouts& layouts, const ShardedProgram& sharded,
                            ShardSummary& summary);

}  // namespace graphshard
