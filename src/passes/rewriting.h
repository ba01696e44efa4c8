// Small steps that several passes share.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "passes/pass_manager.h"

namespace graphshard {

// The attrs that put a node in a TPU or XLA cluster.
inline constexpr std::string_view kClusterAttrs[] = {"_tpu_replicate", "_xla_outside_compilation",
                                                     "_xla_compile_id", "_XlaCompile", "_XlaScope"};

void inherit_cluster(const Node& from, Node& to);

// Gives a node that stands in for `from` its device, cluster and origin.
void inherit_context(const Node& from, Node& to);

// A `_class` attr lists, after this prefix, the nodes whose device its node shares.
inline constexpr std::string_view kColocationPrefix = "loc:@";

// Renames the nodes that `_class` attrs list. An empty new name removes the entry.
void rewrite_colocations(Graph& graph,
                         const std::function<std::string_view(std::string_view)>& new_name);

// Removes the `_class` entries that name no node of the graph: TensorFlow's import refuses them.
void drop_stale_colocations(Graph& graph);

// The nodes of `names` that the graph has.
std::vector<Node*> find_kept_nodes(const Graph& graph, std::span<const std::string> names);

// Kept nodes stand at the top level, so a function's body has none.
std::span<const std::string> kept_nodes_of(const Graph& graph, const PassOptions& options);

}  // namespace graphshard
