#include "tpu/import/expand_cluster.h"

#include <algorithm>

#include "backend/tensorflow/emitter.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "local/passes.h"
#include "local/verifier.h"
#include "passes/inline.h"
#include "passes/node_lists.h"
#include "passes/rewiring.h"
#include "passes/rewriting.h"
#include "tpu/import/bfloat16.h"
#include "tpu/import/cluster_program.h"
#include "tpu/import/cluster_variables.h"
#include "tpu/import/manual_regions.h"
#include "tpu/import/replica_agreement.h"
#include "tpu/import/replica_program.h"
#include "tpu/import/sources.h"
#include "tpu/import/tiling.h"
#include "tpu/import/xla_kernels.h"
#include "tpu/rewrites/inferred_shapes.h"
#include "tpu/rewrites/marks.h"
#include "tpu/rewrites/replicate_op.h"

namespace graphshard {
namespace {

bool is_one_handle(std::span<const Value> handles) {
  return std::all_of(handles.begin(), handles.end(), [&](Value handle) {
    return original_handle(handle) == original_handle(handles[0]);
  });
}

// A saved graph has one variable in place of the copies on a replica's cores.
Value without_repeated_pieces(Value handle) {
  if (!is_partitioned(handle)) return handle;
  const Node& partitioned = *handle.node;
  const bool is_replicated = partitioned.op().ends_with("V2")
                                 ? partitioned.attr("partition_dims").integers().empty()
                                 : partitioned.attr("partition_dim").integer() < 0;
  return is_replicated && is_one_handle(partitioned.inputs()) ? partitioned.input(0) : handle;
}

// A variable in pieces has one for each piece.
void add_mirrors(const std::vector<Value>& copies, DataType type, std::vector<Mirror>& mirrors) {
  if (!is_partitioned(copies[0])) return mirrors.push_back({copies, type});
  for (int piece = 0; piece < copies[0].node->num_inputs(); ++piece) {
    mirrors.push_back({{}, type});
    for (const Value copy : copies) mirrors.back().handles.push_back(copy.node->input(piece));
  }
}

bool are_equal_values(Value a, Value b) {
  a = forwarded_source(a);
  b = forwarded_source(b);
  return a == b || (a.node->is("Const") && b.node->is("Const") &&
                    a.node->attr("value").bytes() == b.node->attr("value").bytes());
}

// The replicas are built in a function, and inlining that makes the cluster atomic.
class ClusterExpansion {
 public:
  ClusterExpansion(Node& cluster, const ClusterDevices& devices, const DeclaredShapes& shapes)
      : op_(ReplicateOp::read(cluster)),
        devices_(devices),
        shapes_(shapes),
        whole_(*cluster.module().add_function("graphshard_cluster")),
        variables_(whole_, std::string(op_.function->name()), devices) {}

  void run(const ExpansionOptions& options, LowerSummary::Cluster& summary) {
    Function& function = *op_.node->module().add_copy(*op_.function, op_.function->name());
    merge_equal_variables(function);
    annotate_partitioned_inputs(function);
    ClusterBody body(function, devices_.cores());
    for (size_t i = 0; i < op_.arguments.size(); ++i) bind_if_constant(body, i);
    if (options.use_float32) {
      body.tidy();  // Or what waits for a rounded value would keep the rounding alive.
      for (Function* region : body.regions()) widen_all_bfloat16(region->body(), true);
    }
    body.tidy();
    find_variable_uses(body);
    const std::vector<Mirror> mirrors = check_distributed_variables(body);
    std::map<size_t, SplitVariable> split;
    if (options.shards_update && op_.replicas > 1 && devices_.cores() == 1)
      split = split_update(body, op_.replicas, argument_facts(function));
    summary.split_variables = static_cast<int>(split.size());
    for (Function* region : body.regions()) {
      const auto is_on_core = [](const Node& node) { return place_of(node) != kHostPlace; };
      keep_xla_results(nodes_where(region->body(), is_on_core), devices_.target(),
                       [&](Value value) { return body.source_of(value); });
    }
    if (options.is_for_xla) {
      body.end_regions_after_their_reads();
      write_replica_program(op_, body, uses_, devices_, variables_, whole_);
      return take_place_of_cluster();
    }

    if (options.takes_lock && !uses_.empty()) variables_.lock();
    variables_.realign(mirrors);
    std::vector<PerDevice> args = arguments(function, split);
    variables_.hold_back(args);
    body.end_regions_after_their_reads();
    body.detach_conditionals_from_variables();
    bound_host_work_on_tiles(function, devices_.cores());
    auto [local, is_partitioned] = import_cluster(body, devices_);
    summary.is_partitioned = is_partitioned;
    const Target target = devices_.target_of_mesh();
    run_local_passes(scheduling_passes(), local, target);
    verify_local_program(local);
    finish(Emitter(local, target, whole_.module()).embed(local.entries[0], args, whole_.body()));
  }

