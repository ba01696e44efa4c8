#include "cost/cost_model.h"

#include <cmath>

#include "ir/internal_ops.h"
#include "target/copy_levels.h"

namespace graphshard {
namespace {

std::vector<int> host_numbers(const Target& target) {
  std::map<std::string_view, int> numbers;
  return mapped(target.hosts, [&](std::string_view host) {
    return numbers.try_emplace(host, numbers.size()).first->second;
  });
}

// Numbers the hosts from 0, with at most `most` devices on each.
std::vector<int> limit_hosts(const std::vector<int>& processes, int most) {
  std::map<int, int> counts;
  std::map<std::pair<int, int>, int> numbers;
  return mapped(processes, [&](int process) {
    const int part = most > 0 ? counts[process]++ / most : 0;
    return numbers.try_emplace({process, part}, numbers.size()).first->second;
  });
}

// What one of `members` sends when they communicate without shared memory, as a multiple of what it
// gives. A sum is a reduce-scatter and then an all-gather.
double sent_share(ReshardStep::Kind kind, double members) {
  if (kind == ReshardStep::Kind::kAllGather) return members - 1;
  const double to_others = (members - 1) / members;
  return kind == ReshardStep::Kind::kAllReduce ? 2 * to_others : to_others;
}

// The same for bytes read and written in one memory, where all cores work on one result.
double touched_share(ReshardStep::Kind kind, double members) {
  if (kind == ReshardStep::Kind::kAllGather) return 2;
  return kind == ReshardStep::Kind::kAllToAll ? 4 : 1 + 1 / members;
}

}  // namespace

ReshardStep::Kind kind_of_collective(const Node& node) {
  using Kind = ReshardStep::Kind;
  if (node.is(kAllReduceOp)) return Kind::kAllReduce;
  if (node.is(kAllGatherOp)) return Kind::kAllGather;
  if (node.is(kReduceScatterOp)) return Kind::kReduceScatter;
  return node.is(kAllToAllOp) ? Kind::kAllToAll : Kind::kPermute;
}

CostModel::CostModel(Hardware hardware, const Mesh& mesh, const std::vector<int>& hosts,
                     bool uses_collective_ops)
    : hardware_(std::move(hardware)), mesh_(mesh), uses_collective_ops_(uses_collective_ops) {
  std::vector<int> processes = hosts;
  processes.resize(mesh.num_devices());
  hosts_ = limit_hosts(processes, hardware_.devices_per_host);
  for (uint32_t mask = 0; mask < 1U << mesh.axes().size(); ++mask)
    groups_.push_back(group_along(AxisList::of_mask(mask)));
}

CostModel::CostModel(Hardware hardware, const Target& target)
    : CostModel(std::move(hardware), target.mesh, host_numbers(target),
                target.uses_collective_ops) {}

CostModel::Group CostModel::group_along(AxisList axes) const {
  const int devices = mesh_.num_shards(axes);
  int most_hosts = 1;
  std::vector<int> last_seen_in(hosts_.size(), -1);
  for (int first = 0; first < mesh_.num_devices(); ++first) {
    if (mesh_.shard_of(first, axes) != 0) continue;
    int count = 0;
    for (int place = 0; place < devices; ++place) {
      const int host = hosts_[mesh_.neighbour(first, axes, place)];
      if (std::exchange(last_seen_in[host], first) != first) ++count;
    }
    most_hosts = std::max(most_hosts, count);
  }
  Group group{static_cast<double>(devices), static_cast<double>(most_hosts)};
  const double near_steps = std::log2(group.devices / group.hosts);
  group.latency =
      hardware_.within_host.latency * (hardware_.is_cpu ? std::min(near_steps, 1.0) : near_steps) +
      hardware_.between_hosts.latency * std::log2(group.hosts);
  for (const int size : copy_levels(devices, devices / most_hosts)) group.peers += size - 1;
  return group;
}

double CostModel::sharers(AxisList axes) const {
  const Group& group = groups_[axes.mask()];
  return hardware_.is_cpu ? group.devices / group.hosts : 1;
}

// Collectives go in levels, so a tensor reaches each host once, and a host's devices share that
// work.
CostModel::CollectiveCost CostModel::collective(ReshardStep::Kind kind, AxisList axes,
                                                double bytes) const {
  using Kind = ReshardStep::Kind;
  const Group& group = groups_[axes.mask()];
  if (group.devices == 1 || kind == Kind::kSlice || kind == Kind::kMakePartial) return {};
  const double near = group.devices / group.hosts;
  // Multiples of `bytes` that one device moves over each link.
  double within = hardware_.is_cpu ? touched_share(kind, near) : sent_share(kind, near);
  double between = sent_share(kind, group.hosts);
  if (kind == Kind::kAllGather) within *= group.hosts;
  if (kind == Kind::kAllReduce || kind == Kind::kReduceScatter) between /= near;
  const bool only_moves = kind == Kind::kPermute || kind == Kind::kRebalance;
  if (only_moves) {
    // Moving the bounds moves a part of each shard.
    const double moved = kind == Kind::kPermute ? 1 : 0.25;
    between = group.hosts > 1 ? moved : 0;
    within = group.hosts > 1 || hardware_.is_cpu ? 0 : moved;
  }
  CollectiveCost cost{group.latency, bytes * (within / hardware_.within_host.bandwidth +
                                              between / hardware_.between_hosts.bandwidth)};
  if (hardware_.is_cpu) return cost;
  const double copies = only_moves ? 1 : group.peers * (kind == Kind::kAllReduce ? 2 : 1);
  cost.latency += uses_collective_ops_ && !only_moves ? hardware_.collective_op_overhead
                                                      : copies * hardware_.copy_overhead;
  // A bucket is read and written once on its way in, and once on its way out.
  const double whole = bytes * (kind == Kind::kAllGather ? group.devices : 1);
  if (!only_moves) cost.transfer += 4 * whole / hardware_.memory_bandwidth;
  return cost;
}

CostModel::CollectiveCost CostModel::transfer(DeviceSet from, DeviceSet to, double bytes) const {
  bool crosses_hosts = false;
  const bool may_cross = groups_[from.axes.mask()].hosts > 1;
  for (int device = 0; may_cross && !crosses_hosts && device < mesh_.num_devices(); ++device) {
    crosses_hosts = to.contains(mesh_, device) &&
                    hosts_[device] != hosts_[mesh_.neighbour(device, from.axes, from.place)];
  }
  const Hardware::Link& link = crosses_hosts ? hardware_.between_hosts : hardware_.within_host;
  if (hardware_.is_cpu) return {link.latency, crosses_hosts ? bytes / link.bandwidth : 0};
  return {link.latency + hardware_.copy_overhead, bytes / link.bandwidth};
}

CostModel::CollectiveCost CostModel::reshard(const Dims& sizes, double bytes, const Layout& from,
                                             const Layout& to) const {
  if (from == to) return {};
  const auto shard_bytes = [&](const Layout& layout) {
    double share = 1;
    for (const auto& [d, split] : layout.cuts()) {
      const int shards = mesh_.num_shards(split.axes);
      share *= sizes[d].is_static() && split.unit.is_static()
                   ? largest_share(static_cast<double>(sizes[d].scale),
                                   static_cast<double>(split.unit.scale), shards)
                   : 1.0 / shards;
    }
    return bytes * share;
  };
  CollectiveCost total;
  const Layout* now = &from;
  const ReshardPlan plan = plan_reshard(sizes, from, to, mesh_);
  for (const ReshardStep& step : plan) {
    const AxisList axes = step.kind == ReshardStep::Kind::kPermute
                              ? AxisList::of_mask(now->split_axes() | step.result.split_axes())
                              : step.axes;
    const CollectiveCost cost = collective(step.kind, axes, shard_bytes(*now));
    total.latency += cost.latency;
    total.transfer += cost.transfer;
    if (step.kind == ReshardStep::Kind::kSlice)
      total.transfer += 2 * shard_bytes(step.result) / hardware_.memory_bandwidth;
    now = &step.result;
  }
  return total;
}

}  // namespace graphshard
