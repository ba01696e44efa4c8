// A cluster as what one replica does. XLA runs that on each replica's device, and the graph around
// the cluster on all of them alike.
#pragma once

#include "tpu/import/cluster_body.h"
#include "tpu/import/cluster_variables.h"
#include "tpu/rewrites/replicate_op.h"

namespace graphshard {

// By the body's argument.
using VariableUses = absl::flat_hash_map<const Node*, VariableUse>;

// Builds in `whole`, which is to take the cluster's place. Every device ends with the results of
// all replicas, and with the same variables.
void write_replica_program(const ReplicateOp& cluster, const ClusterBody& body,
                           const VariableUses& uses, const ClusterDevices& devices,
                           ClusterVariables& variables, Function& whole);

}  // namespace graphshard
