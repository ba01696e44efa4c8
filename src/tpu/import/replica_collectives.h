// CrossReplicaSum, AllToAll, CollectivePermute, XlaAllReduce and XlaReduceScatter.
#pragma once

#include <functional>

#include "local/devices.h"
#include "tpu/import/tpu_devices.h"

namespace graphshard {

// Two more, for the `FlatShards` of a tensor of the attr `shape`: one sums and cuts, and one joins.
inline constexpr std::string_view kReplicaScatterOp = "_ReplicaScatter";
inline constexpr std::string_view kReplicaGatherOp = "_ReplicaGather";
void register_shard_collectives(Module& module);

bool is_replica_collective(const Node& node);
inline bool is_replica_id(const Node& node) { return node.is("XlaReplicaId"); }

// The rows of its constant operand: groups of replicas, or a permutation's sources and targets.
// `source_of` says what a value is another name for. If `replicas` is 0, the groups say how many.
ReplicaGroups read_groups(const Node& collective, const std::function<Value(Value)>& source_of,
                          int replicas);

// Copies the constant operands into attrs, for the next function.
void note_replica_groups(Node& collective, const std::function<Value(Value)>& source_of,
                         int replicas);
// Makes the node, which may also be an XlaReplicaId, hand on the result of a local program's ops.
void make_local_collective(Node& node, const ClusterDevices& devices);

// On a collective that was taken out of its cluster: all replicas are taken to hold the same value.
inline constexpr std::string_view kAlikeMark = "_lowered_alike";

// For collectives and XlaReplicaId with no cluster around them, where there is one replica.
void replace_lone_collectives(Graph& graph);

}  // namespace graphshard