 private:
  // One variable may reach a cluster by several paths.
  void merge_equal_variables(Function& function) {
    absl::flat_hash_map<std::vector<Value>, Node*> first_args;
    for (size_t i = 0; i < op_.arguments.size(); ++i) {
      Node* arg = function.args()[i];
      if (arg->output().type() != DataType::kResource) continue;
      std::vector<Value>& sources = op_.arguments[i].sources;
      for (Value& source : sources) source = without_repeated_pieces(source);
      if (is_one_handle(sources)) sources.resize(1);
      std::vector<Value> handles;
      handles.reserve(sources.size());
      for (const Value source : sources) handles.push_back(original_handle(source));
      Node* first = first_args.try_emplace(handles, arg).first->second;
      if (first != arg) function.body().replace_uses(arg->output(), first->output());
    }
  }

  // An input that arrives in tiles, and what is read from such a variable, is laid out that way.
  void annotate_partitioned_inputs(Function& function) const {
    for (size_t i = 0; i < op_.arguments.size(); ++i) {
      const Value source = forwarded_source(op_.arguments[i].source(0));
      const bool is_variable = is_partitioned(source) && !source.node->attr("is_packed").boolean();
      if (!is_variable && !is_tiled(*source.node)) continue;
      const Tiling tiling = is_variable
                                ? Tiling::of_partitioned(*source.node, source.node->num_inputs())
                                : Tiling::of_annotation(*source.node);
      std::vector<Value> pending = {function.args()[i]->output()};
      for (size_t next = 0; next < pending.size(); ++next) {
        for (const Use use : uses_of(pending[next])) {
          Node& user = *use.user;
          if (user.is("Identity") && is_variable) {
            pending.push_back(user.output());
          } else if (user.is("Identity") || user.is("ReadVariableOp")) {
            inherit_context(user, *insert_after(user.output(), "Identity",
                                                {{kShardingAttr, tiling.to_annotation()}}));
          }
        }
      }
    }
  }

  void bind_if_constant(ClusterBody& body, size_t i) const {
    Node& arg = *body.root().args()[i];
    const std::vector<Value>& sources = op_.arguments[i].sources;
    if (sources.size() == 1 && forwarded_source(sources[0]).node->is("Const")) {
      body.bind_constant(arg, forwarded_source(sources[0]));
    }
  }

  // Whether each replica is meant to have a variable of its own.
  static bool is_distributed(const ClusterArgument& argument) {
    return argument.kind == ArgumentKind::kPerReplica || argument.kind == ArgumentKind::kPacked;
  }

  void find_variable_uses(const ClusterBody& body) {
    absl::flat_hash_map<const Node*, const ClusterArgument*> arguments;
    for (size_t i = 0; i < op_.arguments.size(); ++i)
      arguments[body.root().args()[i]] = &op_.arguments[i];
    for (Function* region : body.regions()) {
      for (Node* node : region->body().nodes()) {
        const DataType written = written_type(*node);
        const bool reads = node->is("ReadVariableOp") || node->op().starts_with("ResourceGather");
        if (written == DataType::kInvalid && !reads) continue;
        const bool is_on_host = place_of(*node) == kHostPlace;
        // An optimizer's op takes its slots after the variable.
        for (const Value input : node->inputs()) {
          if (input.type() != DataType::kResource) continue;
          const Node* source = body.source_of(input).node;
          const auto argument = arguments.find(source);
          if (argument == arguments.end()) {
            if (reads || is_on_host || op_.replicas == 1) continue;
            fail_at(*node,
                    "it changes a variable that cannot be traced to an input of its cluster");
          }
          VariableUse& use = uses_[source];
          use.type = reads ? node->attr("dtype").type() : written;
          use.shape = shapes_.of(argument->second->source(0));
          if (node->is("ReadVariableOp") && !known_shape(node->output()).dims)
            node->set_attr(kInferredShapes, attr::shapes({use.shape}));
          // Host work changes a shared variable itself, once for each replica.
          use.is_written |= !reads && (!is_on_host || is_distributed(*argument->second));
        }
      }
    }
    note_overwritten_variables(body);
  }

  // A write is ordered with all other accesses, so one that can come first does.
  void note_overwritten_variables(const ClusterBody& body) {
    absl::flat_hash_set<const Node*> accessed;
    for (const Node* node : topological_order(body.root().body())) {
      for (const Value input : node->inputs()) {
        const auto use = uses_.find(input.node);
        if (use != uses_.end() && accessed.insert(input.node).second)
          use->second.is_overwritten = node->is("AssignVariableOp");
      }
    }
  }

