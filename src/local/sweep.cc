#include "local/sweep.h"

#include <map>

#include "local/effects.h"
#include "local/schedule.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

constexpr int kUnplaced = INT32_MAX;

// By id, the length of the longest path that leads to each node.
std::vector<int> depths_of(const std::vector<Node*>& nodes, size_t id_limit) {
  std::vector<int> depths(id_limit);
  for (const Node* node : nodes) {
    int& depth = depths[node->id()];
    for_each_source(*node,
                    [&](const Node& from) { depth = std::max(depth, depths[from.id()] + 1); });
  }
  return depths;
}

Value viewed_tensor(Value value) {
  while (has_trait(*value.node, kAliasesOperand) && value.node->num_inputs() > 0 &&
         value.node->num_outputs() == 1)
    value = value.node->input(0);
  return value;
}

std::vector<Value> tensors_of(Node& landmark) {
  std::vector<Value> tensors = mapped(landmark.inputs(), viewed_tensor);
  // A loop leaves lists for its gradient's loop.
  for (int r = 0; has_regions(landmark) && r < landmark.num_outputs(); ++r)
    tensors.push_back(landmark.output(r));
  // Equal sizes and small constants are one node, which any layer may take.
  std::erase_if(tensors, [](Value tensor) {
    return is_integer(tensor.type()) || tensor.type() == DataType::kBool ||
           (is_rematerialized(*tensor.node) && tensor.type() != DataType::kResource);
  });
  return tensors;
}

// A forward pass ends at a depth where many tensors are *open*: landmarks take them both before
// and after it.
class OpenTensors {
 public:
  OpenTensors(const std::vector<Node*>& landmarks, const std::vector<int>& depths)
      : landmarks_(landmarks), depths_(depths) {
    for (Node* node : landmarks) {
      const int depth = depths[node->id()];
      for (const Value tensor : tensors_of(*node)) {
        auto& [first, last] = spans_.try_emplace(tensor, depth, depth).first->second;
        first = std::min(first, depth);
        last = std::max(last, depth);
      }
    }
    std::map<int, int> changes;
    for (const auto& [tensor, span] : spans_) {
      if (span.first == span.second) continue;
      ++changes[span.first];
      --changes[span.second];
    }
    int open = 0;
    for (auto change = changes.begin(); change != changes.end(); ++change) {
      open += change->second;
      levels_.push_back(
          {open == 0 ? kUnplaced : (change->first + std::next(change)->first) / 2, open});
      if (open > highest_.open) highest_ = levels_.back();
    }
  }

  // Where most are open. It is the last depth unless most of the landmarks after it take one.
  int main_turn() const {
    int later = 0;
    int mirrored = 0;
    const auto is_open = [&](Value tensor) { return spans_.at(tensor).first <= highest_.depth; };
    for (Node* node : landmarks_) {
      if (depths_[node->id()] <= highest_.depth) continue;
      ++later;
      mirrored += std::ranges::any_of(tensors_of(*node), is_open) ? 1 : 0;
    }
    return 2 * mirrored >= later ? highest_.depth : kUnplaced;
  }

  // The peaks that stand well above the valleys on both sides.
  std::vector<int> all_turns() const {
    const int least_height = std::max(4, highest_.open / 4);
    std::vector<int> turns;
    int valley = 0;
    Level peak;
    for (const Level level : levels_) {
      const bool has_risen = peak.open - valley >= least_height;
      const bool has_fallen = has_risen && peak.open - level.open >= least_height;
      if (has_fallen) turns.push_back(peak.depth);
      if (has_fallen || (!has_risen && level.open < valley)) valley = level.open;
      if (level.open >= peak.open || level.open == valley) peak = level;
    }
    return turns;
  }

 private:
  struct Level {
    int depth = kUnplaced;
    int open = 0;
  };

  const std::vector<Node*>& landmarks_;
  const std::vector<int>& depths_;
  absl::flat_hash_map<Value, std::pair<int, int>> spans_;  // The first and the last depth.
  std::vector<Level> levels_;
  Level highest_;
};

}  // namespace

