#include "sharding/reshard_plan.h"

namespace graphshard {
namespace {

using Kind = ReshardStep::Kind;

class ReshardPlanner {
 public:
  ReshardPlanner(const Dims& sizes, const Layout& from, const Layout& to, const Mesh& mesh)
      : sizes_(sizes), to_(to), mesh_(mesh), now_(from) {}

  ReshardPlan run() {
    while (now_ != to_) {
      if (!slice() && !reduce() && !permute() && !rebalance() && !move_axes() && !gather()) {
        Layout next = now_;
        next.set_partial(to_.partial_axes(), to_.reduction());
        add({Kind::kMakePartial, next,
             AxisList::of_mask(to_.partial_axes() & ~now_.partial_axes())});
      }
    }
    return std::move(plan_);
  }

 private:
  bool add(ReshardStep step) {
    now_ = step.result;
    plan_.push_back(std::move(step));
    return true;
  }

  Split prefix(Split split, int d, int count) const {
    split.axes = split.axes.first(count);
    return split.normalized(sizes_[d], mesh_);
  }

  // How many leading axes of a dimension already cut it as the target does.
  int settled(int d) const {
    int count = std::min(now_.at(d).axes.size(), to_.at(d).axes.size());
    while (count > 0 && prefix(now_.at(d), d, count) != prefix(to_.at(d), d, count)) --count;
    return count;
  }

  AxisList surplus(int d) const { return now_.at(d).axes.after(settled(d)); }

  // The next axes that the target wants on a dimension, as far as they are among `available`.
  AxisList wanted(int d, uint32_t available) const {
    if (!surplus(d).empty()) return {};
    const AxisList missing = to_.at(d).axes.after(settled(d));
    int count = 0;
    while (count < missing.size() && (available >> missing[count] & 1U) != 0) ++count;
    return missing.first(count);
  }

  Layout extended(Layout layout, int d, AxisList axes) const {
    layout.set(d, prefix(to_.at(d), d, now_.at(d).axes.size() + axes.size()));
    return layout;
  }

  bool slice() {
    const uint32_t unused = ~(now_.split_axes() | now_.partial_axes());
    Layout next = now_;
    for (const Layout::Cut& cut : to_.cuts()) {
      const AxisList axes = wanted(cut.dimension, unused);
      if (!axes.empty()) next = extended(next, cut.dimension, axes);
    }
    return next != now_ && add({Kind::kSlice, next});
  }

  bool reduce() {
    const uint32_t stays = now_.reduction() == to_.reduction() ? to_.partial_axes() : 0;
    const uint32_t pending = now_.partial_axes() & ~stays;
    if (pending == 0) return false;
    Layout next = now_;
    for (const Layout::Cut& cut : to_.cuts()) {
      const AxisList axes = wanted(cut.dimension, pending);
      if (axes.empty()) continue;
      next.set_partial(now_.partial_axes() & ~axes.mask(), now_.reduction());
      return add({Kind::kReduceScatter, extended(next, cut.dimension, axes), axes, cut.dimension});
    }
    next.set_partial(now_.partial_axes() & stays, now_.reduction());
    return add({Kind::kAllReduce, next, AxisList::of_mask(pending)});
  }

  bool permute() {
    if (now_.is_partial() || now_.cuts() == to_.cuts() || now_.cuts().size() != to_.cuts().size()) {
      return false;
    }
    const bool same_bounds = std::ranges::all_of(now_.cuts(), [&](const Layout::Cut& cut) {
      const Split target = to_.at(cut.dimension);
      return cut.split.unit == target.unit &&
             (cut.split == target || (!cut.split.is_owned() && !target.is_owned())) &&
             mesh_.num_shards(cut.split.axes) == mesh_.num_shards(target.axes);
    });
    return same_bounds && add({Kind::kPermute, to_.without_partial()});
  }

