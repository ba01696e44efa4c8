#include "local/schedule.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "analysis/result_sets.h"
#include "local/devices.h"
#include "local/host_work.h"

namespace graphshard {
namespace {

using Kind = Step::Kind;

class Scheduler {
 public:
  Scheduler(Function& function, std::vector<int> bucket_rounds)
      : function_(function),
        bucket_rounds_(std::move(bucket_rounds)),
        places_(function.body().id_limit(), kNowhere) {
    slots_.reserve(places_.size());
    sources_.reserve(2 * places_.size());
    for (Node* node : region_order(function)) {
      if (is_in_a_step(*node)) add(*node);
    }
  }

  std::vector<Step> run() {
    place_early();
    if (bucket_rounds_.empty()) {
      delay_collectives();
      place_early();
    }
    delay_independent_work();
    return steps();
  }

 private:
  static constexpr uint32_t kNowhere = UINT32_MAX;

  // The walks go over these alone, which fit in a cache as the nodes do not.
  struct Slot {
    Node* node;
    uint32_t first_source;
    uint32_t end_of_sources;
    Kind kind;
    int round;
    DeviceSet devices;
    bool is_task;  // It is a segment of its own, so that no other stage waits for more.
  };

  // Segments of two device sets share a round only if neither needs the other.
  static bool crosses_sets(const Slot& source, const Slot& user) {
    return (source.devices != user.devices || source.is_task) && source.kind == Kind::kSegment &&
           user.kind == Kind::kSegment;
  }
  static int gap(const Slot& source, const Slot& user) {
    return crosses_sets(source, user) ? 1 : rounds_between(source.kind, user.kind);
  }

  void add(Node& node) {
    const auto first_source = static_cast<uint32_t>(sources_.size());
    for_each_source(node, [&](const Node& source) {
      if (places_[source.id()] != kNowhere) sources_.push_back(places_[source.id()]);
    });
    places_[node.id()] = slots_.size();
    slots_.push_back({&node, first_source, static_cast<uint32_t>(sources_.size()), step_kind(node),
                      bucket_rounds_.empty() ? 0 : bucket_rounds_[node.id()], devices_of(node),
                      node.has_attr(kLagAttr)});
  }

  std::span<const uint32_t> sources_of(const Slot& slot) const {
    return {sources_.data() + slot.first_source, sources_.data() + slot.end_of_sources};
  }

  void place_early() {
    for (Slot& own : slots_) {
      for (const uint32_t source : sources_of(own)) {
        const Slot& earlier = slots_[source];
        own.round = std::max(own.round, earlier.round + gap(earlier, own));
      }
    }
  }

  void delay_collectives() {
    int last_collective = 0;
    int last = 0;
    for (const Slot& own : slots_) {
      if (own.kind == Kind::kCollective) last_collective = std::max(last_collective, own.round);
      last = std::max({last, last_collective + 1, own.round});
    }
    std::vector<int> latest(slots_.size(), last);
    for (size_t at = slots_.size(); at-- > 0;) {
      Slot& own = slots_[at];
      if (own.kind == Kind::kCollective)
        own.round = latest[at] = std::min(latest[at], last_collective);
      for (const uint32_t source : sources_of(own)) {
        latest[source] = std::min(latest[source], latest[at] - gap(slots_[source], own));
      }
    }
  }

  void delay_independent_work() {
    std::vector<int> first_use(slots_.size(), INT32_MAX);
    for (size_t at = slots_.size(); at-- > 0;) {
      Slot& own = slots_[at];
      if (own.kind == Kind::kSegment && own.round == 0 && first_use[at] != INT32_MAX)
        own.round = first_use[at];
      for (const uint32_t source : sources_of(own)) {
        first_use[source] =
            std::min(first_use[source], own.round - (crosses_sets(slots_[source], own) ? 1 : 0));
      }
    }
  }

