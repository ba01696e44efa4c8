#include "analysis/result_needs.h"

#include <algorithm>
#include <bit>

namespace graphshard {
namespace {

// Later results share this bit, and so do the side effects that only some results bring.
constexpr size_t kLastBit = 63;

std::vector<uint64_t> masks_in_entry(Function& entry) {
  std::vector<uint64_t> masks(entry.body().id_limit());
  for (size_t i = 0; i < entry.results().size(); ++i)
    masks[entry.results()[i]->id()] = uint64_t{1} << std::min(i, kLastBit);
  for (const Node* effect : entry.control_results())
    masks[effect->id()] = effect->has_attr(kNeededByAttr) ? uint64_t{1} << kLastBit : ~uint64_t{0};
  const std::vector<Node*> order = region_order(entry);
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    const uint64_t own = masks[(*node)->id()];
    for (const Value input : (*node)->inputs()) masks[input.node->id()] |= own;
    for (const Node* control : (*node)->controls()) masks[control->id()] |= own;
  }
  return masks;
}

}  // namespace

ResultNeeds::ResultNeeds(const Program& program) {
  for (const Entry& entry : program.entries) {
    if (entry.function->results().size() > 1) masks_.try_emplace(&entry.function->body());
  }
}

const std::vector<uint64_t>& ResultNeeds::masks_of(const Graph& graph) {
  static const std::vector<uint64_t> kNone;
  const auto found = masks_.find(&graph);
  if (found == masks_.end()) return kNone;
  if (found->second.empty()) found->second = masks_in_entry(*graph.function());
  return found->second;
}

bool ResultNeeds::comes_with(const Node& source, const Node& node) {
  if (&source.graph() != &node.graph()) return true;
  const std::vector<uint64_t>& masks = masks_of(node.graph());
  return masks.empty() || (masks[node.id()] & ~masks[source.id()]) == 0;
}

std::vector<Node*> ResultNeeds::args_by_need(Function& entry) {
  std::vector<Node*> args = entry.args();
  if (args.size() < 2) return args;
  const std::vector<uint64_t>& masks = masks_of(entry.body());
  if (masks.empty()) return args;
  std::stable_sort(args.begin(), args.end(), [&](const Node* a, const Node* b) {
    return std::popcount(masks[a->id()]) > std::popcount(masks[b->id()]);
  });
  return args;
}

}  // namespace graphshard
