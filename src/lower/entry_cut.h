// Cuts a TPU graph down to what --feed, --fetch and --target name.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// A Placeholder that stands for a tensor of the model.
struct CutInput {
  std::string tensor;  // The name that the tensor had, or a new one for one replica's infeed.
  Node* placeholder;
};

// Turns the fed tensors into Placeholders. A fetch inside a cluster takes its work out of the
// cluster and of the loops around it: what is left is one step of the first replica. The tensors of
// an infeed that is then outside any loop become Placeholders too, unless `fetches` fill it.
std::vector<CutInput> cut_at_entry_points(Graph& graph, const std::vector<Value>& feeds,
                                          const std::vector<Node*>& fetches);

// What `roots` need, where to need a part of a cluster is to need all of it.
std::vector<Node*> needed_with_clusters(const Graph& graph, std::vector<Node*> roots);

}  // namespace graphshard
