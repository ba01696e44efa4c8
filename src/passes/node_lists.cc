#include "passes/node_lists.h"

#include "ir/call_graph.h"

namespace graphshard {

std::vector<Node*> all_nodes(Module& module) {
  std::vector<Node*> all;
  for (const Graph* graph : module.graphs()) {
    for (Node* node : graph->nodes()) all.push_back(node);
  }
  return all;
}

std::vector<Node*> with_reachable_nodes(std::vector<Node*> nodes) {
  for (Function* function : reachable_functions(nodes)) {
    for (Node* node : function->body().nodes()) nodes.push_back(node);
  }
  return nodes;
}

void sort_by_name(std::vector<Node*>& nodes) {
  std::sort(nodes.begin(), nodes.end(), name_is_less);
}

}  // namespace graphshard
