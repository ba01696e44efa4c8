#pragma once

#include <optional>

#include "backend/tensorflow/collective_ops.h"
#include "backend/tensorflow/device_order.h"
#include "backend/tensorflow/emitter.h"
#include "backend/tensorflow/state_lock.h"
#include "local/devices.h"
#include "local/schedule.h"

namespace graphshard {

// Emits one function of the local program, into one graph, for a *team*: all devices, or
// those that run a loop or a conditional together.
class RegionEmitter {
 public:
  // The values that tell devices their places, by axes. They are made once in each graph.
  using ShardIndices = absl::flat_hash_map<uint32_t, PerDevice>;

  enum class Role : uint8_t { kEntry, kOutlinedEntry, kLoopBody, kBranch };

  RegionEmitter(Emitter& emitter, Function& region, Graph& into, std::string scope,
                ShardIndices& indices, Role role, std::vector<int> team);

  // With a `ticket`, the caller holds the model's mutex. Else the region takes it where it must.
  void emit(const std::vector<PerDevice>& args, Value ticket);
  PerDevice result(size_t index) { return values_of(region_.results()[index]->input(0)); }
  // The effects that a result brings about; without one, all of them.
  std::vector<Node*> effects_for(std::optional<size_t> result = {});

 private:
  Builder on(int device) const { return builder_.on(target_.devices[device]); }
  // Those of the team that are in the set, or that run the node.
  std::vector<int> members(DeviceSet set) const;
  std::vector<int> running(const Node& node) const { return members(devices_of(node)); }
  // Valid until the next call.
  const PerDevice& values_of(Value value);
  const PerDevice& shard_indices(AxisList axes);
  // `emitted` has a node for each device that runs them, or one that stands for all.
  void define_effects(std::span<Node* const> nodes, std::vector<Node*> emitted);
  // Those of the team.
  std::vector<Node*> effects_of(const Node& node) const;
  void wait_for(std::span<Node* const> earlier, Node* user) const;
  void wait_on_each_device(std::span<Node* const> earlier, const Node& local,
                           const std::vector<Node*>& users) const;

  std::vector<bool> emit_handles(const std::vector<Segment>& segments);
  // These return each device's call.
  std::vector<Node*> emit_segment(const Segment& segment, bool takes_handles);
  std::vector<Node*> define_results(const Segment& segment, std::vector<Node*> calls);
  void emit_collective(std::span<Node* const> nodes);
  // These return the node that all their work comes after.
  Node* emit_joint(Node& node, Value ticket);
  Node* emit_write_barrier(Node& barrier, Value ticket);
  Node* emit_once(Node& node);
  Node* emit_standalone(Node& node);
  // In distant_inputs.cc.
  std::vector<Node*> emit_at_source(const Segment& segment);
  void deliver(PerDevice& values);
  // In spanning_regions.cc.
  struct Span {
    Node* start;
    Node* end;
  };
  Node* emit_spanning(Node& owner, Value ticket);
  Span emit_loop(Node& loop, Value ticket);
  Span emit_conditional(Node& conditional, Value ticket);
  Value agreed_condition(const Node& owner, const PerDevice& conditions);
  void gate_new_nodes(size_t first_id, Node* gate);

  Emitter& emitter_;
  const Target& target_;
  Function& region_;
  std::string scope_;
  Builder builder_;
  ShardIndices& indices_;
  Role role_;
  std::vector<int> team_;
  ResultNeeds needs_;
  std::vector<StateLock::Release> releases_;
  absl::flat_hash_map<Value, PerDevice> values_;
  std::vector<std::vector<Node*>> effects_;
  absl::flat_hash_map<const Node*, size_t> effect_numbers_;
  // By the value, and the first device that reads it on another host.
  absl::flat_hash_map<std::pair<Value, int>, Value> relays_;
  absl::flat_hash_map<std::pair<Value, int>, Value> device_constants_;
  std::optional<CollectiveOps> collective_ops_;
  std::optional<DeviceOrder> order_;
};

}  // namespace graphshard
