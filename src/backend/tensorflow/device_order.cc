#include "backend/tensorflow/device_order.h"

#include "backend/tensorflow/state_lock.h"
#include "ir/traversal.h"
#include "local/devices.h"
#include "local/effects.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// Such as a dequeue, or a call of Python.
bool may_wait(const Step& step) {
  return step.kind == Step::Kind::kJoint && any_within(step.nodes, [](const Node& node) {
           const Effect effect = declared_effect(node);
           return may_block(node) || (node.has_attr(kStandaloneAttr) && node.is_stateful() &&
                                      !draws(effect) && !uses_variables(effect));
         });
}

// The nodes from `first_id` on that `results` need, in the order in which they were made.
std::vector<Node*> made_for(const std::vector<PerDevice>& results, size_t first_id) {
  absl::flat_hash_set<Node*> last;
  for (const PerDevice& values : results) {
    for (const Value value : values) {
      if (value && value.node->id() >= first_id) last.insert(value.node);
    }
  }
  std::vector<Node*> made =
      reached_from({last.begin(), last.end()}, [&](const Node& node, const auto& reach) {
        for_each_source(node, [&](Node& source) {
          if (source.id() >= first_id) reach(source);
        });
      });
  std::ranges::sort(made, {}, &Node::id);
  return made;
}

bool is_collective_op(const Node* node) { return node->op().starts_with("Collective"); }

// A collective op waits for its own copies, so only the calls before the first op and after the
// last take turns. The ops have an order of their own, and other collectives share some of their
// results.
std::vector<std::vector<Node*>> around_ops(const std::vector<Node*>& nodes) {
  absl::flat_hash_set<const Node*> after_op;
  absl::flat_hash_set<const Node*> before_op;
  for (const Node* node : nodes) {
    for_each_source(*node, [&](const Node& source) {
      if (is_collective_op(&source) || after_op.contains(&source)) after_op.insert(node);
    });
  }
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (is_collective_op(*node) || before_op.contains(*node))
      for_each_source(**node, [&](const Node& source) { before_op.insert(&source); });
  }
  std::vector<std::vector<Node*>> waves(2);
  for (Node* node : nodes) {
    if (!node->op().ends_with("PartitionedCall")) continue;
    if (!after_op.contains(node)) {
      waves[0].push_back(node);
    } else if (!before_op.contains(node)) {
      waves[1].push_back(node);
    }
  }
  return waves;
}

}  // namespace

DeviceOrder::DeviceOrder(Function& region, const std::vector<Step>& steps, ResultNeeds& needs,
                         const LocalProgram& program, const Target& target)
    : needs_(needs),
      waits_(1 + std::ranges::count_if(steps, may_wait)),
      flights_(plan_flights(region, steps)),
      due_(flights_due(flights_)),
      slots_(steps.size()) {
  for (int device = 0; device < target.num_devices(); ++device)
    device_numbers_[target.devices[device]] = device;
  find_lanes(region, steps);
  find_uses(region, steps, program);
}

void DeviceOrder::find_lanes(Function& region, const std::vector<Step>& steps) {
  std::vector<ResultSets::Set> waits_after(region.body().id_limit(), ResultSets::kNone);
  size_t num_waiting = 0;
  for (size_t s = 0; s < steps.size(); ++s) {
    ResultSets::Set waits = ResultSets::kNone;
    for (const Node* node : steps[s].nodes) {
      for_each_source(*node, [&](const Node& source) {
        waits = waits_.unite(waits, waits_after[source.id()]);
      });
    }
    slots_[s].lane = {needs_.of(*steps[s].nodes[0]), waits};
    if (may_wait(steps[s])) waits = waits_.unite(waits, waits_.only(num_waiting++));
    for (const Node* node : steps[s].nodes) waits_after[node->id()] = waits;
  }
}

