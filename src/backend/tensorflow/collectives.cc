#include "backend/tensorflow/collectives.h"

#include "backend/tensorflow/collective_ops.h"
#include "local/devices.h"

namespace graphshard {
namespace {

std::vector<Value> cut(Builder& b, const Node& node, Value tensor, Value sizes, size_t count) {
  return cut(b, tensor, sizes, node.attr("dimension").integer(), count);
}

// Buckets take more copies within a device, which CPUs make too slowly to gain by them.
bool copies_buckets(const Target& target) { return target.has_gpus; }

// A call keeps its arguments. Outside one, a sum within a process is written over one of its terms.
bool is_summed_in_place(const Node& node, const Target& target) {
  constexpr int64_t kFewestBytes = 256 << 10;
  return (node.is(kAllReduceOp) || node.is(kReduceScatterOp)) &&
         node.attr(kBytesAttr).integer() >= kFewestBytes && target.is_one_site();
}

// The devices that take part in one collective together.
class Group {
 public:
  Group(std::span<Node* const> nodes, const std::vector<std::vector<PerDevice>>& operands,
        std::vector<int> devices, const Target& target, std::vector<PerDevice>& results)
      : nodes_(nodes),
        operands_(operands),
        devices_(std::move(devices)),
        target_(target),
        results_(results) {}

  void emit_in_bucket(FunctionLibrary& library, Builder& builder, CollectiveOps* collective_ops) {
    const ReplicaGroup group(nodes_, operands_, devices_, target_, library, builder);
    const bool as_ops = collective_ops != nullptr && CollectiveOps::can_do(group);
    if (!as_ops && !copies_buckets(target_)) return emit(library, builder);
    const Bucket bucket(group);
    take(as_ops ? collective_ops->emit(group, bucket)
                : exchange_by_copies(group, bucket.exchange()));
  }

  void emit(FunctionLibrary& library, Builder& builder) {
    const auto is_elsewhere = [&](int device) {
      return target_.sites[device] != target_.sites[devices_[0]];
    };
    if (std::ranges::any_of(devices_, is_elsewhere)) {
      return take(collective_between_sites(
          ReplicaGroup(nodes_, operands_, devices_, target_, library, builder)));
    }
    if (nodes_[0]->is(kAllToAllOp)) return all_to_all(builder);
    // Devices of one process share memory, so one of them does the work and the others just read.
    Builder first = builder.on(target_.devices[devices_[0]]);
    std::vector<Value> inputs;
    for (const std::vector<PerDevice>& operand : operands_) {
      for (const int device : devices_) inputs.push_back(operand[0][device]);
      if (operand.size() > 1) inputs.push_back(operand[1][devices_[0]]);
    }
    const std::vector<Value> outputs = nodes_.size() == 1
                                           ? merge_all(first, inputs)
                                           : library.call(first, fused(library), inputs)->outputs();
    const size_t each = outputs.size() / nodes_.size();
    for (size_t i = 0; i < nodes_.size(); ++i) {
      for (size_t place = 0; place < devices_.size(); ++place) {
        results_[i][devices_[place]] = outputs[i * each + place % each];
      }
    }
  }

 private:
  void take(const std::vector<Bundle>& bundles) {
    for (size_t place = 0; place < devices_.size(); ++place) {
      for (size_t i = 0; i < nodes_.size(); ++i) results_[i][devices_[place]] = bundles[place][i];
    }
  }

  std::vector<Value> merge_all(Builder& b, std::span<const Value> inputs) const {
    std::vector<Value> outputs;
    for (const Node* node : nodes_) {
      const std::vector<Value> terms(inputs.begin(), inputs.begin() + std::ssize(devices_));
      const Value merged = node->is(kAllGatherOp)
                               ? concatenate(b, terms, node->attr("dimension").integer())
                               : combine(b, terms, reduction_of(*node));
      inputs = inputs.subspan(terms.size());
      if (!node->is(kReduceScatterOp)) {
        outputs.push_back(merged);
        continue;
      }
      for (const Value piece : cut(b, *node, merged, inputs[0], terms.size()))
        outputs.push_back(piece);
      inputs = inputs.subspan(1);
    }
    return outputs;
  }

  // One call for many tensors keeps the top level small, and copies none of them into a buffer.
  Function& fused(FunctionLibrary& library) const {
    std::vector<int64_t> form = {std::ssize(devices_)};
    for (const Node* node : nodes_) {
      form.insert(form.end(),
                  {static_cast<int>(node->input(0).type()), node->attr("reduction").integer(),
                   node->attr("dimension").integer()});
    }
    const std::string key = std::string(nodes_[0]->op()) + attr::integers(form).bytes;
    return library.shared(key, "exchange", [&](Function& f) {
      std::vector<Value> inputs;
      for (const Node* node : nodes_) {
        for (size_t i = 0; i < devices_.size(); ++i)
          inputs.push_back(add_input(f, node->input(0).type()));
        if (node->num_inputs() > 1) inputs.push_back(add_input(f, node->input(1).type()));
      }
      Builder inner(f.body());
      for (const Value output : merge_all(inner, inputs)) add_output(f, output);
    });
  }

