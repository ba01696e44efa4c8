// How tensors that one place holds whole reach devices that do not share its memory.
#include "backend/tensorflow/region_emitter.h"
#include "local/host_work.h"

namespace graphshard {

// Devices that hold the same shards share one call.
std::vector<Node*> RegionEmitter::emit_at_source(const Segment& segment) {
  Function& function = emitter_.segments_.function_for(segment, false);
  // An operand is a tensor, or else the number of a shard.
  using Operands = std::vector<std::pair<Value, int>>;
  const std::vector<int> devices = running(*segment.nodes[0]);
  std::vector<Operands> operands(target_.num_devices());
  for (const Value input : segment.inputs) {
    const bool is_index = input.node->is(kShardIndexOp);
    const PerDevice values = is_index ? PerDevice(operands.size()) : values_of(input);
    for (const int device : devices) {
      operands[device].emplace_back(
          values[device], is_index ? target_.mesh.shard_of(device, axes_of(*input.node)) : 0);
    }
  }
  Builder source = segment.nodes[0]->has_attr(kOnFirstGpuAttr) ? on(0) : builder_;
  absl::flat_hash_map<Operands, Node*> calls;
  std::vector<Node*> by_device(operands.size());
  for (const int device : devices) {
    const Operands& own = operands[device];
    Node*& call = calls[own];
    if (call == nullptr) {
      std::vector<Value> inputs;
      for (const auto& [tensor, shard] : own)
        inputs.push_back(tensor ? tensor : builder_.integer(shard, DataType::kInt64));
      call = emitter_.library_.call(source, function, inputs);
    }
    by_device[device] = call;
  }
  return define_results(segment, std::move(by_device));
}

// TensorFlow sends a tensor once for each device that reads it. Through a relay, it crosses to
// another host just once.
void RegionEmitter::deliver(PerDevice& values) {
  if (target_.is_one_site()) return;
  absl::flat_hash_map<std::pair<Value, std::string_view>, std::vector<int>> readers;
  for (const int device : team_) {
    if (!values[device] || values[device].type() == DataType::kResource ||
        target_.hosts[device] == target_.host)
      continue;
    const std::string_view source = values[device].node->device();
    if (source == target_.host || (target_.has_gpus && source == target_.devices[0]))
      readers[{values[device], target_.hosts[device]}].push_back(device);
  }
  for (int device = 0; device < target_.num_devices(); ++device) {
    const auto same = readers.find({values[device], target_.hosts[device]});
    if (same == readers.end() || same->second.size() == 1) continue;
    Value& relay = relays_[{values[device], same->second[0]}];
    if (!relay) relay = builder_.on(target_.hosts[device]).op("Identity", {values[device]});
    values[device] = relay;
  }
}

}  // namespace graphshard