void DeviceOrder::find_uses(Function& region, const std::vector<Step>& steps,
                            const LocalProgram& program) {
  const auto is_own = [&](const Entry& entry) { return entry.function == &region; };
  const bool gives_first = !is_per_device(program) && std::ranges::any_of(program.entries, is_own);
  std::vector<bool> reads_everywhere(region.body().id_limit());
  for (const Node* result : region.results()) reads_everywhere[result->id()] = !gives_first;
  const auto is_used_everywhere = [&](const Node* node) {
    return std::ranges::any_of(node->uses(), [&](Use use) {
      return use.is_control() || reads_everywhere[use.user->id()];
    });
  };
  for (size_t s = steps.size(); s-- > 0;) {
    slots_[s].is_used_everywhere = std::ranges::any_of(steps[s].nodes, is_used_everywhere);
    for (const Node* node : steps[s].nodes) {
      reads_everywhere[node->id()] = steps[s].kind == Step::Kind::kSegment
                                         ? slots_[s].is_used_everywhere
                                         : !node->has_attr(kOnceAttr);
    }
  }
}

// -1 for a host.
int DeviceOrder::device_of(const Node& node) const {
  return value_or(device_numbers_, node.device(), -1);
}

// Makes those of `nodes` that need no other of them wait for the latest work on their devices.
void DeviceOrder::wait_for_turn(const Slot& slot, const std::vector<Node*>& nodes) {
  const absl::flat_hash_set<const Node*> own(nodes.begin(), nodes.end());
  for (const auto& [lane, latest] : latest_) {
    if (!needs_.sets().includes(lane.first, slot.lane.first) ||
        !waits_.includes(slot.lane.second, lane.second))
      continue;
    for (Node* node : nodes) {
      const auto earlier = latest.find(device_of(*node));
      if (earlier == latest.end() ||
          std::ranges::any_of(node->inputs(), [&](Value in) { return own.contains(in.node); }))
        continue;
      for (Node* source : earlier->second) {
        if (std::ranges::none_of(node->inputs(), [&](Value in) { return in.node == source; }))
          node->add_control(source);
      }
    }
  }
}

// Those of `nodes` that no other of them needs, and that later work may wait for.
DeviceOrder::NodesByDevice DeviceOrder::last_of(const Slot& slot,
                                                const std::vector<Node*>& nodes) const {
  absl::flat_hash_set<const Node*> needed;
  for (const Node* node : nodes) {
    for (const Value input : node->inputs()) needed.insert(input.node);
  }
  NodesByDevice last;
  for (Node* node : nodes) {
    const int device = device_of(*node);
    if (!needed.contains(node) && (device == 0 || (device > 0 && slot.is_used_everywhere)))
      last[device].push_back(node);
  }
  return last;
}

void DeviceOrder::append(const Slot& slot, const std::vector<Node*>& nodes) {
  wait_for_turn(slot, nodes);
  for (auto& [device, last] : last_of(slot, nodes)) latest_[slot.lane][device] = std::move(last);
}

void DeviceOrder::advance_to(size_t step) {
  step_ = step;
  for (const size_t collective : due_[step]) {
    Slot& slot = slots_[collective];
    const bool lands = flights_[collective].landing == step;
    const size_t end = lands ? slot.waves.size() : (slot.waves.size() + 1) / 2;
    for (; slot.next_wave < end; ++slot.next_wave) append(slot, slot.waves[slot.next_wave]);
  }
}

void DeviceOrder::add_segment(const std::vector<Node*>& calls) { append(slots_[step_], calls); }

void DeviceOrder::add_collective(const std::vector<PerDevice>& results, size_t first_id) {
  Slot& slot = slots_[step_];
  const std::vector<Node*> nodes = made_for(results, first_id);
  slot.waves = std::ranges::any_of(nodes, is_collective_op) ? around_ops(nodes) : in_waves(nodes);
  append(slot, slot.waves[0]);
}

DeviceOrder::Waves DeviceOrder::in_waves(const std::vector<Node*>& nodes) const {
  absl::flat_hash_map<const Node*, size_t> copies;
  Waves waves(1);
  for (Node* node : nodes) {
    const int device = device_of(*node);
    size_t wave = 0;
    for_each_source(*node, [&](const Node& source) {
      const bool is_copy = device >= 0 && device_of(source) >= 0 && device_of(source) != device;
      wave = std::max(wave, value_or(copies, &source) + (is_copy ? 1 : 0));
    });
    copies[node] = wave;
    if (device < 0 || node->inputs().empty()) continue;
    waves.resize(std::max(waves.size(), wave + 1));
    waves[wave].push_back(node);
  }
  return waves;
}

}  // namespace graphshard