  // Returns the variables whose copies the replicas are sure to change alike. A saved graph has one
  // variable for all copies, which will do only as long as they do.
  std::vector<Mirror> check_distributed_variables(const ClusterBody& body) {
    if (op_.replicas == 1) return {};
    const std::vector<Node*>& args = body.root().args();
    std::vector<Node*> differing;
    for (size_t i = 0; i < args.size(); ++i) {
      if (!starts_alike(op_.arguments[i])) differing.push_back(args[i]);
    }
    const ReplicaAgreement proven(body, op_.replicas, differing);
    const ReplicaAgreement possible(body, op_.replicas, differing, Agreement::kPossible);
    std::vector<Mirror> mirrors;
    for (size_t i = 0; i < args.size(); ++i) {
      const ClusterArgument& given = op_.arguments[i];
      const auto found = uses_.find(args[i]);
      if (found == uses_.end() || !found->second.is_written || !is_distributed(given)) continue;
      VariableUse& use = found->second;
      const bool is_alike = proven.is_alike(args[i]->output());
      if (given.sources.size() > 1) {
        if (is_alike && !use.is_overwritten) add_mirrors(given.sources, use.type, mirrors);
        continue;
      }
      use.checks_agreement = !is_alike;
      if (possible.is_alike(args[i]->output())) continue;
      fail_at(*op_.node,
              "each replica gives its own value to the variable '{}', but the graph has one packed "
              "handle for all its copies. Trace the step in a tf.Graph, where each copy is a "
              "variable, or all-reduce the value that is written",
              args[i]->name());
    }
    return mirrors;
  }

  static bool starts_alike(const ClusterArgument& given) {
    const Value first = given.source(0);
    return (first.type() == DataType::kResource && given.is_mirrored) ||
           std::all_of(given.sources.begin(), given.sources.end(),
                       [&](Value source) { return are_equal_values(source, first); });
  }

  std::vector<ArgumentFacts> argument_facts(Function& function) const {
    absl::flat_hash_map<Value, absl::flat_hash_set<size_t>> users;
    for (size_t i = 0; i < op_.arguments.size(); ++i) {
      if (function.args()[i]->uses().empty()) continue;
      for (const Value source : op_.arguments[i].sources) users[original_handle(source)].insert(i);
    }
    std::vector<ArgumentFacts> facts;
    for (const ClusterArgument& given : op_.arguments) {
      const Value first = given.source(0);
      const bool is_handle = first.type() == DataType::kResource;
      const bool is_sole = std::all_of(given.sources.begin(), given.sources.end(), [&](Value v) {
        return users[original_handle(v)].size() == 1 && !is_partitioned(v);
      });
      facts.push_back({starts_alike(given) && (is_sole || !is_handle),
                       is_handle ? shapes_.of(first) : recorded_shape(first)});
    }
    return facts;
  }

  std::vector<PerDevice> arguments(Function& function,
                                   const std::map<size_t, SplitVariable>& split) {
    std::vector<PerDevice> args;
    for (size_t i = 0; i < op_.arguments.size(); ++i) {
      const ClusterArgument& given = op_.arguments[i];
      PerDevice& values = args.emplace_back();
      if (split.contains(i)) values = variables_.shard_handles(given.sources, split.at(i));
      for (int replica = static_cast<int>(values.size()); replica < op_.replicas; ++replica)
        values.push_back(argument(*function.args()[i], given.source(replica), replica));
      for (int device = op_.replicas; device < devices_.mesh().num_devices(); ++device)
        values.push_back(Value(values[devices_.replica_of(device)]));
    }
    return args;
  }

  Value argument(Node& arg, Value source, int replica) {
    if (arg.output().type() == DataType::kResource)
      return variables_.handle_for(source, uses_[&arg], replica);
    if (replica == 0) arg.set_attr(kInferredShapes, attr::shapes({recorded_shape(source)}));
    return Builder(whole_.body(), "inputs", devices_.device(replica, 0))
        .cast(variables_.captured(source), arg.output().type());
  }

  void finish(const EmbeddedEntry& emitted) {
    Builder b(whole_.body(), "end");
    std::vector<Node*> work = emitted.effects;
    for (int replica = 0; replica < op_.replicas; ++replica) {
      for (size_t i = 0; i < emitted.results.size(); ++i) {
        const Value result = emitted.results[i][replica];
        work.push_back(result.node);
        whole_.add_result("output", b.cast(result, op_.results[i].result->attr("T").type()));
      }
    }
    std::erase_if(work, [](const Node* node) { return is_function_arg(*node); });
    variables_.commit(b.after(work));
    take_place_of_cluster();
  }

  void take_place_of_cluster() {
    Node& cluster = *op_.node;
    prune(whole_.body());
    remove_all_attrs(cluster);
    cluster.set_op(whole_.name());
    cluster.set_inputs(variables_.captured_values());
    inline_call(cluster);
    if (Function* around = cluster.graph().function()) note_statefulness(*around);
    cluster.module().remove_function(&whole_);
  }

  ReplicateOp op_;
  const ClusterDevices& devices_;
  const DeclaredShapes& shapes_;
  Function& whole_;
  ClusterVariables variables_;
  VariableUses uses_;
};

}  // namespace

LowerSummary::Cluster expand_cluster(Node& cluster, const ClusterDevices& devices,
                                     const DeclaredShapes& shapes,
                                     const ExpansionOptions& options) {
  if (!cluster.attr("padding_map").strings().empty()) {
    fail_at(cluster, "its inputs are padded by a padding_map, which is not supported");
  }
  LowerSummary::Cluster summary{std::string(cluster.name()), devices.replicas(), devices.cores()};
  ClusterExpansion(cluster, devices, shapes).run(options, summary);
  return summary;
}

}  // namespace graphshard
