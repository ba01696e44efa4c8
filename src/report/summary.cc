#include "report/summary.h"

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

}  // namespace

std::string_view collective_kind(std::string_view op) {
  if (op == kAllReduceOp) return "all-reduce";
  if (op == kAllGatherOp) return "all-gather";
  if (op == kReduceScatterOp) return "reduce-scatter";
  return op == kAllToAllOp ? "all-to-all" : "permute";
}

void summarize_program(const LocalProgram& program, const Target& target, ShardSummary& summary) {
  const Mesh& mesh = target.mesh;
  summary.mesh = mesh.to_string();
  const std::vector<int64_t> held = variable_bytes_by_device(program, mesh);
  for (size_t device = 0; device < held.size(); ++device)
    summary.devices.push_back({target.devices[device], held[device]});
  for (const auto& [variable, layout, devices] : program.variables) {
    const int64_t bytes = whole_bytes(variable);
    summary.variable_bytes += bytes;
    summary.variables.push_back({variable.name, variable.shape.to_string(), layout.to_string(mesh),
                                 bytes, units_of(layout), variable.is_opaque});
  }
  for (const ReplicatedOp& op : program.replicated_ops) {
    summary.whole_ops.push_back({std::string(op.origin.node), std::string(op.op), op.reason,
                                 capped_bytes(op.gathered_bytes)});
  }
  std::ranges::stable_sort(summary.whole_ops, std::greater(),
                           &ShardSummary::WholeOp::gathered_bytes);
}

std::vector<EmittedCollective> collectives_in(const Estimate& estimate) {
  return mapped(estimate.collectives, [](const Estimate::Collective& each) {
    return EmittedCollective{each.op, each.axes, each.bytes, each.origins};
  });
}

void summarize_collectives(const std::string& signature,
                           const std::vector<EmittedCollective>& collectives, const Mesh& mesh,
                           ShardSummary& summary) {
  std::map<std::pair<std::string_view, uint32_t>, ShardSummary::Exchanges> groups;
  for (const EmittedCollective& collective : collectives) {
    ShardSummary::Exchanges& group = groups[{collective.op, collective.axes.key()}];
    if (group.count++ == 0) {
      group.signature = signature;
      group.kind = collective_kind(collective.op);
      for (const int64_t axis : collective.axes.to_vector())
        group.axes.push_back(mesh.axes()[axis].name);
    }
    group.bytes = capped_bytes(static_cast<double>(group.bytes) + collective.bytes);
  }
  for (auto& [key, group] : groups) summary.exchanges.push_back(std::move(group));
}

void summarize_estimate(const std::string& signature, const Estimate& estimate,
                        const Hardware& hardware, ShardSummary& summary) {
  int64_t most = 0;
  for (size_t device = 0; device < summary.devices.size(); ++device) {
    const int64_t bytes = capped_bytes(estimate.peak_bytes[device]);
    summary.devices[device].peak_bytes = std::max(summary.devices[device].peak_bytes, bytes);
    most = std::max(most, bytes);
  }
  summary.hardware = hardware.name;
  summary.estimates.push_back(
      {signature, estimate.compute_seconds, estimate.collective_seconds, most, estimate.seconds()});
  if (hardware.memory > 0 && static_cast<double>(most) > hardware.memory) {
    summary.notes.push_back(fmt::format("'{}' is expected to need {} on a device, and {} has {}",
                                        signature, format_bytes(static_cast<double>(most)),
                                        hardware.name, format_bytes(hardware.memory)));
  }
}

}  // namespace graphshard
