// Small steps that several passes share.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "passes/pass_manager.h"

namespace graphshard {

// The attrs that put a node in a TPU or XLA cluster.
inline constexpr std::string_view kClusterAttrs[] = {"_tpu_replicate", "_xla_outside_compilation",
                                                     "_xla_compile_id", "_XlaCompile", "_XlaScope"};

void inherit_cluster(const Node& from, Node& to);

// Gives a node that stands in for `from` its device, cluster and origin.
void inherit_context(const Node& from, Node& to);

// Removes the `_class` entries that name no node of the graph: TensorFlow's import refuses them.
void drop_stale_colocations(Graph& graph);

// Kept nodes stand at the top level, so a function's body has none.
std::span<const std::string> kept_nodes_of(const Graph& graph, const PassOptions& options);

}  // namespace graphshard
