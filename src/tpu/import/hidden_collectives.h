// Clusters that go to XLA are compiled as if for one device, and every replica's device then runs
// that program. Until it is scheduled, its collectives are ops of which no pass knows anything.
#pragma once

#include "ir/builder.h"
#include "local/program.h"

namespace graphshard {

// The mesh to compile for.
inline constexpr std::string_view kMeshOfOneReplica = "core=1";

// Hides the local program's collectives in `graph`, and its _ShardIndex nodes.
void hide_collectives(Graph& graph);
// From this node on, all replicas know whether any has failed.
Node* add_hidden_barrier(Builder& b);

// Gives the mesh an axis of replicas, and shows the collectives over it. Replicas must agree on the
// condition of a loop or a branch that has one.
void spread_over_replicas(LocalProgram& program, int replicas);

}  // namespace graphshard
