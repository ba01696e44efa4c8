#include "local/write_phases.h"

#include "analysis/result_sets.h"
#include "ir/builder.h"
#include "local/effects.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// The first three are the kinds of phase, in the order in which they take turns.
enum class Risk : uint8_t {
  kMayFail,
  kWrites,
  kBoth,  // It has a phase to itself.
  kNone,
};
constexpr int64_t kKindsOfPhase = 3;
constexpr int64_t kLevelsInEpoch = kKindsOfPhase << 32U;

Risk combined(Risk a, Risk b) {
  return a == Risk::kNone || a == b ? b : b == Risk::kNone ? a : Risk::kBoth;
}

void separate_within(Function& region, const Node* owner, bool is_one_device);

class PhasePlanner {
 public:
  PhasePlanner(Function& region, bool is_one_device)
      : region_(region),
        is_one_device_(is_one_device),
        builder_(region.body(), "graphshard/barrier"),
        order_(region_order(region)),
        needs_(region),
        slots_(region.body().id_limit()) {
    // What has no operands and runs on each device is a constant, a handle or an argument.
    std::erase_if(order_, [](const Node* node) {
      return is_function_result(*node) || (has_no_inputs(*node) && !node->has_attr(kOnceAttr));
    });
    for (Node* node : order_) place_early(*node);
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) look_ahead(**node);
  }

  Risk risk() const { return risk_; }

  // What waits for a conditional waits only for its control results.
  void await_failures() {
    for (Node* node : order_) {
      if (slot(*node).risk == Risk::kMayFail && !slot(*node).is_followed)
        region_.add_control_result(node);
    }
  }

  // Returns a barrier after the last phase, if `closes`.
  Node* add_barriers(bool closes) {
    Node* last = nullptr;
    for (auto& [needed_by, phases] : phases_by_need()) {
      last = nullptr;
      std::vector<Node*> open;
      for (const auto& [key, members] : phases) {
        const bool writes = key.first % kKindsOfPhase == static_cast<int64_t>(Risk::kWrites);
        // One device has no copies to keep alike, so it may free each gradient as it comes.
        if (writes && !is_one_device_) add_sources(members, open);
        if (writes || !open.empty()) last = barrier(last, open);
        if (writes && !is_one_device_) last->set_attr(kOpensWritesAttr, attr::boolean(true));
        if (last != nullptr) gate(members, last);
        open = last_members(members);
        if (!writes) continue;
        last = barrier(last, std::exchange(open, {}));
        if (!is_one_device_) last->set_attr(kOpensWritesAttr, attr::boolean(false));
        needs_.sets().note(*region_.add_control_result(last), needed_by);
      }
      if (closes && !open.empty()) region_.add_control_result(last = barrier(last, open));
    }
    return last;
  }

 private:
  struct Slot {
    bool is_listed = false;
    Risk risk = Risk::kNone;
    int64_t level = 0;  // Phases come in the order of their levels.
    // It cannot fail, and only a later phase of writes needs it, which it has joined.
    bool is_delayed = false;
    // On each device, a write or a fallible op of its own phase comes after it.
    bool is_followed = false;
    const Node* barrier = nullptr;  // One that it is known to come after.
  };
  // By level, and then by id if the phase has one node.
  using Phases = std::map<std::pair<int64_t, size_t>, std::vector<Node*>>;

  Slot& slot(const Node& node) { return slots_[node.id()]; }
  bool is_listed(const Node& node) const {
    return node.id() < slots_.size() && slots_[node.id()].is_listed;
  }
  bool is_alike(const Node& a, const Node& b) {
    return slot(a).level == slot(b).level && needs_.of(a) == needs_.of(b);
  }

  template <typename Visit>
  void for_listed_sources(const Node& node, const Visit& visit) {
    for_each_source(node, [&](Node& source) {
      if (is_listed(source)) visit(source);
    });
  }

  Risk risk_of(Node& node) const {
    const Risk risk = combined(any_within({&node}, is_device_write) ? Risk::kWrites : Risk::kNone,
                               any_within({&node}, may_fail) ? Risk::kMayFail : Risk::kNone);
    for (Function* inner : regions_of(node)) {
      if (risk == Risk::kBoth || risk == Risk::kMayFail)
        separate_within(*inner, &node, is_one_device_);
    }
    return risk;
  }

  void place_early(Node& node) {
    int64_t level = 0;
    for_listed_sources(node,
                       [&](const Node& source) { level = std::max(level, slot(source).level); });
    const Risk risk = risk_of(node);
    if (risk != Risk::kNone) {
      level = std::max(level, node.attr(kEpochAttr).integer() * kLevelsInEpoch);
      while (level % kKindsOfPhase != static_cast<int64_t>(risk)) ++level;
    }
    slot(node) = {true, risk, level};
    risk_ = combined(risk_, risk);
  }

  // Whether each device's result needs the operands of that device, or of all.
  static bool needs_own_operands(const Node& node) {
    return !node.has_attr(kOnceAttr) && !has_regions(node) && !node.is(kPermuteOp);
  }

  // An optimizer's arithmetic goes in the phase of its writes. In an earlier one, all its results
  // would be held at once.
  static bool may_be_delayed(const Node& node) {
    return !has_trait(node, kReduces) && needs_own_operands(node) && !node.is(kAllReduceOp) &&
           !node.is(kReduceScatterOp);
  }

  void look_ahead(const Node& node) {
    Slot& own = slot(node);
    const Node* first = nullptr;
    bool has_one_phase = true;
    for (const Use use : node.uses()) {
      const Node& user = *use.user;
      if (first == nullptr) first = &user;
      has_one_phase = has_one_phase && is_listed(user) && is_alike(user, *first);
      own.is_followed |= is_listed(user) && is_alike(node, user) && needs_own_operands(user) &&
                         (slot(user).risk != Risk::kNone || slot(user).is_followed);
    }
    if (has_regions(node) || own.risk == Risk::kBoth) own.is_followed = false;
    if (first == nullptr || !has_one_phase || own.risk != Risk::kNone) return;
    const int64_t level = slot(*first).level;
    own.is_delayed = level > own.level &&
                     level % kKindsOfPhase == static_cast<int64_t>(Risk::kWrites) &&
                     needs_.of(node) == needs_.of(*first) && may_be_delayed(node);
    if (own.is_delayed) own.level = level;
  }

  // Results that need different nodes have phases of their own. The emitter's lock keeps those of
  // one from running beside another's.
  std::map<ResultSets::Set, Phases> phases_by_need() {
    std::map<ResultSets::Set, Phases> all;
    for (size_t at = 0; at < order_.size(); ++at) {
      const Slot& own = slot(*order_[at]);
      const bool is_among_writes = own.level % kKindsOfPhase == static_cast<int64_t>(Risk::kWrites);
      const bool is_among_failures = own.level % kKindsOfPhase == 0;
      if (own.risk == Risk::kNone && !is_among_writes && !is_among_failures) continue;
      all[needs_.of(*order_[at])][{own.level, own.risk == Risk::kBoth ? at : 0}].push_back(
          order_[at]);
    }
    for (auto& [needed_by, phases] : all) {
      std::erase_if(phases, [&](const auto& phase) { return last_members(phase.second).empty(); });
    }
    return all;
  }

  std::vector<Node*> last_members(const std::vector<Node*>& members) {
    return filtered(members, [&](const Node* node) {
      return slot(*node).risk != Risk::kNone && !slot(*node).is_followed;
    });
  }

  // Writes begin only when all that they need is there, so that little can interrupt them.
  void add_sources(const std::vector<Node*>& members, std::vector<Node*>& awaited) {
    std::vector<Node*> pending;
    for (const Node* member : members) {
      for_listed_sources(*member, [&](Node& source) {
        if (!is_alike(source, *member)) pending.push_back(&source);
      });
    }
    for (size_t next = 0; next < pending.size(); ++next) {
      if (is_collective(*pending[next])) {
        for_listed_sources(*pending[next], [&](Node& source) { pending.push_back(&source); });
      } else {
        awaited.push_back(pending[next]);
      }
    }
  }

  void gate(const std::vector<Node*>& members, Node* barrier) {
    for (Node* member : members) {
      Slot& own = slot(*member);
      for_listed_sources(*member, [&](const Node& source) {
        if (slot(source).barrier == barrier) own.barrier = barrier;
      });
      const bool must_wait = own.risk != Risk::kNone || own.is_delayed;
      if (own.barrier == barrier || !must_wait || is_collective(*member)) continue;
      member->add_control(barrier);
      own.barrier = barrier;
    }
  }

  Node* barrier(Node* previous, const std::vector<Node*>& awaited) {
    Node* made = builder_.after(awaited);
    if (previous != nullptr) made->add_control(previous);
    if (is_one_device_) return made;  // It need not end the segment.
    made->set_attr(kOnceAttr, attr::boolean(true));
    made->set_attr(kBookkeepingAttr, attr::boolean(true));
    return made;
  }

  Function& region_;
  bool is_one_device_;
  Builder builder_;
  std::vector<Node*> order_;
  ResultNeeds needs_;
  std::vector<Slot> slots_;  // By id.
  Risk risk_ = Risk::kNone;
};

