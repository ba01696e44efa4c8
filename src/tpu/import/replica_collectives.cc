#include "tpu/import/replica_collectives.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "analysis/program.h"
#include "backend/tensorflow/replica_group.h"
#include "ir/diagnostics.h"
#include "ir/internal_ops.h"
#include "passes/rewiring.h"
#include "sharding/mesh.h"
#include "tpu/import/flat_shards.h"
#include "tpu/import/sources.h"
#include "tpu/import/tiling.h"

namespace graphshard {
namespace {

void check_groups(const Node& collective, const ReplicaGroups& groups, int replicas) {
  const bool is_permutation = collective.is("CollectivePermute");
  std::vector<int> times_named(replicas);
  for (const std::vector<int>& group : groups) {
    if (is_permutation && group.size() != 2) fail_at(collective, "it needs pairs of replicas");
    if (collective.is("AllToAll") &&
        std::ssize(group) != collective.attr("split_count").integer()) {
      fail_at(collective, "its split_count is not the size of its groups, {}", group.size());
    }
    for (size_t i = 0; i < group.size(); ++i) {
      if (group[i] < 0 || group[i] >= replicas) {
        fail_at(collective, "it names replica {}, but there are {}", group[i], replicas);
      }
      if ((!is_permutation || i == 1) && ++times_named[group[i]] > 1) {
        fail_at(collective, "it names replica {} twice", group[i]);
      }
    }
  }
  const auto missing = std::find(times_named.begin(), times_named.end(), 0);
  if (!is_permutation && missing != times_named.end()) {
    fail_at(collective, "replica {} is in none of its groups", missing - times_named.begin());
  }
}

// `pairs[:, ::-1]`, with which the gradient of a permutation sends each value back.
bool reverses_rows(const Node& node, const std::function<Value(Value)>& source_of) {
  if (!node.is("StridedSlice")) return false;
  const Node& strides = *source_of(node.input(3)).node;
  const auto mask = [&](std::string_view key) { return node.attr(key).integer(); };
  return strides.is("Const") && strides.attr("value").tensor().shape().num_elements() == 2 &&
         strides.attr("value").tensor().integers() == std::vector<int64_t>{1, -1} &&
         mask("begin_mask") == 3 && mask("end_mask") == 3 &&
         (mask("ellipsis_mask") | mask("new_axis_mask") | mask("shrink_axis_mask")) == 0;
}

bool is_mean(const Node& collective) { return collective.attr("reduce_op").string() == "Mean"; }

Reduction reduction_asked_by(const Node& collective) {
  // For numbers, and for bools.
  static const std::map<std::string_view, std::pair<Reduction, Reduction>> kReductions = {
      {"Add", {Reduction::kAdd, Reduction::kAny}},
      {"Mul", {Reduction::kMul, Reduction::kAll}},
      {"Min", {Reduction::kMin, Reduction::kAll}},
      {"Max", {Reduction::kMax, Reduction::kAny}}};
  const std::string_view kind = collective.attr("reduce_op").string();
  const auto known = kReductions.find(kind.empty() || is_mean(collective) ? "Add" : kind);
  if (known == kReductions.end()) fail_at(collective, "the reduction '{}' is unknown", kind);
  return collective.input(0).type() == DataType::kBool ? known->second.second : known->second.first;
}

Value finish_mean(Builder& b, const Node& collective, Value total, int64_t terms) {
  if (!is_mean(collective)) return total;
  return b.op(is_integer(total.type()) ? "TruncateDiv" : "RealDiv",
              {total, b.number(static_cast<double>(terms), total.type())});
}

// Along which it scatters its operand.
int64_t scattered_dimension(const Node& collective) {
  return collective.is("AllToAll") ? collective.attr("split_dimension").integer()
                                   : constant_input(collective, 2, "scatter dimension");
}

class LocalCollective {
 public:
  LocalCollective(Node& node, const ClusterDevices& devices)
      : node_(node), devices_(devices), b_(node.graph(), node.name()) {
    b_.set_origin(node.origin());
  }

