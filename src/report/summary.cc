#include "report/summary.h"

#include "local/effects.h"
#include "report/tensor_table.h"
#include "support/text.h"

namespace graphshard {
namespace {

int64_t capped_bytes(double bytes) { return static_cast<int64_t>(std::min(bytes, 1e18)); }

std::vector<int64_t> units_of(const Layout& layout) {
  std::vector<int64_t> units;
  for (const auto& [dimension, split] : layout.cuts()) {
    if (split.unit.scale == 1) continue;
    units.resize(dimension, 1);
    units.push_back(split.unit.scale);
  }
  return units;
}

std::vector<int64_t> parts_of(const Layout& layout) {
  std::vector<int64_t> parts;
  for (const auto& [dimension, split] : layout.cuts()) {
    if (split.parts == 1) continue;
    parts.resize(dimension, 1);
    parts.push_back(split.parts);
  }
  return parts;
}

// Those within the model's own loops.
absl::flat_hash_set<const Function*> repeated_regions(const LocalProgram& program) {
  absl::flat_hash_set<const Function*> repeated;
  for (Function* region : regions_in(program)) {
    for (const Node* node : region->body().nodes()) {
      if (!has_regions(*node)) continue;
      if (repeated.contains(region) || (node->is(kLoopOp) && !node->has_attr(kMicroBatchesAttr)))
        std::ranges::copy(regions_of(*node), std::inserter(repeated, repeated.end()));
    }
  }
  return repeated;
}

double share_of(double part, double whole) { return whole > 0 ? part / whole : 0; }

std::vector<ShardSummary::Estimate::Recomputed> recomputed_by_op(const Estimate& estimate) {
  using Recomputed = ShardSummary::Estimate::Recomputed;
  std::map<std::string_view, Recomputed> by_op;
  for (const Estimate::RecomputedOp& each : estimate.recomputed) {
    Recomputed& total = by_op[each.op];
    total = {std::string(each.op), total.count + 1, total.seconds + each.seconds};
  }
  std::vector<Recomputed> all = mapped(by_op, [](const auto& entry) { return entry.second; });
  std::ranges::stable_sort(all, std::greater(), &Recomputed::seconds);
  return all;
}

// The partitioner may have made several ops of it, such as a sum and a division of a mean.
std::string_view op_in_model(const Barrier& barrier, Function& global) {
  std::string_view op = barrier.op;
  any_within(global.body().nodes(), [&](const Node& node) {
    const Origin origin = node.origin();
    if (origin.node != barrier.origin.node || scoped_name(origin) != scoped_name(barrier.origin))
      return false;
    if (!has_regions(node) && !is_interface(node)) op = node.op();
    return true;
  });
  return op;
}

void summarize_step(const StepPlan& step, const Mesh& mesh, ShardSummary& summary) {
  summary.micro_batches = step.micro_batches;
  summary.recomputes = step.kept_share.has_value();
  if (!step.has_stages()) return;
  summary.pipeline = mesh.axes()[step.stage_axis].name;
  summary.interleaving = step.interleaving;
  summary.stages.resize(step.num_stages(mesh));
  for (int device = 0; device < mesh.num_devices(); ++device)
    summary.stages[mesh.coordinate(device, step.stage_axis)].devices.push_back(device);
}

}  // namespace

std::string_view collective_kind(std::string_view op) {
  if (op == kAllReduceOp) return "all-reduce";
  if (op == kAllGatherOp) return "all-gather";
  if (op == kReduceScatterOp) return "reduce-scatter";
  if (op == kSendRecvOp) return "send";
  return op == kAllToAllOp ? "all-to-all" : "permute";
}

void summarize_program(const LocalProgram& program, const Target& target, ShardSummary& summary) {
  const Mesh& mesh = target.mesh;
  summary.mesh = mesh.to_string();
  summarize_step(program.step, mesh, summary);
  const std::vector<int64_t> held = variable_bytes_by_device(program, mesh);
  for (size_t device = 0; device < held.size(); ++device)
    summary.devices.push_back({target.devices[device], held[device]});
  for (const auto& [variable, layout, devices] : program.variables) {
    const int64_t bytes = whole_bytes(variable);
    summary.variable_bytes += bytes;
    summary.variables.push_back({variable.name, variable.shape.to_string(), layout.to_string(mesh),
                                 bytes, units_of(layout), variable.is_opaque,
                                 devices.axes.empty() ? -1 : devices.place, parts_of(layout)});
  }
  for (const HostState& state : program.host_state) summary.variable_bytes += state.bytes;
}

void summarize_collectives(const std::string& signature,
                           const std::vector<EmittedCollective>& collectives,
                           const LocalProgram& program, ShardSummary& summary) {
  Estimate emitted;
  emitted.stages.resize(1);
  for (const EmittedCollective& each : collectives)
    emitted.collectives.push_back({each.op, each.axes, each.bytes, 1, 0, {}, 0, 1, each.region});
  summarize_collectives(signature, emitted, program, summary);
}

void summarize_collectives(const std::string& signature, const Estimate& estimate,
                           const LocalProgram& program, ShardSummary& summary) {
  const Mesh& mesh = program.mesh;
  struct Total {
    double bytes = 0;
    double count = 0;
  };
  struct Group {
    AxisList axes;
    std::vector<Total> by_stage;
  };
  const absl::flat_hash_set<const Function*> repeated = repeated_regions(program);
  std::map<std::tuple<bool, std::string_view, uint32_t>, Group> groups;
  for (const Estimate::Collective& each : estimate.collectives) {
    Group& group = groups[{repeated.contains(each.region), each.op, each.axes.key()}];
    group.axes = each.axes;
    group.by_stage.resize(estimate.stages.size());
    for (int stage = 0; stage < std::ssize(group.by_stage); ++stage) {
      if (each.stage != stage && each.stage != kAllStages) continue;
      group.by_stage[stage].bytes += each.bytes * each.micro_batches;
      group.by_stage[stage].count += each.micro_batches;
    }
  }
  for (const auto& [key, group] : groups) {
    const auto [bytes, count] = std::ranges::max(
        group.by_stage, {}, [](const Total& total) { return std::pair(total.bytes, total.count); });
    summary.exchanges.push_back(
        {signature, std::string(collective_kind(std::get<1>(key))),
         mapped(group.axes.to_vector(), [&](int64_t axis) { return mesh.axes()[axis].name; }),
         static_cast<int64_t>(count), capped_bytes(bytes), std::get<0>(key)});
  }
}

void summarize_barriers(const std::string& signature, const LocalProgram& program, int entry,
                        Function& global, const Estimate& estimate, ShardSummary& summary) {
  double sparable = 0;
  for (const Barrier& barrier : program.barriers) {
    if (barrier.entry != entry) continue;
    sparable += barrier.sparable_bytes;
    summary.sparable_bytes = std::max(summary.sparable_bytes, capped_bytes(sparable));
    summary.barriers.push_back({signature, scoped_name(barrier.origin),
                                std::string(op_in_model(barrier, global)),
                                capped_bytes(barrier.kept_bytes),
                                share_of(barrier.repeated_operations, estimate.operations)});
  }
  const auto is_loop = [](const Node& node) { return node.has_attr(kMicroBatchesAttr); };
  if (program.step.micro_batches > 1 &&
      !any_within(program.entries[entry].function->body().nodes(), is_loop)) {
    summary.notes.push_back(
        fmt::format("the signature '{}' runs in one piece despite --micro-batches: no op of it "
                    "works on the rows of an input",
                    signature));
  }
}

void summarize_comparison(const std::vector<ComparedPlan>& plans, const Hardware& hardware,
                          ShardSummary& summary) {
  if (plans.empty()) return;
  ShardSummary::ComparedPlan own{.name = "this plan", .mesh = summary.mesh, .flags = ""};
  const auto devices = static_cast<double>(summary.devices.size());
  double seconds_at_peak = 0;
  for (const ShardSummary::Estimate& each : summary.estimates) {
    own.seconds += summary.goal == "throughput" ? each.seconds_between_calls : each.seconds;
    own.peak_bytes = std::max(own.peak_bytes, each.peak_bytes);
    seconds_at_peak += each.share_of_peak * each.seconds * devices;
  }
  own.share_of_peak = share_of(seconds_at_peak, own.seconds * devices);
  own.fits = hardware.memory == 0 || static_cast<double>(own.peak_bytes) <= hardware.memory;
  summary.compared = {own};
  for (const ComparedPlan& plan : plans) {
    const double device_seconds = plan.seconds * Mesh::parse(plan.mesh).num_devices();
    summary.compared.push_back({plan.name, plan.mesh, plan.flags, plan.seconds,
                                capped_bytes(plan.bytes), share_of(seconds_at_peak, device_seconds),
                                plan.fits});
  }
}

void summarize_estimate(const std::string& signature, const Estimate& estimate,
                        double seconds_at_peak, const Hardware& hardware, ShardSummary& summary) {
  int64_t most = 0;
  for (size_t device = 0; device < summary.devices.size(); ++device) {
    const int64_t bytes = capped_bytes(estimate.peak_bytes[device]);
    summary.devices[device].peak_bytes = std::max(summary.devices[device].peak_bytes, bytes);
    most = std::max(most, bytes);
  }
  summary.hardware = hardware.name;
  const double device_seconds = estimate.seconds() * static_cast<double>(summary.devices.size());
  summary.estimates.push_back({.signature = signature,
                               .compute_seconds = estimate.compute_seconds,
                               .exchange_seconds = estimate.collective_seconds,
                               .peak_bytes = most,
                               .seconds = estimate.seconds(),
                               .idle_seconds = estimate.idle_seconds,
                               .recomputed_seconds = estimate.recomputed_seconds,
                               .share_of_peak = share_of(seconds_at_peak, device_seconds),
                               .recomputed = recomputed_by_op(estimate),
                               .seconds_between_calls = estimate.seconds_between_calls});
  for (size_t s = 0; s < summary.stages.size(); ++s) {
    summary.estimates.back().stages.push_back(
        {estimate.stages[s].busy_seconds(), capped_bytes(estimate.stages[s].peak_bytes)});
  }
  if (hardware.memory > 0 && static_cast<double>(most) > hardware.memory) {
    summary.notes.push_back(fmt::format("'{}' is expected to need {} on a device, and {} has {}",
                                        signature, format_bytes(static_cast<double>(most)),
                                        hardware.name, format_bytes(hardware.memory)));
  }
}

}  // namespace graphshard
