#pragma once

#include "local/program.h"
#include "target/target.h"

namespace graphshard {

struct PartitionOptions {
  // Whether the program gets the work and iterations that an estimate needs.
  bool states_costs = false;
  // The result will not be emitted, and takes its memory with it.
  bool is_trial = false;
  // No handler may make a size depend on a tensor's values: see ops/skipped_rows.h.
  bool has_static_shapes = false;
  // No call fetches only some of an entry's results, so their effects have one order.
  bool gives_all_results = false;
  // For the local passes. The program is split over `step.mesh_in_time` of the target's mesh.
  StepPlan step = {};
  Hardware hardware = {};
};

// Turns a program into the one that each device runs on its shards. It chooses no layout: each op
// runs as `sharded` splits it, and each reshard becomes slices and collectives.
// local/passes.h has what must follow.
LocalProgram partition(const ShardedProgram& sharded, const Target& target,
                       const PartitionOptions& options = {});

}  // namespace graphshard
