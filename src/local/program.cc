#include "local/program.h"

#include "support/memo.h"

namespace graphshard {
namespace {

int64_t bytes_of_shape(const StaticShape& shape, DataType type) {
  return std::min(std::max<int64_t>(shape.num_elements(), 0), INT64_MAX >> 24) * byte_size(type);
}

}  // namespace

bool is_collective(const Node& node) {
  return node.op().starts_with('_') &&
         (node.is(kAllReduceOp) || node.is(kAllGatherOp) || node.is(kReduceScatterOp) ||
          node.is(kAllToAllOp) || node.is(kPermuteOp) || node.is(kSendRecvOp));
}

std::optional<double> LocalProgram::bytes_of(Value value) const {
  const auto found = shapes.find(value);
  if (found == shapes.end()) return std::nullopt;
  double bytes = element_bytes(value.type());
  for (const int64_t size : found->second)
    bytes = std::min(kMostBytes, bytes * static_cast<double>(size));
  return bytes;
}

void LocalProgram::give_shape(Value value, Value like) {
  if (const auto found = shapes.find(like); found != shapes.end())
    shapes.insert_or_assign(value, LocalShape(found->second));
}

std::vector<Function*> regions_in(const LocalProgram& program) {
  std::vector<Function*> all;
  for (const Entry& entry : program.entries) {
    all.push_back(entry.function);
    for (size_t next = all.size() - 1; next < all.size(); ++next) {
      for (const Node* node : all[next]->body().nodes()) {
        for (Function* region : regions_of(*node)) all.push_back(region);
      }
    }
  }
  return all;
}

int64_t whole_bytes(const Variable& variable) {
  return bytes_of_shape(variable.shape, variable.type);
}

int64_t bytes_on_device(const ShardedVariable& sharded, const Mesh& mesh, int device) {
  const auto& [variable, layout, devices] = sharded;
  if (variable.is_on_host || !devices.contains(mesh, device) || (variable.is_opaque && device > 0))
    return 0;
  if (layout.is_replicated() || !variable.shape.dims) return whole_bytes(variable);
  return bytes_of_shape(StaticShape::of(shard_box(*variable.shape.dims, layout, mesh, device).size),
                        variable.type);
}

int64_t bytes_on_device(const HostState& state, int device) {
  return is_one_of(device, state.holders) ? state.bytes / std::ssize(state.holders) : 0;
}

std::vector<int64_t> variable_bytes_by_device(const LocalProgram& program, const Mesh& mesh) {
  // A model's layers are alike, so there are few kinds of variable to follow to each device.
  struct Kind {
    const ShardedVariable* first;
    int64_t count;
  };
  Memo<Kind> kinds;
  for (const ShardedVariable& sharded : program.variables) {
    const auto& [variable, layout, devices] = sharded;
    kinds.start_key(variable.type, variable.is_opaque, variable.is_on_host, devices.axes.key(),
                    devices.place, variable.shape.dims.has_value(), layout.cuts().size());
    for (const auto& [d, split] : layout.cuts())
      kinds.add_to_key(d, split.axes.key(), split.unit.scale);
    for (size_t d = 0; variable.shape.dims && d < variable.shape.dims->size(); ++d)
      kinds.add_to_key((*variable.shape.dims)[d]);
    Kind* known = kinds.find();
    ++(known != nullptr ? *known : kinds.remember({&sharded, 0})).count;
  }
  std::vector<int64_t> bytes(mesh.num_devices());
  for (const Kind& kind : kinds.answers()) {
    for (int device = 0; device < mesh.num_devices(); ++device)
      bytes[device] += kind.count * bytes_on_device(*kind.first, mesh, device);
  }
  for (const HostState& state : program.host_state) {
    for (const int device : state.holders) {
      if (device < mesh.num_devices()) bytes[device] += bytes_on_device(state, device);
    }
  }
  return bytes;
}

}  // namespace graphshard
