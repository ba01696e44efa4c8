#include "passes/rewriting.h"

namespace graphshard {

void inherit_cluster(const Node& from, Node& to) {
  for (const std::string_view key : kClusterAttrs) {
    if (from.has_attr(key)) to.set_attr(key, from.attr(key));
  }
}

void inherit_context(const Node& from, Node& to) {
  to.set_device(from.device());
  to.set_origin(from.origin());
  inherit_cluster(from, to);
}

void drop_stale_colocations(Graph& graph) {
  constexpr std::string_view kPrefix = "loc:@";
  for (Node* node : graph.nodes()) {
    const std::vector<std::string_view> entries = node->attr("_class").strings();
    std::vector<std::string> live;
    for (const std::string_view entry : entries) {
      if (!entry.starts_with(kPrefix) || graph.find(entry.substr(kPrefix.size())) != nullptr) {
        live.emplace_back(entry);
      }
    }
    if (live.size() == entries.size()) continue;
    if (live.empty()) {
      node->remove_attr("_class");
    } else {
      node->set_attr("_class", attr::strings(live));
    }
  }
}

std::span<const std::string> kept_nodes_of(const Graph& graph, const PassOptions& options) {
  if (graph.function() != nullptr) return {};
  return options.kept_nodes;
}

}  // namespace graphshard