bool has_contraction(Node& node) {
  return has_regions(node) ? any_within({&node}, is_contraction) : is_contraction(node);
}

Sweep::Sweep(Function& region, std::optional<int> given_turn)
    : positions_(region.body().id_limit(), kUnplaced), are_aside_(positions_.size()) {
  std::vector<Node*> nodes = region_order(region);
  const std::vector<int> depths = depths_of(nodes, positions_.size());
  const auto depth = [&](const Node* node) { return depths[node->id()]; };
  for (const Node* arg : region.args()) positions_[arg->id()] = -1;
  std::erase_if(nodes, [](const Node* node) { return is_interface(*node); });
  std::ranges::stable_sort(nodes, {}, depth);

  std::vector<Node*> landmarks = filtered(nodes, [](Node* node) { return has_contraction(*node); });
  if (landmarks.empty())
    landmarks = filtered(nodes, [](const Node* node) { return !has_trait(*node, kReadsShape); });
  const OpenTensors open(landmarks, depths);
  turns_ = open.all_turns();
  const int turn = given_turn ? *given_turn : open.main_turn();
  const auto backward = std::ranges::upper_bound(nodes, turn, {}, depth);
  // What is at the turning depth, or all, from the deepest on. Then the shorter branches.
  for (auto node = backward; node != nodes.begin();) {
    if (depth(*--node) == turn || turn == kUnplaced) reach(**node, depths);
  }
  for (Node* node : landmarks) {
    if (depth(node) <= turn) reach(*node, depths);
  }
  if (turn != kUnplaced) add_summaries({nodes.begin(), backward}, depths);
  turn_ = order_.size();
  for (auto node = nodes.begin(); node != backward; ++node)
    are_aside_[(*node)->id()] = position(**node) == kUnplaced;
  for (auto node = backward; node != nodes.end(); ++node) reach(**node, depths);
  for (Node* node : nodes) reach(*node, depths);
}

// A shape or a reduction of an activation is taken at once, or it would keep that tensor alive.
void Sweep::add_summaries(std::span<Node* const> shallow, const std::vector<int>& depths) {
  std::vector<int> ready_at = positions_;  // By id, when the last of its forward operands is there.
  std::vector<std::pair<int, Node*>> goals;
  for (Node* node : order_) goals.emplace_back(position(*node), node);
  const size_t forward = goals.size();
  for (Node* node : shallow) {
    if (position(*node) != kUnplaced) continue;
    int& ready = ready_at[node->id()] = -1;
    for_each_source(*node, [&](const Node& from) { ready = std::max(ready, ready_at[from.id()]); });
    if (ready < 0 || node->num_inputs() == 0) continue;
    const bool is_at_hand = position(*node->input(0).node) == ready;
    if (has_trait(*node, kReadsShape) ? is_at_hand : has_trait(*node, kReduces))
      goals.emplace_back(ready, node);
  }
  if (goals.size() == forward) return;
  std::ranges::stable_sort(goals, {}, &std::pair<int, Node*>::first);
  for (const Node* node : std::exchange(order_, {})) positions_[node->id()] = kUnplaced;
  for (const auto& [ready, goal] : goals) reach(*goal, depths);
}

// Depth first, and the deepest operand first, so that a short branch comes right before its user.
void Sweep::reach(Node& goal, const std::vector<int>& depths) {
  constexpr int kOnPath = kUnplaced - 1;
  for (std::vector<Node*> path = {&goal}; !path.empty();) {
    Node* node = path.back();
    int& position = positions_[node->id()];
    if (position == kUnplaced) {
      position = kOnPath;
      const std::ptrdiff_t first = std::ssize(path);
      for_each_source(*node, [&](Node& source) {
        if (positions_[source.id()] == kUnplaced) path.push_back(&source);
      });
      std::reverse(path.begin() + first, path.end());
      std::stable_sort(path.begin() + first, path.end(), [&](const Node* a, const Node* b) {
        return depths[a->id()] < depths[b->id()];
      });
      continue;
    }
    path.pop_back();
    if (position != kOnPath) continue;
    position = static_cast<int>(order_.size());
    order_.push_back(node);
  }
}

}  // namespace graphshard
