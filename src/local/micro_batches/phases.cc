#include "local/micro_batches/phases.h"

#include <map>

#include "local/host_work.h"
#include "local/micro_batches/time_axis.h"
#include "local/schedule.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

bool has_control_edges(const Node& node) {
  return !node.controls().empty() || std::ranges::any_of(node.uses(), &Use::is_control);
}

bool is_plain_op(const Node& node) {
  return !node.is_stateful() && !has_regions(node) && !is_collective(node) && !is_interface(node) &&
         !node.has_attr(kOnceAttr) && !has_control_edges(node);
}

}  // namespace

Phases::Phases(Function& region, const LocalProgram& program, const TimeFlow& flow)
    : program_(program),
      flow_(flow),
      order_(region_order(region)),
      slots_(region.body().id_limit()) {
  for (Node* node : order_) classify(*node);
  // What is the same for all micro-batches, and only needed after them, can wait until then.
  for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
    Slot& own = slot(**node);
    own.repeats =
        own.is_bound || (own.repeats && std::ranges::any_of((*node)->uses(), [&](Use use) {
                           return slot(*use.user).repeats;
                         }));
  }
  mark_weights(region);
  place_late();
  group(region);
}

// The rounds that must lie between the two.
int Phases::gap(const Node& source, const Slot& user) const {
  const Slot& earlier = slots_[source.id()];
  return earlier.is_sink || (earlier.repeats && !user.repeats) ? 1 : 0;
}

void Phases::classify(Node& node) {
  Slot& own = slot(node);
  const auto differs = [&](Value value) { return flow_.differs_in_time(value); };
  own.is_sink = flow_.is_sink(node);
  own.is_bound = own.is_sink || std::ranges::any_of(node.inputs(), differs) ||
                 std::ranges::any_of(node.outputs(), differs);
  int within = -1;  // The latest round that has a source in its loops.
  int before = 0;
  own.epoch = node.attr(kEpochAttr).integer();
  for_each_source(node, [&](const Node& source) {
    const Slot& earlier = slot(source);
    own.epoch = std::max(own.epoch, earlier.epoch);
    if (earlier.repeats && !earlier.is_sink) {
      within = std::max(within, earlier.earliest);
    } else {
      before = std::max(before, earlier.earliest + (earlier.is_sink ? 1 : 0));
    }
  });
  // Such as a width that is read from a micro-batch's shape: a loop need not end for it.
  own.repeats = own.is_bound || (within >= before && !is_interface(node) && !node.is_stateful() &&
                                 flow_.may_repeat(node));
  own.earliest = std::max(before, within + (own.repeats ? 0 : 1));
  if (own.repeats) last_round_ = std::max(last_round_, own.earliest);
  if (is_cheap(node)) own.remake = Remake::kCheap;
}

bool Phases::is_cheap(Node& node) const {
  if (node.is(kShardIndexOp)) return flow_.differs_in_time(node.output());
  if (!is_plain_op(node) || node.inputs().empty() || node.num_outputs() != 1) return false;
  const auto is_at_hand = [&](Value input) {
    const Slot& earlier = slots_[input.node->id()];
    return !earlier.repeats || earlier.is_sink || earlier.remake != Remake::kNo;
  };
  if (!std::ranges::all_of(node.inputs(), is_at_hand)) return false;
  // With its checks inside the loop, an input is sliced where it arrives.
  if (!slots_[node.id()].repeats)
    return node.is("EnsureShape") && is_function_arg(*node.input(0).node);
  if (!flow_.differs_in_time(node.output()) || node.is(kCollectOp)) return false;
  constexpr double kLargestSizes = 256;
  return node.is("Slice") || has_trait(node, kAliasesOperand) ||
         (is_size_arithmetic(node) &&
          program_.bytes_of(node.output()).value_or(0) <= kLargestSizes);
}

// With a weight go its casts and transposes, which would be as large.
void Phases::mark_weights(Function& region) {
  const std::vector<Node*> gathers = gathers_to_repeat(region, program_);
  for (const Node* gather : gathers) {
    if (!slot(*gather).repeats) slot(*gather).remake = Remake::kWeight;
  }
  for (size_t at = 0; at < order_.size() && !gathers.empty(); ++at) {
    const Node& node = *order_[at];
    const auto is_weight = [&](Value input) { return slot(*input.node).remake == Remake::kWeight; };
    if (!slot(node).repeats && is_plain_op(node) && !has_trait(node, kReduces) &&
        !has_trait(node, kReadsShape) && std::ranges::any_of(node.inputs(), is_weight))
      slot(node).remake = Remake::kWeight;
  }
}

// A node goes in the round of the work that it is for, unless a barrier needs it sooner. So a
// forward pass waits for a masked mean's count, and its activations cross no barrier.
void Phases::place_late() {
  for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
    Slot& own = slot(**node);
    own.latest = last_round_ + (own.repeats ? 0 : 1);
    own.round = own.earliest;
    for (const Use use : (*node)->uses()) {
      const Slot& later = slot(*use.user);
      own.latest = std::min(own.latest, later.latest - gap(**node, later));
      if (own.repeats && gap(**node, later) == 0) own.round = std::max(own.round, later.round);
    }
  }
  for (const Node* node : order_) {
    Slot& own = slot(*node);
    own.round = own.remake == Remake::kNo ? std::min(own.round, own.latest) : own.earliest;
    for_each_source(*node, [&](const Node& source) {
      const Slot& earlier = slot(source);
      own.round = std::max(own.round, earlier.round + gap(source, own));
    });
  }
}

// A fetch must not need another result's inputs, and an op must not fail ahead of a write that
// the model makes first. So such nodes of one round have loops of their own.
void Phases::group(Function& region) {
  ResultNeeds needs(region);
  using Key = std::tuple<int, int, ResultSets::Set, int64_t>;
  std::vector<Key> keys(slots_.size());
  std::map<Key, std::vector<Node*>> groups;
  const auto is_member = [&](const Node& node) {
    return slot(node).repeats && slot(node).remake == Remake::kNo;
  };
  for (Node* node : order_) {
    const Slot& own = slot(*node);
    if (!is_member(*node)) continue;
    Key& key = keys[node->id()];
    key = {own.round, -needs.sets().size(needs.of(*node)), needs.of(*node), own.epoch};
    // A sum is made where its terms are.
    if (const Node* source = own.is_sink ? node->input(0).node : nullptr;
        source != nullptr && is_member(*source) && !slot(*source).is_sink)
      key = keys[source->id()];
    groups[key].push_back(node);
  }
  for (auto& [key, nodes] : groups) {
    for (const Node* node : nodes) slot(*node).phase = static_cast<int>(members_.size());
    members_.push_back(std::move(nodes));
  }
}

std::vector<Node*> Phases::barriers(int phase) const {
  return filtered(members_[phase], [&](const Node* node) {
    const auto is_awaited = [&](Use use) {
      return use.user->id() < slots_.size() && gap(*node, slots_[use.user->id()]) > 0 &&
             slots_[use.user->id()].latest <= last_round_;
    };
    return std::ranges::any_of(node->uses(), is_awaited);
  });
}

void Phases::add_first(std::span<Node* const> nodes, int phase) {
  for (const Node* node : nodes) {
    slots_.resize(std::max<size_t>(slots_.size(), node->id() + 1));
    slot(*node) = {.repeats = true, .phase = phase};
  }
  members_[phase].insert(members_[phase].begin(), nodes.begin(), nodes.end());
}

}  // namespace graphshard
