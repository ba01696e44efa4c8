#include "report/summary.h"

#include <map>

namespace graphshard {
namespace {

std::string_view exchange_kind(std::string_view op) {
  if (op == kAllReduceOp) return "all-reduce";
  if (op == kAllGatherOp) return "all-gather";
  if (op == kReduceScatterOp) return "reduce-scatter";
  return op == kAllToAllOp ? "all-to-all" : "permute";
}

int64_t bytes_of_shape(const StaticShape& shape, DataType type) {
  return std::min(std::max<int64_t>(shape.num_elements(), 0), INT64_MAX >> 24) * byte_size(type);
}

}  // namespace

void summarize_program(const LocalProgram& program, const Target& target, ShardSummary& summary) {
  const Mesh& mesh = target.mesh;
  summary.mesh = mesh.to_string();
  for (const std::string& name : target.devices) summary.devices.push_back({name});
  for (const auto& [variable, layout] : program.variables) {
    const int64_t bytes = bytes_of_shape(variable.shape, variable.type);
    summary.variable_bytes += bytes;
    summary.variables.push_back(
        {variable.name, variable.shape.to_string(), layout.to_string(mesh), bytes});
    for (int device = 0; device < (variable.is_opaque ? 1 : mesh.num_devices()); ++device) {
      summary.devices[device].variable_bytes +=
          layout.is_whole() || !variable.shape.dims
              ? bytes
              : bytes_of_shape(
                    StaticShape::of(shard_box(*variable.shape.dims, layout, mesh, device).size),
                    variable.type);
    }
  }
  for (const WholeOp& op : program.whole_ops) {
    summary.whole_ops.push_back({std::string(op.origin.node), std::string(op.op), op.reason,
                                 static_cast<int64_t>(std::min(op.gathered_bytes, 1e18))});
  }
  std::stable_sort(
      summary.whole_ops.begin(), summary.whole_ops.end(),
      [](const auto& a, const auto& b) { return a.gathered_bytes > b.gathered_bytes; });
}

void summarize_exchanges(const std::string& signature,
                         const std::vector<EmittedExchange>& exchanges, const Mesh& mesh,
                         ShardSummary& summary) {
  std::map<std::pair<std::string_view, uint32_t>, ShardSummary::Exchanges> groups;
  for (const EmittedExchange& exchange : exchanges) {
    ShardSummary::Exchanges& group = groups[{exchange.op, exchange.axes.key()}];
    if (group.count++ == 0) {
      group.signature = signature;
      group.kind = exchange_kind(exchange.op);
      for (const int64_t axis : exchange.axes.to_vector())
        group.axes.push_back(mesh.axes()[axis].name);
    }
    group.bytes =
        static_cast<int64_t>(std::min(static_cast<double>(group.bytes) + exchange.bytes, 1e18));
  }
  for (auto& [key, group] : groups) summary.exchanges.push_back(std::move(group));
}

}  // namespace graphshard
