#include "analysis/needs.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstdint>

#include "ir/traversal.h"

namespace graphshard {
namespace {

constexpr size_t kRootsAtOnce = 64;

// Bit i is set where root i needs the node. Only a loop's back edge makes a node come up again.
std::vector<uint64_t> need_masks(const Graph& graph, std::span<Node* const> roots) {
  std::vector<uint64_t> masks(graph.id_limit());
  for (size_t i = 0; i < roots.size(); ++i) masks[roots[i]->id()] |= uint64_t{1} << i;
  std::vector<Node*> pending = needed_in_order(graph, roots);
  std::vector<bool> is_pending(graph.id_limit(), true);
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    is_pending[node->id()] = false;
    const auto pass_to = [&](Node* source) {
      if ((masks[node->id()] & ~masks[source->id()]) == 0) return;
      masks[source->id()] |= masks[node->id()];
      if (!is_pending[source->id()]) pending.push_back(source);
      is_pending[source->id()] = true;
    };
    for (const Value input : node->inputs()) pass_to(input.node);
    for (Node* control : node->controls()) pass_to(control);
  }
  return masks;
}

}  // namespace

std::vector<int> number_by_need(const Graph& graph, std::span<Node* const> roots) {
  std::vector<int> numbers(graph.id_limit());
  for (size_t first = 0; first < roots.size(); first += kRootsAtOnce) {
    const std::vector<uint64_t> masks =
        need_masks(graph, roots.subspan(first, std::min(kRootsAtOnce, roots.size() - first)));
    absl::flat_hash_map<std::pair<int, uint64_t>, int> refined = {{{0, 0}, 0}};
    for (size_t id = 0; id < numbers.size(); ++id) {
      numbers[id] = refined.try_emplace({numbers[id], masks[id]}, refined.size()).first->second;
    }
  }
  return numbers;
}

}  // namespace graphshard