  void all_to_all(Builder& builder) {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      std::vector<std::vector<Value>> received(devices_.size());
      for (const int device : devices_) {
        Builder sender = builder.on(target_.devices[device]);
        const std::vector<Value> pieces = cut(sender, *nodes_[i], operands_[i][0][device],
                                              operands_[i][1][device], devices_.size());
        for (size_t place = 0; place < pieces.size(); ++place)
          received[place].push_back(pieces[place]);
      }
      for (size_t place = 0; place < devices_.size(); ++place) {
        Builder receiver = builder.on(target_.devices[devices_[place]]);
        results_[i][devices_[place]] =
            concatenate(receiver, received[place], nodes_[i]->attr("joined_dimension").integer());
      }
    }
  }

  std::span<Node* const> nodes_;
  const std::vector<std::vector<PerDevice>>& operands_;
  std::vector<int> devices_;
  const Target& target_;
  std::vector<PerDevice>& results_;
};

// TensorFlow itself sends a tensor to the device that reads it.
PerDevice moved(const Node& node, const PerDevice& operand, const Mesh& mesh) {
  const AxisList axes = axes_of(node);
  const std::vector<int64_t> sources =
      node.is(kPermuteOp) ? node.attr("sources").integers()
                          : std::vector(mesh.num_shards(axes), node.attr("source").integer());
  PerDevice result(operand.size());
  for (int device = 0; device < mesh.num_devices(); ++device) {
    const auto source = static_cast<int>(sources[mesh.shard_of(device, axes)]);
    result[device] = operand[mesh.neighbour(device, axes, source)];
  }
  return result;
}

// The devices of each replica group, by place.
std::vector<std::vector<int>> groups_within(const Node& node, const std::vector<int>& team,
                                            const Mesh& mesh) {
  const AxisList axes = axes_of(node);
  const ReplicaGroups groups = groups_of(node, mesh);
  const DeviceSet set = devices_of(node);
  std::vector<std::vector<int>> all;
  for (int first = 0; first < mesh.num_devices(); ++first) {
    if (mesh.shard_of(first, axes) != 0 || !set.contains(mesh, first)) continue;
    for (const std::vector<int>& places : groups) {
      std::vector<int> devices =
          mapped(places, [&](int place) { return mesh.neighbour(first, axes, place); });
      if (is_one_of(devices[0], team)) all.push_back(std::move(devices));
    }
  }
  return all;
}

}  // namespace

std::vector<PerDevice> emit_collectives(std::span<Node* const> nodes,
                                        const std::vector<std::vector<PerDevice>>& operands,
                                        const std::vector<int>& team, const Target& target,
                                        FunctionLibrary& library, Builder& builder,
                                        CollectiveOps* collective_ops) {
  const Mesh& mesh = target.mesh;
  std::vector<PerDevice> results(nodes.size());
  if (nodes[0]->is(kPermuteOp) || nodes[0]->is(kSendRecvOp)) {
    for (size_t i = 0; i < nodes.size(); ++i) results[i] = moved(*nodes[i], operands[i][0], mesh);
    return results;
  }
  const std::vector<std::vector<int>> groups = groups_within(*nodes[0], team, mesh);
  const auto emit_part = [&](const std::vector<size_t>& part, bool is_bucket) {
    const auto own_nodes = mapped(part, [&](size_t i) { return nodes[i]; });
    const auto own_operands = mapped(part, [&](size_t i) { return operands[i]; });
    std::vector<PerDevice> own_results(part.size(), PerDevice(mesh.num_devices()));
    for (const std::vector<int>& devices : groups) {
      Group group(own_nodes, own_operands, devices, target, own_results);
      is_bucket&& devices.size() > 1 ? group.emit_in_bucket(library, builder, collective_ops)
                                     : group.emit(library, builder);
    }
    for (size_t k = 0; k < part.size(); ++k) results[part[k]] = std::move(own_results[k]);
  };
  const bool has_buckets = copies_buckets(target) || collective_ops != nullptr;
  std::vector<size_t> packed;
  std::vector<size_t> loose;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!has_buckets && is_summed_in_place(*nodes[i], target)) {
      emit_part({i}, false);
    } else {
      (has_buckets && Bucket::can_hold(*nodes[i]) ? packed : loose).push_back(i);
    }
  }
  for (const std::vector<size_t>& part : Bucket::fill(nodes, packed, group_size(*nodes[0], mesh)))
    emit_part(part, true);
  if (!loose.empty()) emit_part(loose, false);
  return results;
}

}  // namespace graphshard
