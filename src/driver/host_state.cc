#include "driver/host_state.h"

#include "model/checkpoint_index.h"
#include "model/packed_files.h"
#include "passes/tables.h"

namespace graphshard {
namespace {

int64_t stored_bytes(const CheckpointIndex& index, const std::string& key) {
  const CheckpointTensor* tensor = index.find(key);
  double bytes = 0;
  for (size_t i = 0; tensor != nullptr && i < tensor->ranges.size(); ++i)
    bytes += static_cast<double>(tensor->ranges[i].size);
  return static_cast<int64_t>(std::min(bytes, 1e15));
}

// Of the asset that an entry's argument names.
int64_t file_bytes(Value path, const Program& program, const Model& model,
                   std::span<const EntryPoint> entries) {
  for (size_t e = 0; e < entries.size(); ++e) {
    const int arg = place_in(program.entries[e].function->args(), *path.node);
    for (const Asset& asset : model.assets) {
      if (arg >= std::ssize(entries[e].inputs) || entries[e].inputs[arg].name != &asset.tensor)
        continue;
      std::error_code missing;
      const uintmax_t size =
          std::filesystem::file_size(assets_folder_of(model) / asset.filename, missing);
      return missing ? 0 : static_cast<int64_t>(size);
    }
  }
  return 0;
}

std::vector<int> devices_along(AxisList axes, const Mesh& mesh) {
  std::vector<int> devices;
  for (int device = 0; device < mesh.num_devices(); ++device) {
    const std::vector<int64_t> others = mesh.splitting_axes().among(~axes.mask()).to_vector();
    const auto is_first = [&](int64_t axis) {
      return mesh.coordinate(device, static_cast<int>(axis)) == 0;
    };
    if (std::ranges::all_of(others, is_first)) devices.push_back(device);
  }
  return devices;
}

}  // namespace

void place_host_state(Program& program, const Model& model, std::span<const EntryPoint> entries,
                      UserLayouts& layouts, const Mesh& mesh) {
  std::optional<CheckpointIndex> index;
  const auto bytes_in_checkpoint = [&](std::span<const std::string> keys) {
    int64_t bytes = 0;
    if (!index && !model.checkpoint.empty()) index.emplace(model.checkpoint);
    for (const std::string& key : keys) bytes += index ? stored_bytes(*index, key) : 0;
    return bytes;
  };
  for (const Table& table : find_tables(program)) {
    HostState state{table.names.back(),
                    table.constant_bytes + bytes_in_checkpoint(table.checkpoint_keys)};
    for (const Value path : table.files) state.bytes += file_bytes(path, program, model, entries);
    state.holders = devices_along(layouts.axes_for_table(table.names), mesh);
    if (state.holders.size() > 1) split_by_key(table, state.holders);
    program.host_state.push_back(std::move(state));
  }
  for (Variable& variable : program.variables) {
    if (variable.type != DataType::kString) continue;
    layouts.add_checkpoint_keys(program);
    const absl::flat_hash_set<std::string> keys(variable.names.begin(), variable.names.end());
    program.host_state.push_back(
        {variable.name, bytes_in_checkpoint(std::vector(keys.begin(), keys.end())),
         devices_along(variable.is_opaque ? AxisList() : mesh.splitting_axes(), mesh)});
    // Each device has a copy.
    program.host_state.back().bytes *= std::ssize(program.host_state.back().holders);
  }
}

}  // namespace graphshard