  // Asking for one result must not bring another's side effects. So nodes share a step only if
  // the same results need them, and the steps that more results need come first.
  std::vector<Step> steps() {
    ResultNeeds needs(function_);
    using Key = std::tuple<int, Kind, int, ResultSets::Set, size_t, FusionKey, uint32_t, int>;
    std::map<Key, std::vector<Node*>> groups;
    auto group = groups.end();
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& own = slots_[i];
      const bool collectives = own.kind == Kind::kCollective;
      const bool is_joint = own.kind == Kind::kJoint;
      const ResultSets::Set needed_by = is_joint ? ResultSets::kAll : needs.of(*own.node);
      const Key key{own.round,
                    own.kind,
                    -needs.sets().size(needed_by),
                    needed_by,
                    is_joint || own.is_task ? i + 1 : 0,
                    collectives ? fusion_key(*own.node) : FusionKey(),
                    own.devices.axes.key(),
                    own.devices.place};
      if (group == groups.end() || group->first != key) group = groups.try_emplace(key).first;
      group->second.push_back(own.node);
    }
    std::vector<Step> all;
    all.reserve(groups.size());
    for (auto& [key, nodes] : groups) all.push_back({std::get<Kind>(key), std::move(nodes)});
    return all;
  }

  Function& function_;
  std::vector<int> bucket_rounds_;
  std::vector<uint32_t> places_;  // By id.
  std::vector<Slot> slots_;       // In the order of the region.
  std::vector<uint32_t> sources_;
};

}  // namespace

FusionKey fusion_key(const Node& node) {
  return {node.op(), axes_of(node).key(),
          node.has_attr(kGroupsAttr) ? node.attr(kGroupsAttr).bytes() : ""};
}

bool spans_devices(const Node& owner) {
  if (has_regions(owner) && owner.has_attr(kGroupsAttr)) return true;
  for (Function* region : regions_of(owner)) {
    const std::string_view devices = owner.attr(kDevicesAttr).bytes();
    for (const Node* node : region->body().nodes()) {
      if (node->has_attr(kDevicesAttr) && node->attr(kDevicesAttr).bytes() != devices) return true;
      if (node->has_attr(kStreamedAttr)) return true;
      if (is_collective(*node) || node->has_attr(kOnceAttr) || spans_devices(*node)) return true;
    }
  }
  // A resource of the first device cannot be handed to the others.
  return std::any_of(owner.inputs().begin(), owner.inputs().end(), [&](Value input) {
    return has_regions(owner) && input.type() == DataType::kResource &&
           input.node->has_attr(kOnceAttr);
  });
}

bool is_pipeline(const Node& loop) {
  return loop.has_attr(kMicroBatchesAttr) &&
         std::ranges::any_of(regions_of(loop)[0]->body().nodes(),
                             [](const Node* node) { return node->has_attr(kLagAttr); });
}

bool is_rematerialized(const Node& node) {
  constexpr size_t kLargestRematerializedConstant = 1024;
  if (!has_no_inputs(node) || node.has_attr(kOnceAttr) || node.has_attr(kStandaloneAttr))
    return false;
  return node.is("VarHandleOp") || node.is(kShardIndexOp) ||
         (node.is("Const") && node.attr("value").bytes().size() <= kLargestRematerializedConstant);
}

bool is_in_a_step(const Node& node) {
  return !is_function_arg(node) && !is_function_result(node) && !is_rematerialized(node);
}

Step::Kind step_kind(const Node& node) {
  if (node.has_attr(kOnceAttr) || node.has_attr(kStandaloneAttr) ||
      (has_regions(node) && spans_devices(node)))
    return Kind::kJoint;
  return is_collective(node) ? Kind::kCollective : Kind::kSegment;
}

void schedule(LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    program.schedules[region] =
        Scheduler(*region, std::move(program.earliest_rounds[region])).run();
  }
  program.earliest_rounds.clear();
}

}  // namespace graphshard