  Value build() {
    if (is_replica_id(node_)) return replica();
    const Value x = node_.input(0);
    if (node_.is("CollectivePermute")) return permute(x);
    const ReplicaGroups groups = groups_of(node_, devices_.mesh());
    int64_t size = std::ssize(groups[0]);
    const auto emit = [&](std::string_view op, const std::vector<Value>& operands) {
      if (size == 1) return operands[0];
      const Value result = collective(op, operands);
      set_groups(*result.node, devices_.replica_axis(), groups);
      return result;
    };
    if (node_.is(kReplicaScatterOp) || node_.is(kReplicaGatherOp)) {
      const FlatShards shards(node_.attr("shape").shape(), devices_.replicas());
      if (node_.is(kReplicaGatherOp)) return shards.join(b_, {emit(kAllGatherOp, {x})});
      return emit(kReduceScatterOp, {in_a_row(b_, x), shards.lengths(b_)});
    }
    if (node_.is("AllToAll")) return emit(kAllToAllOp, {x, even_sizes(x, size)});
    Value total = node_.is("XlaReduceScatter") ? emit(kReduceScatterOp, {x, even_sizes(x, size)})
                                               : emit(kAllReduceOp, {x});
    if (node_.attr("mode").string() == "CrossReplicaAndPartition" && is_manual(node_)) {
      total = collective(kAllReduceOp, {total});
      total.node->set_attr("axes", attr::integers(devices_.core_axes().to_vector()));
      size *= devices_.cores();
    }
    return finish_mean(b_, node_, total, size);
  }

 private:
  EncodedAttr replica_axis() const { return attr::integers(devices_.replica_axis().to_vector()); }

  Value replica() {
    if (devices_.replicas() == 1) return b_.integer(0);
    const NewAttrs attrs = {{"axes", replica_axis()}, {"T", attr::type(DataType::kInt64)}};
    return b_.cast(b_.op(kShardIndexOp, {}, attrs), DataType::kInt32);
  }

  Value collective(std::string_view op, const std::vector<Value>& operands) {
    const int64_t elements =
        std::clamp<int64_t>(known_shape(node_.input(0)).num_elements(), 0, INT32_MAX);
    return b_.op(op, operands,
                 {{"reduction", attr::integer(static_cast<int>(reduction_asked_by(node_)))},
                  {"dimension", attr::integer(node_.attr("dimension").integer())},
                  {"joined_dimension", attr::integer(node_.attr("concat_dimension").integer())},
                  {kBytesAttr, attr::integer(elements * byte_size(operands[0].type()))}});
  }

  // They do not add up to a size that `count` does not divide, which is then an error.
  Value even_sizes(Value x, int64_t count) {
    const Value shape = b_.op("Shape", {x}, {{"out_type", attr::type(DataType::kInt64)}});
    const Value dimension =
        b_.op("FloorMod", {b_.integer(node_.attr("dimension").integer()), b_.op("Rank", {x})});
    const Value size = b_.op("GatherV2", {shape, dimension, b_.integer(0)});
    return b_.op("Fill", {b_.integers({count}),
                          b_.op("FloorDiv", {size, b_.integer(count, DataType::kInt64)})});
  }

  // A replica that is no target gets zeros.
  Value permute(Value x) {
    std::vector<int64_t> sources(devices_.replicas());
    std::iota(sources.begin(), sources.end(), 0);
    std::vector<int64_t> is_target(sources.size());
    for (const std::vector<int>& pair : groups_of(node_, devices_.mesh())) {
      sources[pair[1]] = pair[0];
      is_target[pair[1]] = 1;
    }
    const Value received =
        b_.op(kPermuteOp, {x}, {{"axes", replica_axis()}, {"sources", attr::integers(sources)}});
    if (!is_one_of(0, is_target)) return received;
    const Value receives = b_.op("GatherV2", {b_.integers(is_target), replica(), b_.integer(0)});
    return b_.op("SelectV2",
                 {b_.cast(receives, DataType::kBool), received, b_.op("ZerosLike", {x})});
  }

