#pragma once

#include "graphshard/lower.h"
#include "tpu/import/tpu_devices.h"
#include "tpu/import/variable_handles.h"

namespace graphshard {

struct ExpansionOptions {
  bool use_float32;
  bool shards_update;
  // Whether any cluster of the module changes a variable, so that those with variables take turns.
  bool takes_lock;
  // Whether the replicas share one program: see replica_program.h.
  bool is_for_xla;
};

// Puts the replicas of a `_TPUReplicate` node in its place. As on a TPU, they start when all inputs
// are there, and the outputs appear when all updates are done. Each replica changes its own copy of
// a variable that they share, and the first one's is stored.
LowerSummary::Cluster expand_cluster(Node& cluster, const ClusterDevices& devices,
                                     const DeclaredShapes& shapes, const ExpansionOptions& options);

}  // namespace graphshard
