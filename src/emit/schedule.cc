#include "emit/schedule.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "emit/pacing.h"

namespace graphshard {
namespace {

using Kind = Step::Kind;

template <typename Visit>
void each_source(const Node& node, Visit visit) {
  for (const Value input : node.inputs()) visit(*input.node);
  for (const Node* control : node.controls()) visit(*control);
}

class Scheduler {
 public:
  explicit Scheduler(Function& function)
      : function_(function),
        paced_rounds_(pace_exchanges(function)),
        slots_(function.body().id_limit()) {
    for (Node* node : region_order(function)) {
      if (!is_in_a_step(*node)) continue;
      order_.push_back(node);
      slots_[node->id()] = {true, step_kind(*node),
                            paced_rounds_.empty() ? 0 : paced_rounds_[node->id()]};
    }
  }

  std::vector<Step> run() {
    place_early();
    if (paced_rounds_.empty()) {
      delay_exchanges();
      place_early();
    }
    delay_independent_work();
    note_who_needs_what();
    return steps();
  }

 private:
  struct Slot {
    bool is_scheduled = false;
    Kind kind = Kind::kSegment;
    int round = 0;
    int latest = 0;
    uint64_t needed_by = 0;
  };

  Slot& slot(const Node& node) { return slots_[node.id()]; }

  static int gap(const Slot& source, const Slot& user) {
    return rounds_between(source.kind, user.kind);
  }

  void place_early() {
    for (const Node* node : order_) {
      Slot& own = slot(*node);
      each_source(*node, [&](const Node& source) {
        const Slot& earlier = slot(source);
        if (earlier.is_scheduled)
          own.round = std::max(own.round, earlier.round + gap(earlier, own));
      });
    }
  }

  void delay_exchanges() {
    int last_exchange = 0;
    int last = 0;
    for (const Node* node : order_) {
      if (slot(*node).kind == Kind::kExchange)
        last_exchange = std::max(last_exchange, slot(*node).round);
      last = std::max({last, last_exchange + 1, slot(*node).round});
    }
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      Slot& own = slot(**at);
      own.latest = own.kind == Kind::kExchange ? last_exchange : last;
      for (const Use use : (*at)->uses()) {
        const Slot& user = slot(*use.user);
        if (user.is_scheduled) own.latest = std::min(own.latest, user.latest - gap(own, user));
      }
      if (own.kind == Kind::kExchange) own.round = own.latest;
    }
  }

  void delay_independent_work() {
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      Slot& own = slot(**at);
      if (own.kind != Kind::kSegment || own.round > 0) continue;
      int first_use = INT32_MAX;
      for (const Use use : (*at)->uses()) {
        if (slot(*use.user).is_scheduled) first_use = std::min(first_use, slot(*use.user).round);
      }
      if (first_use != INT32_MAX) own.round = first_use;
    }
  }

  // Where results differ in the side effects that they bring, asking for one must not bring
  // another's. So nodes share a step only if the same results need them.
  void note_who_needs_what() {
    const std::vector<Node*> effects = function_.control_results();
    if (std::none_of(effects.begin(), effects.end(),
                     [](Node* e) { return e->has_attr(kNeededByAttr); }))
      return;
    for (const Node* effect : effects)
      slot(*effect->controls()[0]).needed_by |= results_needing(*effect);
    for (size_t i = 0; i < function_.results().size(); ++i) {
      slot(*function_.results()[i]->input(0).node).needed_by |= result_bit(i);
    }
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      each_source(**at,
                  [&](const Node& source) { slot(source).needed_by |= slot(**at).needed_by; });
    }
  }

  std::vector<Step> steps() {
    // Of two sets of results, the one that holds the other has the smaller complement.
    using Key = std::tuple<int, Kind, uint64_t, size_t, std::string_view, uint32_t>;
    std::map<Key, std::vector<Node*>> groups;
    for (size_t i = 0; i < order_.size(); ++i) {
      Node* node = order_[i];
      const Slot& own = slot(*node);
      const bool exchanges = own.kind == Kind::kExchange;
      const bool is_joint = own.kind == Kind::kJoint;
      groups[{own.round, own.kind, is_joint ? 0 : ~own.needed_by, is_joint ? i : 0,
              exchanges ? node->op() : "", exchanges ? axes_of(*node).key() : 0}]
          .push_back(node);
    }
    std::vector<Step> all;
    all.reserve(groups.size());
    for (auto& [key, nodes] : groups) all.push_back({std::get<Kind>(key), std::move(nodes)});
    return all;
  }

  Function& function_;
  std::vector<int> paced_rounds_;
  std::vector<Node*> order_;
  std::vector<Slot> slots_;
};

}  // namespace

bool spans_devices(const Node& owner) {
  for (Function* region : regions_of(owner)) {
    for (const Node* node : region->body().nodes()) {
      if (is_exchange(*node) || node->has_attr(kOnceAttr) || spans_devices(*node)) return true;
    }
  }
  // A resource of the first device cannot be handed to the others.
  return std::any_of(owner.inputs().begin(), owner.inputs().end(), [&](Value input) {
    return has_regions(owner) && input.type() == DataType::kResource &&
           input.node->has_attr(kOnceAttr);
  });
}

bool is_remade(const Node& node) {
  constexpr size_t kLargestRemadeConstant = 1024;
  if (!node.inputs().empty() || !node.controls().empty() || node.has_attr(kOnceAttr)) return false;
  return node.is("VarHandleOp") || node.is(kShardIndexOp) ||
         (node.is("Const") && node.attr("value").bytes().size() <= kLargestRemadeConstant);
}

bool is_in_a_step(const Node& node) {
  return !is_function_arg(node) && !is_function_result(node) && !is_remade(node);
}

Step::Kind step_kind(const Node& node) {
  if (node.has_attr(kOnceAttr) || (has_regions(node) && spans_devices(node))) return Kind::kJoint;
  return is_exchange(node) ? Kind::kExchange : Kind::kSegment;
}

std::vector<Step> schedule(Function& function) { return Scheduler(function).run(); }

}  // namespace graphshard