  bool rebalance() {
    for (const auto& [d, split] : now_.cuts()) {
      const Split target = to_.at(d);
      const bool has_known_bounds =
          sizes_[d].is_static() && split.unit.is_static() && target.unit.is_static();
      if (split.axes != target.axes || split == target || !has_known_bounds) continue;
      Layout next = now_;
      next.set(d, target);
      return add({Kind::kRebalance, next, split.axes, d});
    }
    return false;
  }

  Layout shortened(int d, int by) const {
    Layout next = now_;
    next.set(d, prefix(now_.at(d), d, now_.at(d).axes.size() - by));
    return next;
  }

  bool move_axes() {
    for (const Layout::Cut& source : now_.cuts()) {
      for (AxisList axes = surplus(source.dimension); !axes.empty(); axes = axes.after(1)) {
        for (const Layout::Cut& target : to_.cuts()) {
          if (wanted(target.dimension, axes.mask()) != axes) continue;
          const Layout next =
              extended(shortened(source.dimension, axes.size()), target.dimension, axes);
          return add({Kind::kAllToAll, next, axes, source.dimension, target.dimension});
        }
      }
    }
    return false;
  }

  // Axes that the target has no use for go first: the others may still be moved.
  bool gather() {
    for (const bool only_unwanted : {true, false}) {
      for (const Layout::Cut& cut : now_.cuts()) {
        AxisList axes = surplus(cut.dimension);
        while (only_unwanted && (axes.mask() & to_.split_axes()) != 0) axes = axes.after(1);
        if (axes.empty()) continue;
        return add({Kind::kAllGather, shortened(cut.dimension, axes.size()), axes, cut.dimension});
      }
    }
    return false;
  }

  const Dims& sizes_;
  const Layout& to_;
  const Mesh& mesh_;
  Layout now_;
  ReshardPlan plan_;
};

}  // namespace

ReshardPlan plan_reshard(const Dims& sizes, const Layout& from, const Layout& to,
                         const Mesh& mesh) {
  // An interleaved cut that does not stay as it is changes only into, or from, the plain one.
  ReshardPlan plan;
  Layout first = from;
  for (const auto& [d, split] : from.cuts()) {
    if (split.parts == 1 || split == to.at(d)) continue;
    first.set(d, split.plain());
    plan.push_back({Kind::kRebalance, first, split.axes, d});
  }
  const auto are_new_parts = [&](const Layout::Cut& cut) {
    return cut.split.parts > 1 && cut.split != from.at(cut.dimension);
  };
  Layout last = to;
  for (const Layout::Cut& cut : to.cuts()) {
    if (are_new_parts(cut)) last.set(cut.dimension, cut.split.plain());
  }
  std::ranges::move(ReshardPlanner(sizes, first, last, mesh).run(), std::back_inserter(plan));
  for (const Layout::Cut& cut : to.cuts()) {
    if (!are_new_parts(cut)) continue;
    last.set(cut.dimension, cut.split);
    plan.push_back({Kind::kRebalance, last, cut.split.axes, cut.dimension});
  }
  return plan;
}

double reshard_traffic(const Dims& sizes, const Layout& from, const Layout& to, const Mesh& mesh) {
  if (from == to) return 0;
  double traffic = 0;
  uint32_t split_axes = from.split_axes();
  for (const ReshardStep& step : plan_reshard(sizes, from, to, mesh)) {
    const double shard = 1.0 / mesh.num_shards(AxisList::of_mask(split_axes));
    const double group = mesh.num_shards(step.axes);
    const double to_others = shard * (group - 1) / group;
    if (step.kind == Kind::kAllGather) traffic += shard * (group - 1);
    if (step.kind == Kind::kAllReduce) traffic += 2 * to_others;
    if (step.kind == Kind::kReduceScatter || step.kind == Kind::kAllToAll) traffic += to_others;
    if (step.kind == Kind::kPermute) traffic += shard;
    if (step.kind == Kind::kRebalance) traffic += shard / 4;
    split_axes = step.result.split_axes();
  }
  return traffic;
}

}  // namespace graphshard