  Node& node_;
  const ClusterDevices& devices_;
  Builder b_;
};

// What replica 0 gets if all replicas give `x`.
Value collective_of_equals(Builder& b, const Node& node, Value x) {
  const bool is_permutation = node.is("CollectivePermute");
  for (const std::vector<int>& group : read_groups(node, forwarded_source, 0)) {
    const auto own = std::find(group.begin() + (is_permutation ? 1 : 0), group.end(), 0);
    if (own == group.end()) continue;
    if (is_permutation || group.size() == 1) return b.op("Identity", {x});
    const auto own_piece = [&](Value value) {
      return split_evenly(b, value, scattered_dimension(node),
                          std::ssize(group))[own - group.begin()];
    };
    if (node.is("AllToAll"))
      return concatenate(b, std::vector(group.size(), own_piece(x)),
                         node.attr("concat_dimension").integer());
    const Value total =
        finish_mean(b, node, combine(b, std::vector(group.size(), x), reduction_asked_by(node)),
                    std::ssize(group));
    return node.is("XlaReduceScatter") ? own_piece(total) : total;
  }
  return b.op("ZerosLike", {x});
}

void replace_lone_collective(Node& node) {
  if (!node.is("CollectivePermute") && !node.has_attr(kAlikeMark)) {
    if (node.attr("split_count").integer() > 1) {
      fail_at(node, "it needs {} replicas, but is in no TPU cluster",
              node.attr("split_count").integer());
    }
    return become_identity(node, {node.input(0)});
  }
  replace_node(
      node, [&](Builder& b) { return std::vector{collective_of_equals(b, node, node.input(0))}; });
}

}  // namespace

bool is_replica_collective(const Node& node) {
  return node.is("CrossReplicaSum") || node.is("AllToAll") || node.is("CollectivePermute") ||
         node.is("XlaAllReduce") || node.is("XlaReduceScatter") || node.is(kReplicaScatterOp) ||
         node.is(kReplicaGatherOp);
}

void register_shard_collectives(Module& module) {
  for (const std::string_view op : {kReplicaScatterOp, kReplicaGatherOp})
    register_op(module, op, {"tensor:T", "groups:Tgroups"}, "output:T");
}

ReplicaGroups read_groups(const Node& collective, const std::function<Value(Value)>& source_of,
                          int replicas) {
  Value source = source_of(collective.input(1));
  bool is_reversed = false;
  for (; reverses_rows(*source.node, source_of); is_reversed = !is_reversed)
    source = source_of(source.node->input(0));
  if (!source.node->is("Const")) fail_at(collective, "its replica groups must be a constant");
  const TensorView tensor = source.node->attr("value").tensor();
  const StaticShape shape = tensor.shape();
  ReplicaGroups groups;
  if (shape.num_elements() == 0) {
    if (collective.is("CollectivePermute")) return groups;
    // To XLA, no groups mean one of all.
    groups.emplace_back(std::max(replicas, 1));
    std::iota(groups[0].begin(), groups[0].end(), 0);
  } else if (!shape.is_fully_known() || shape.dims->size() != 2 ||
             shape.num_elements() > int64_t{2} * Mesh::kMostDevices) {
    fail_at(collective, "its replica groups cannot have the shape {}", shape.to_string());
  } else {
    const std::vector<int64_t> all = tensor.integers();
    for (auto row = all.begin(); row != all.end(); row += (*shape.dims)[1]) {
      groups.emplace_back(row, row + (*shape.dims)[1]);
      if (is_reversed) std::reverse(groups.back().begin(), groups.back().end());
    }
  }
  if (replicas == 0) {
    replicas = collective.is("CollectivePermute")
                   ? Mesh::kMostDevices
                   : static_cast<int>(groups.size() * groups[0].size());
  }
  check_groups(collective, groups, replicas);
  return groups;
}

void note_replica_groups(Node& collective, const std::function<Value(Value)>& source_of,
                         int replicas) {
  set_groups(collective, {}, read_groups(collective, source_of, replicas));
  if (collective.is("AllToAll") || collective.is("XlaReduceScatter"))
    collective.set_attr("dimension", attr::integer(scattered_dimension(collective)));
}

void make_local_collective(Node& node, const ClusterDevices& devices) {
  become_identity(node, {LocalCollective(node, devices).build()});
}

void replace_lone_collectives(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (is_replica_id(*node)) become_constant(*node, encode_integers(DataType::kInt32, {}, {}));
    if (is_replica_collective(*node)) replace_lone_collective(*node);
  }
}

}  // namespace graphshard
