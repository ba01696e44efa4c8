#include "tpu/import/replica_program.h"

#include <absl/container/flat_hash_set.h>

#include <map>

#include "backend/tensorflow/function_library.h"
#include "ir/diagnostics.h"
#include "ir/internal_ops.h"
#include "ops/traits.h"
#include "passes/inline.h"
#include "passes/node_lists.h"
#include "passes/rewiring.h"
#include "passes/rewriting.h"
#include "tpu/import/hidden_collectives.h"
#include "tpu/import/manual_regions.h"
#include "tpu/import/replica_agreement.h"
#include "tpu/import/replica_collectives.h"
#include "tpu/import/sources.h"

namespace graphshard {
namespace {

Value replica_number(Builder& b, DataType type) {
  return b.cast(b.op(kShardIndexOp, {}, {{"T", attr::type(DataType::kInt64)}}), type);
}

// A random op's stream is one for all devices. So it gives half of a seed, and the replica's number
// is the other half.
void draw_own_numbers(Node& random) {
  static const std::map<std::string_view, std::string_view> kStateless = {
      {"RandomStandardNormal", "StatelessRandomNormal"},
      {"RandomUniform", "StatelessRandomUniform"},
      {"RandomUniformInt", "StatelessRandomUniformInt"},
      {"TruncatedNormal", "StatelessTruncatedNormal"}};
  const auto stateless = kStateless.find(random.op());
  if (stateless == kStateless.end())
    fail_at(random, "XLA cannot run it, so --emit stablehlo is refused: it has no translation");
  Builder b(random.graph(), random.name());
  const Value drawn =
      b.op("RandomUniformInt",
           {b.integers({}), b.integer(0, DataType::kInt64), b.integer(INT64_MAX, DataType::kInt64)},
           {{"seed", attr::integer(random.attr("seed").integer())},
            {"seed2", attr::integer(random.attr("seed2").integer())}});
  std::vector<Value> operands(random.inputs().begin(), random.inputs().end());
  operands.insert(operands.begin() + 1, b.op("Pack", {drawn, replica_number(b, DataType::kInt64)}));
  become(random, stateless->second, operands, {{"dtype", attr::type(random.output().type())}});
}

class ReplicaProgram {
 public:
  ReplicaProgram(const ReplicateOp& cluster, const ClusterBody& body, const VariableUses& uses,
                 const ClusterDevices& devices, ClusterVariables& variables, Function& whole)
      : cluster_(cluster),
        body_(body),
        uses_(uses),
        devices_(devices),
        variables_(variables),
        whole_(whole),
        b_(whole.body(), "replicas") {
    register_local_ops(whole.module());
  }

  void write() {
    Function& function = body_.root();
    std::vector<Node*> differing;
    for (size_t i = 0; i < cluster_.arguments.size(); ++i) {
      if (cluster_.arguments[i].sources.size() > 1) differing.push_back(function.args()[i]);
    }
    const ReplicaAgreement agreement(body_, cluster_.replicas, differing);
    const std::vector<bool> results_are_alike = mapped(
        function.results(), [&](Node* result) { return agreement.is_alike(result->input(0)); });
    std::vector<Value> operands;
    for (size_t i = 0; i < cluster_.arguments.size(); ++i) {
      Node& arg = *function.args()[i];
      operands.push_back(operand(arg, cluster_.arguments[i], agreement.is_alike(arg.output())));
    }
    rewrite_body();

    const std::vector<DataType> types =
        mapped(function.results(), [](Node* result) { return result->input(0).type(); });
    Node* call = b_.node("StatefulPartitionedCall", operands,
                         {{"f", attr::function({function.name()})}, {"Tout", attr::types(types)}});
    call->add_control(variables_.after_first_values());
    std::vector<Node*> work = {call};
    add_results(*call, results_are_alike, work);
    commit(work);
    hide_collectives(whole_.body());
  }

 private:
  // The variable in which a replica keeps its changes until all are done.
  struct Copy {
    Value handle;
    const ClusterArgument* of;
    const VariableUse* use;
    bool is_alike;
  };

  Value own_among(const std::vector<Value>& values) {
    if (values.size() == 1) return values[0];
    return b_.op("GatherV2",
                 {b_.op("Pack", values), replica_number(b_, DataType::kInt32), b_.integer(0)});
  }

  std::vector<Value> of_each_replica(Value own, bool is_alike) {
    if (is_alike || cluster_.replicas == 1) return std::vector(cluster_.replicas, own);
    const Value all = b_.op(kAllGatherOp, {b_.op("ExpandDims", {own, b_.integer(0)})},
                            {{"dimension", attr::integer(0)}});
    set_groups(*all.node, devices_.replica_axis(), groups_of_all());
    Node* pieces = b_.node("Unpack", {all}, {{"num", attr::integer(cluster_.replicas)}});
    return mapped(pieces->outputs(), [](Value piece) { return piece; });
  }

  ReplicaGroups groups_of_all() const {
    ReplicaGroups groups(1);
    for (int replica = 0; replica < cluster_.replicas; ++replica) groups[0].push_back(replica);
    return groups;
  }