// `owner` is null for an entry.
void separate_within(Function& region, const Node* owner, bool is_one_device) {
  PhasePlanner planner(region, is_one_device);
  const bool is_loop = owner != nullptr && owner->is(kLoopOp);
  if (planner.risk() == Risk::kMayFail && owner != nullptr && !is_loop) planner.await_failures();
  if (planner.risk() == Risk::kMayFail || planner.risk() == Risk::kNone) return;
  Node* last = planner.add_barriers(/*closes=*/owner != nullptr);
  if (is_loop && last != nullptr) {
    // No device may start the next iteration before all have finished this one.
    Node& go_on = *region.results()[0];
    Node* verdict = Builder(region.body(), "graphshard/barrier").node("Identity", {go_on.input(0)});
    if (!is_one_device) verdict->set_attr(kOnceAttr, attr::boolean(true));
    verdict->add_control(last);
    go_on.set_input(0, verdict->output());
  }
}

void note_updates(Function& region, std::vector<ShardedVariable>& variables) {
  for (const Node* node : region.body().nodes()) {
    for (Function* inner : regions_of(*node)) note_updates(*inner, variables);
    if (!is_device_write(*node)) continue;
    for (const Value input : node->inputs()) {
      if (const int variable = variable_number(*input.node); variable >= 0)
        variables[variable].variable.is_updated = true;
    }
  }
}

}  // namespace

void separate_writes_from_failures(LocalProgram& program) {
  for (const Entry& entry : program.entries) {
    if (entry.is_signature && program.mesh.num_devices() > 1)
      note_updates(*entry.function, program.variables);
  }
  for (const Entry& entry : program.entries) {
    if (writes_variables(*entry.function))
      separate_within(*entry.function, nullptr, program.mesh.num_devices() == 1);
  }
}

}  // namespace graphshard
