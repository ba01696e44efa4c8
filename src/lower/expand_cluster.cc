#include "lower/expand_cluster.h"

#include "emit/function_library.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "lower/bfloat16.h"
#include "lower/flat_shards.h"
#include "lower/replica_emitter.h"
#include "lower/sources.h"
#include "lower/tiling.h"
#include "passes/inline.h"
#include "passes/rewriting.h"
#include "passes/variable_references.h"
#include "tpu/inferred_shapes.h"
#include "tpu/marks.h"
#include "tpu/replicate_op.h"

namespace graphshard {
namespace {

bool is_partitioned(Value handle) { return handle.node->op().starts_with("TPUPartitionedInput"); }

// The replicas are built in a function, and inlining that makes the cluster atomic.
class ClusterExpansion {
 public:
  ClusterExpansion(Node& cluster, const ClusterDevices& devices)
      : op_(ReplicateOp::read(cluster)),
        devices_(devices),
        whole_(*cluster.module().add_function("graphshard_cluster")),
        builder_(whole_.body(), "variables") {}

  void run(bool use_float32, LoopVariables* loops, LowerSummary::Cluster& summary) {
    Function& function = *op_.node->module().add_copy(*op_.function, op_.function->name());
    merge_equal_variables(function);
    annotate_partitioned_inputs(function);
    ClusterBody body(function, devices_.cores());
    for (size_t i = 0; i < op_.arguments.size(); ++i) bind_if_constant(body, i);
    if (use_float32) {
      body.tidy();  // Or what waits for a rounded value would keep the rounding alive.
      for (Function* region : body.regions()) widen_all_bfloat16(region->body(), true);
    }
    body.tidy();
    find_variable_uses(body);
    if (loops != nullptr && op_.replicas > 1 && devices_.cores() == 1)
      split_variables(body, *loops, summary);

    TeamValues args;
    for (int replica = 0; replica < op_.replicas; ++replica) {
      std::vector<Value>& own = args[replica];
      for (size_t i = 0; i < op_.arguments.size(); ++i) {
        own.push_back(split_.contains(i) ? shard_argument(i, replica)
                                         : argument(*function.args()[i],
                                                    op_.arguments[i].source(replica), replica));
      }
    }
    wait_for_copies(args);
    body.end_regions_after_their_reads();
    body.detach_choices_from_variables();
    ReplicaEmitter emitter(body, devices_);
    finish(emitter.emit(function, args, whole_.body()));
    summary.is_partitioned = emitter.partitioned_segments() > 0;
  }

 private:
  struct VariableUse {
    DataType type = DataType::kInvalid;
    bool is_written = false;  // By device code. Host work changes the variable itself.
  };
  struct JoinedVariable {
    const Node* partitioned;
    Value whole;
    DataType type;
  };

  struct Split {
    HeldInShards held;
    std::vector<Value> shards = {};  // Where they last only for one run of the cluster.
  };