  Value operand(Node& arg, const ClusterArgument& given, bool is_alike) {
    const DataType type = arg.output().type();
    if (type != DataType::kResource) {
      const auto passed = [&](Value source) { return b_.cast(variables_.captured(source), type); };
      return arg.uses().empty() ? passed(given.source(0))
                                : own_among(mapped(given.sources, passed));
    }
    const Value first = given.source(0);
    const auto found = uses_.find(&arg);
    if (found == uses_.end()) {
      if (given.sources.size() > 1 && !arg.uses().empty())
        fail_at(*cluster_.node, "XLA cannot give each replica its own '{}'", arg.name());
      return variables_.captured(is_partitioned(first) ? first.node->input(0) : first);
    }
    const VariableUse& use = found->second;
    refuse_second_path(given, use);
    if (given.sources.size() == 1 && !use.is_written && !is_partitioned(first))
      return variables_.captured(first);
    const auto value_of = [&](Value source) { return variables_.initial_value(source, use.type); };
    const Value initial = use.is_overwritten ? Value() : own_among(mapped(given.sources, value_of));
    const Value handle = variables_.new_variable(initial, use.type, use.shape, 0);
    if (use.is_written) copies_.push_back({handle, &given, &use, is_alike});
    return handle;
  }

  // One argument would not see what a replica writes through the other.
  void refuse_second_path(const ClusterArgument& given, const VariableUse& use) {
    for (const Value source : given.sources) {
      const Value variable = original_handle(source);
      const VariableUse* earlier = first_uses_.try_emplace(variable, &use).first->second;
      if (earlier != &use && (earlier->is_written || use.is_written)) {
        fail_at(*cluster_.node,
                "it changes the variable '{}', which reaches its replicas by two inputs: lower it "
                "without --emit stablehlo",
                variable.node->name());
      }
    }
  }

  void refuse_unless_for_xla(const Node& node) const {
    if (is_xla_manual_bound(node) || needs_its_tile(node))
      fail_at(node,
              "it works on the tiles of a replica's cores: lower it without --emit stablehlo");
    if (cluster_.replicas > 1 && place_of(node) == kHostPlace &&
        written_type(node) != DataType::kInvalid) {
      fail_at(node,
              "the host changes this variable for each replica, and XLA has no host: lower it "
              "without --emit stablehlo");
    }
  }

  void rewrite_body() {
    for (Function* region : body_.regions()) {
      for (Node* node : nodes_where(region->body(), is_replica_collective))
        note_replica_groups(
            *node, [&](Value value) { return body_.source_of(value); }, cluster_.replicas);
    }
    for (Function* region : body_.regions()) {
      for (Node* node : region->body().nodes()) {
        refuse_unless_for_xla(*node);
        if (is_replica_collective(*node) || is_replica_id(*node)) {
          make_local_collective(*node, devices_);
        } else if (is_random_op(*node) && cluster_.replicas > 1) {
          draw_own_numbers(*node);
        }
      }
      // Every device runs such a cluster, each for itself.
      for (Node* node : region->body().nodes()) {
        if (is_collective(*node) && cluster_.replicas == 1)
          become_identity(*node, {node->input(0)});
      }
      hide_collectives(region->body());
      note_statefulness(*region);
    }
  }

  void add_results(Node& call, const std::vector<bool>& are_alike, std::vector<Node*>& work) {
    std::vector<std::vector<Value>> results;
    for (const Value own : call.outputs()) {
      const DataType type = cluster_.results[own.index].result->attr("T").type();
      results.push_back(of_each_replica(b_.cast(own, type), are_alike[own.index]));
      work.push_back(results.back()[0].node);
    }
    for (int replica = 0; replica < cluster_.replicas; ++replica) {
      for (const std::vector<Value>& each : results) whole_.add_result("output", each[replica]);
    }
  }

  // As on a TPU, a variable that replicas share gets the first one's value.
  void commit(std::vector<Node*> work) {
    Node* done = b_.after(work);
    std::vector<ClusterVariables::Store> stores;
    for (const Copy& copy : copies_) {
      const std::vector<Value> values =
          of_each_replica(variables_.read(copy.handle, copy.use->type, done), copy.is_alike);
      if (copy.use->checks_agreement)
        work.push_back(variables_.assert_agreement(copy.of->source(0), values));
      absl::flat_hash_set<Value> stored;
      for (size_t i = 0; i < copy.of->sources.size(); ++i) {
        const Value source = copy.of->sources[i];
        if (stored.insert(original_handle(source)).second)
          variables_.add_stores(source, values[i], stores);
      }
    }
    for (const auto& store : stores) work.push_back(store.value.node);
    Node* barrier = add_hidden_barrier(b_);
    for (Node* earlier : work) barrier->add_control(earlier);
    whole_.add_control_result(barrier);
    for (const auto& [variable, value] : stores) {
      Node* store = b_.node("AssignVariableOp", {variable, value});
      store->add_control(barrier);
      whole_.add_control_result(store);
    }
  }

  const ReplicateOp& cluster_;
  const ClusterBody& body_;
  const VariableUses& uses_;
  const ClusterDevices& devices_;
  ClusterVariables& variables_;
  Function& whole_;
  Builder b_;
  std::vector<Copy> copies_;
  // By the variable's handle outside.
  absl::flat_hash_map<Value, const VariableUse*> first_uses_;
};

}  // namespace

void write_replica_program(const ReplicateOp& cluster, const ClusterBody& body,
                           const VariableUses& uses, const ClusterDevices& devices,
                           ClusterVariables& variables, Function& whole) {
  ReplicaProgram(cluster, body, uses, devices, variables, whole).write();
}

}  // namespace graphshard
