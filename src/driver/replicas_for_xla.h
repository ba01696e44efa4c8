// The end of `lower --emit stablehlo`, which is the pipeline of `shard`.
#pragma once

#include "graphshard/shard.h"
#include "model/model.h"

namespace graphshard {

// The model's clusters are those of tpu/import/replica_program.h.
ShardSummary emit_replicas(Model model, int replicas, const ModelSource& source,
                           const ModelDestination& destination,
                           const Instrumentation& instrumentation);

// Raises unless `emit` names a back end.
bool names_stablehlo(std::string_view emit);

}  // namespace graphshard
