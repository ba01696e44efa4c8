#include "local/stages/lags.h"

#include <set>

#include "local/devices.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

class LagFinder {
 public:
  LagFinder(std::span<Node* const> members, const LocalProgram& program)
      : members_(members),
        program_(program),
        stages_(members[0]->graph().id_limit(), kNoMember),
        lags_(stages_.size()) {
    for (const Node* node : members) stages_[node->id()] = devices_of(*node).place;
  }

  std::vector<Lag> run(bool fills_bubbles) {
    for (const Node* node : members_) lag(*node) = earliest(*node);
    for (auto node = members_.rbegin(); node != members_.rend(); ++node) delay(**node);
    for (const Node* node : members_) lag(*node) = std::max(lag(*node), earliest(*node));
    if (fills_bubbles) put_off_weight_gradients();
    return std::move(lags_);
  }

 private:
  static constexpr int kNoMember = -1;

  int stage(const Node& node) const { return stages_[node.id()]; }
  int& lag(const Node& node) { return lags_[node.id()].iterations; }
  int hops(const Node& source, const Node& user) const {
    return std::max(0, stage(source) - stage(user));
  }

  int earliest(const Node& node) {
    int least = 0;
    for_each_source(node, [&](const Node& source) {
      if (stage(source) != kNoMember) least = std::max(least, lag(source) + hops(source, node));
    });
    return least;
  }

  // What only the backward pass needs is made there, unless it is much smaller than its operand.
  void delay(Node& node) {
    constexpr double kMuchSmaller = 8;
    int latest = INT32_MAX;
    for (const Use use : node.uses()) {
      if (stage(*use.user) != kNoMember)
        latest = std::min(latest, lag(*use.user) - hops(node, *use.user));
    }
    double made = 0;
    for (const Value output : node.outputs()) made += program_.bytes_of(output).value_or(0);
    const auto is_much_larger = [&](Value input) {
      return stage(*input.node) != kNoMember &&
             program_.bytes_of(input).value_or(0) > kMuchSmaller * made;
    };
    if (latest != INT32_MAX && std::ranges::none_of(node.inputs(), is_much_larger))
      lag(node) = latest;
  }

  void put_off_weight_gradients() {
    std::vector<bool> is_awaited(stages_.size());
    std::set<std::pair<int, int>> awaited_tasks;
    for (auto at = members_.rbegin(); at != members_.rend(); ++at) {
      const Node& node = **at;
      for (const Use use : node.uses()) {
        const Node& user = *use.user;
        if (stage(user) == kNoMember) continue;
        if (hops(node, user) > 0) awaited_tasks.emplace(stage(node), lag(node));
        if (stage(user) != stage(node) || lag(user) != lag(node) || is_awaited[user.id()])
          is_awaited[node.id()] = true;
      }
    }
    for (const Node* node : members_) {
      bool is_put_off = is_contraction(*node);
      for_each_source(
          *node, [&](const Node& source) { is_put_off |= lags_[source.id()].is_weight_gradient; });
      lags_[node->id()].is_weight_gradient = is_put_off && !is_awaited[node->id()] &&
                                             awaited_tasks.contains({stage(*node), lag(*node)});
    }
    for (const Node* node : members_) {
      if (lags_[node->id()].is_weight_gradient) lag(*node) += stage(*node);
    }
  }

  std::span<Node* const> members_;
  const LocalProgram& program_;
  std::vector<int> stages_;  // By id, as `lags_` is.
  std::vector<Lag> lags_;
};

}  // namespace

std::vector<Lag> find_lags(std::span<Node* const> members, const LocalProgram& program,
                           bool fills_bubbles) {
  return LagFinder(members, program).run(fills_bubbles);
}

}  // namespace graphshard