  // One variable may reach a cluster by several paths.
  void merge_equal_variables(Function& function) const {
    absl::flat_hash_map<std::vector<Value>, Node*> first_args;
    for (size_t i = 0; i < op_.arguments.size(); ++i) {
      Node* arg = function.args()[i];
      if (arg->output().type() != DataType::kResource) continue;
      std::vector<Value> handles;
      for (const Value source : op_.arguments[i].sources)
        handles.push_back(original_handle(source));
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
            const std::vector<Use> readers = uses_of(user.output());
            const Value tiled =
                Builder(function.body(), user.name())
                    .op("Identity", {user.output()}, {{kShardingAttr, tiling.to_annotation()}});
            inherit_context(user, *tiled.node);
            for (const Use reader : readers) reader.user->set_input(reader.input, tiled);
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

  void find_variable_uses(const ClusterBody& body) {
    for (Function* region : body.regions()) {
      for (const Node* node : region->body().nodes()) {
        const DataType written = written_type(*node);
        const bool reads = node->is("ReadVariableOp") || node->op().starts_with("ResourceGather");
        if (written == DataType::kInvalid && !reads) continue;
        const bool writes = !reads && place_of(*node) != kHostPlace;
        // An optimizer's op takes its slots after the variable.
        for (const Value input : node->inputs()) {
          if (input.type() != DataType::kResource) continue;
          const Node* source = body.source_of(input).node;
          const bool is_argument =
              is_function_arg(*source) && &source->graph() == &body.root().body();
          if (writes && !is_argument && op_.replicas > 1) {
            fail_at(*node,
                    "it changes a variable that cannot be traced to an input of its cluster");
          }
          uses_[source].type = reads ? node->attr("dtype").type() : written;
          uses_[source].is_written |= writes;
        }
      }
    }
  }

  std::vector<ArgumentFacts> argument_facts(Function& function, const LoopVariables& loops) const {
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
      const bool is_one = std::count(given.sources.begin(), given.sources.end(), first) ==
                          std::ssize(given.sources);
      facts.push_back({(is_one || (is_handle && given.is_mirrored)) && (is_sole || !is_handle),
                       is_handle ? loops.declared_shape(first) : recorded_shape(first)});
    }
    return facts;
  }

  void split_variables(ClusterBody& body, LoopVariables& loops, LowerSummary::Cluster& summary) {
    const std::vector<ArgumentFacts> facts = argument_facts(body.root(), loops);
    std::vector<HeldInShards*> all;
    for (const auto& [i, variable] : split_update(body, op_.replicas, facts)) {
      split_[i].held = {variable, fmt::format("graphshard/{}/{}", body.root().name(), i),
                        op_.arguments[i].sources};
      all.push_back(&split_[i].held);
    }
    loops.split_around_loops(*op_.node, devices_, all);
    summary.split_variables = static_cast<int>(all.size());
    for (const HeldInShards* held : all)
      summary.split_by_host_loops += held->is_split_by_loop ? 1 : 0;
  }

  Value shard_argument(size_t i, int replica) {
    auto& [held, shards] = split_.at(i);
    const Value handle = captured(op_.arguments[i].source(replica));
    if (held.is_split_by_loop) {
      const Value shard = held.lasting_shard(builder_, devices_, replica);
      // The variable's handle comes into the loop only when the shards are filled.
      shard.node->add_control(builder_.node("Identity", {handle}));
      return shard;
    }
    Builder own = builder_.on(devices_.device(replica, 0));
    const Value shard = FlatShards(held.variable.shape, op_.replicas)
                            .shard_of(own, read(handle, held.variable.type), replica);
    return shards.emplace_back(new_variable(shard, replica));
  }

  void store_split_variables(Node* done) {
    for (const auto& [i, split] : split_) {
      if (split.held.is_split_by_loop) continue;
      std::vector<Value> shards;
      for (const Value handle : split.shards) {
        shards.push_back(read(handle, split.held.variable.type));
        shards.back().node->add_control(done);
      }
      Builder first = builder_.on(devices_.device(0, 0));
      const Value whole = FlatShards(split.held.variable.shape, op_.replicas).join(first, shards);
      for (const Value source : split.held.handles)
        whole_.add_control_result(builder_.node("AssignVariableOp", {captured(source), whole}));
    }
  }

  Value captured(Value outer) {
    Value& inner = captures_[outer];
    if (!inner) {
      inner = whole_.add_arg("input", without_ref(outer.type()))->output();
      inputs_.push_back(outer);
    }
    return inner;
  }

  Value read(Value handle, DataType type) {
    return builder_.op("ReadVariableOp", {handle}, {{"dtype", attr::type(type)}});
  }

  // tf.saved_model.load changes shared names, and then the containers keep these apart.
  Value new_variable(Value initial, int replica) {
    const std::string container = fmt::format("{}_{}", op_.function->name(), copies_.size());
    const Value handle = builder_.on(devices_.device(replica, 0))
                             .op("VarHandleOp", {},
                                 {{"dtype", attr::type(initial.type())},
                                  {"shape", attr::shape({})},
                                  {"container", attr::string(container)},
                                  {"shared_name", attr::string(kAnonymousVariable)}});
    copies_.push_back(builder_.node("AssignVariableOp", {handle, initial}));
    changing_.insert(handle);
    return handle;
  }

  // A variable in pieces on several cores is worked on whole, and cut again at the end.
  Value joined_value(const Node& partitioned, DataType type) {
    if (partitioned.attr("is_packed").boolean() &&
        !partitioned.attr("partition_dims").integers().empty()) {
      fail_at(partitioned, "a packed variable has one tile, so its others are unknown");
    }
    std::vector<Value> pieces;
    for (const Value piece : partitioned.inputs()) pieces.push_back(read(captured(piece), type));
    return Tiling::of_partitioned(partitioned, partitioned.num_inputs()).join(builder_, pieces);
  }

  Value argument(Node& arg, Value source, int replica) {
    if (arg.output().type() != DataType::kResource) {
      if (replica == 0) arg.set_attr(kInferredShapes, attr::shapes({recorded_shape(source)}));
      return builder_.on(devices_.device(replica, 0)).cast(captured(source), arg.output().type());
    }
    const VariableUse use = uses_[&arg];
    if (is_partitioned(source) && use.type == DataType::kInvalid) {
      return captured(source.node->input(0));
    }
    if (!is_partitioned(source) && !use.is_written) return captured(source);
    // The first replica that has a variable owns it, and the others get copies.
    const auto [owner, is_first] = owners_.try_emplace(original_handle(source), replica);
    Value& handle = handles_[{owner->first, replica}];
    if (handle) return handle;
    if (is_first && !is_partitioned(source)) {
      changing_.insert(captured(source));
      return handle = captured(source);
    }
    Value& initial = initial_values_[owner->first];
    if (!initial) {
      initial = is_partitioned(source) ? joined_value(*source.node, use.type)
                                       : read(captured(source), use.type);
    }
    handle = new_variable(initial, replica);
    if (is_first && use.is_written) joined_.push_back({source.node, handle, use.type});
    return handle;
  }

  // No replica may touch a variable that changes before all copies are made.
  void wait_for_copies(TeamValues& args) {
    if (copies_.empty()) return;
    Node* copied = builder_.after(copies_);
    for (auto& [replica, values] : args) {
      for (Value& value : values) {
        if (!changing_.contains(value)) continue;
        value = builder_.op("Identity", {value});
        value.node->add_control(copied);
      }
    }
  }

  void store_joined_variables(Node* done) {
    for (const JoinedVariable& joined : joined_) {
      const Node& partitioned = *joined.partitioned;
      const Value value = read(joined.whole, joined.type);
      value.node->add_control(done);
      const std::vector<Value> pieces =
          Tiling::of_partitioned(partitioned, partitioned.num_inputs()).cut(builder_, value);
      for (int i = 0; i < partitioned.num_inputs(); ++i) {
        whole_.add_control_result(
            builder_.node("AssignVariableOp", {captured(partitioned.input(i)), pieces[i]}));
      }
    }
  }

  void finish(const ReplicaEmitter::Emitted& emitted) {
    Node& cluster = *op_.node;
    Builder b(whole_.body(), "end");
    Node* done = b.after(emitted.effects);
    whole_.add_control_result(done);
    store_joined_variables(done);
    store_split_variables(done);
    for (const auto& [replica, results] : emitted.results) {
      for (size_t i = 0; i < results.size(); ++i) {
        whole_.add_result("output", b.cast(results[i], op_.results[i].result->attr("T").type()));
      }
    }
    prune(whole_.body());
    remove_all_attrs(cluster);
    cluster.set_op(whole_.name());
    cluster.set_inputs(inputs_);
    inline_call(cluster);
    if (Function* around = cluster.graph().function()) note_statefulness(*around);
    cluster.module().remove_function(&whole_);
  }

  ReplicateOp op_;
  const ClusterDevices& devices_;
  Function& whole_;
  Builder builder_;
  absl::flat_hash_map<const Node*, VariableUse> uses_;
  absl::flat_hash_map<Value, Value> captures_;
  std::vector<Value> inputs_;
  // These three are by the variable's handle outside.
  absl::flat_hash_map<Value, int> owners_;
  absl::flat_hash_map<Value, Value> initial_values_;
  absl::flat_hash_map<std::pair<Value, int>, Value> handles_;
  absl::flat_hash_set<Value> changing_;
  std::vector<Node*> copies_;
  std::vector<JoinedVariable> joined_;
  std::map<size_t, Split> split_;  // By the argument's number.
};

}  // namespace

LowerSummary::Cluster expand_cluster(Node& cluster, const ClusterDevices& devices, bool use_float32,
                                     LoopVariables* loops) {
  if (!cluster.attr("padding_map").strings().empty()) {
    fail_at(cluster, "its inputs are padded by a padding_map, which is not supported");
  }
  LowerSummary::Cluster summary{std::string(cluster.name()), devices.replicas(), devices.cores()};
  ClusterExpansion(cluster, devices).run(use_float32, loops, summary);
  return summary;
}

}  // namespace graphshard
