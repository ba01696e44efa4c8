#include "tpu/import/cluster_program.h"

#include <numeric>

#include "ir/builder.h"
#include "ir/traversal.h"
#include "local/devices.h"
#include "local/effects.h"
#include "local/host_work.h"
#include "ops/traits.h"
#include "passes/inline.h"
#include "passes/node_lists.h"
#include "passes/rewriting.h"
#include "tpu/import/feed_queues.h"
#include "tpu/import/partition_cores.h"
#include "tpu/import/replica_collectives.h"
#include "tpu/import/sources.h"

namespace graphshard {
namespace {

// Philox gives independent streams for different values of `seed2`. This step keeps clear of those
// that other ops have.
int64_t seed_of_stream(const Node& random, uint64_t stream) {
  constexpr uint64_t kStep = 0x9e3779b97f4a7c15;
  return static_cast<int64_t>(static_cast<uint64_t>(random.attr("seed2").integer()) +
                              kStep * stream);
}

Value as_condition(const Node& owner, Graph& graph, Value value, DataType type) {
  Builder b(graph, owner.name());
  const Value truth = b.op("ToBool", {value});
  const Value converted = b.cast(truth, type);
  for (const Value made : {truth, converted}) set_place(*made.node, place_of(owner));
  return converted;
}

// Copies a cluster's regions into another module, with their control flow as _Loop and Case.
class RegionCopier {
 public:
  explicit RegionCopier(Module& into) : into_(into) {}

  Function& copy(Function& region) { return convert(shallow_copy(region)); }
  void bring_functions(Function& region) {
    for (Node* node : region.body().nodes()) {
      if (!is_region_owner(*node)) copy_functions_named_by(*node, into_);
    }
    originals_[region.name()] = &region;
  }

 private:
  Function& shallow_copy(Function& region) { return *into_.add_copy(region, "graphshard_region"); }
  Function& original(const FunctionRef& name) const { return *originals_.at(name.name); }

  Function& convert(Function& region) {
    for (std::vector<Node*> pending = region.body().nodes(); !pending.empty();) {
      Node& node = *pending.back();
      pending.pop_back();
      if (node.is("While")) {
        for (Node* added : make_loop(node)) pending.push_back(added);
      } else if (is_region_owner(node)) {
        make_conditional(node);
      }
    }
    return region;
  }

  // Adds a copy of the loop's condition beside `caller`, after the nodes in `earlier`.
  CopiedBody test(const Node& loop, const Node& caller, const std::vector<Value>& values,
                  const std::vector<Node*>& earlier) {
    Function& condition = original(loop.attr("cond").function());
    const auto has_state = [](const Node& n) { return !is_interface(n) && n.is_stateful(); };
    Node* gate = nullptr;
    if (any_node(condition.body(), has_state)) {
      gate = Builder(caller.graph(), loop.name()).after(earlier);
      set_place(*gate, place_of(loop));
    }
    CopiedBody made = copy_body(condition, caller, values, loop.name(), gate);
    made.results[0] = as_condition(loop, caller.graph(), made.results[0], DataType::kBool);
    return made;
  }

  // Returns the nodes of the test before the loop.
  std::vector<Node*> make_loop(Node& loop) {
    Function& body = shallow_copy(original(loop.attr("body").function()));
    const auto awaited = [](const Node* result) { return result->controls()[0]; };
    const CopiedBody next =
        test(loop, *body.args()[0], mapped(body.results(), [](Node* r) { return r->input(0); }),
             mapped(body.control_results(), awaited));
    for (Node* effect : next.effects) body.add_control_result(effect);
    std::vector<Node*> args = body.args();
    std::vector<Node*> results = body.results();
    args.insert(args.begin(), body.add_arg("go_on", DataType::kBool));
    results.insert(results.begin(), body.add_result("go_on", next.results[0]));
    body.set_args(args);
    body.set_results(results);
    convert(body);

    std::vector<Value> operands(loop.inputs().begin(), loop.inputs().end());
    const CopiedBody first =
        test(loop, loop, operands, {loop.controls().begin(), loop.controls().end()});
    for (Node* effect : first.effects) loop.add_control(effect);
    for (Node* node : first.nodes) {
      // Or the first two tests would draw the same numbers.
      if (is_random_op(*node) && is_seeded(*node))
        node->set_attr("seed2", attr::integer(seed_of_stream(*node, Mesh::kMostDevices)));
    }
    operands.insert(operands.begin(), first.results[0]);
    const auto uses = mapped(data_uses(loop), [](Use u) { return std::pair(u, u.value().index); });
    reset(loop, kLoopOp, operands);
    loop.set_attr("T", attr::types(types_of(operands)));
    loop.set_attr("Tin", attr::types({}));
    loop.set_attr("body", attr::function({body.name()}));
    for (const auto& [use, index] : uses) use.redirect(loop.output(index + 1));
    return first.nodes;
  }

  void make_conditional(Node& owner) {
    std::vector<FunctionRef> branches = owner.attr("branches").functions();
    std::vector<Value> operands(owner.inputs().begin(), owner.inputs().end());
    if (owner.is("If")) {
      branches = {owner.attr("else_branch").function(), owner.attr("then_branch").function()};
      operands[0] = as_condition(owner, owner.graph(), operands[0], DataType::kInt32);
    }
    for (FunctionRef& branch : branches) branch = {copy(original(branch)).name()};
    const std::vector<DataType> results = owner.attr("Tout").types();
    reset(owner, "Case", operands);
    owner.set_attr("branches", attr::functions(branches));
    owner.set_attr("Tout", attr::types(results));
    infer_attrs_from_inputs(owner);
  }

  static void reset(Node& owner, std::string_view op, const std::vector<Value>& operands) {
    remove_attrs_if(owner,
                    [](std::string_view key) { return key != kPlaceAttr && key != kManualAttr; });
    owner.set_op(op);
    owner.set_inputs(operands);
  }

  Module& into_;
  absl::flat_hash_map<std::string_view, Function*> originals_;
};

// When a call fails, TensorFlow cancels the calls beside it, and may report that in place of the
// cause. So ops that check a step's data stay outside the segments, as do those with state, which
// may live on another device. A SymbolicGradient needs Grappler, which leaves segments alone.
bool must_stand_alone(const Node& node) {
  if (is_interface(node)) return false;
  if (takes_handle(node) || node.has_attr(kOnHostAttr)) return true;
  const Fails fails = traits_of(node).fails;
  return !has_regions(node) &&
         (node.is_stateful() || node.is("SymbolicGradient") || fails == Fails::kByValues ||
          (fails == Fails::kIfDivisorIsZero && is_integer(node.attr("T").type())));
}

// TensorFlow cannot infer a list's shapes from a -1 that comes out of a call, so the op gets the
// constant itself.
void bind_element_shape(Node& list_op) {
  for (int i = 0; i < list_op.num_inputs(); ++i) {
    Node& given = *list_op.input(i).node;
    const Node& source = *forwarded_source(list_op.input(i)).node;
    if (!source.is("Const") || !is_integer(list_op.input(i).type()) || is_rematerialized(given) ||
        source.attr("value").tensor().shape().num_elements() != 1)
      continue;
    list_op.set_input(
        i, Builder(list_op.graph(), source.name()).constant(source.attr("value").tensor().bytes()));
    list_op.add_control(&given);
  }
}

// The root of a replica's set in a union-find forest.
int leader_of(int replica, std::vector<int>& leaders) {
  while (leaders[replica] != replica) replica = leaders[replica] = leaders[leaders[replica]];
  return replica;
}

// Says, of each node, which devices run it and how.
class ClusterPlacer {
 public:
  ClusterPlacer(const ClusterDevices& devices, bool is_partitioned)
      : devices_(devices), mesh_(devices.mesh()), is_partitioned_(is_partitioned) {}

  void run(Function& entry) {
    place(entry, nullptr);
    // A single replica stays flat, which lets TensorFlow optimise it as it would any graph.
    form_steps(entry, /*is_flat=*/devices_.replicas() == 1 && !is_partitioned_);
  }

 private:
  DeviceSet core(int place) const { return {devices_.core_axes(), std::max(place, 0)}; }

  void place(Function& region, const Node* owner) {
    Graph& graph = region.body();
    for (Node* node : graph.nodes()) {
      if (is_interface(*node)) {
        const DeviceSet of_entry = is_function_arg(*node) ? DeviceSet() : core(0);
        set_devices(*node, owner != nullptr ? devices_of(*owner) : of_entry);
      } else if (!is_rematerialized(*node) || node->is_stateful()) {
        place_node(*node);
      }
    }
    for (Node* node : topological_order(graph)) {
      if (has_trait(*node, kTensorList)) bind_element_shape(*node);
      // These are no steps to wait for.
      for (Node* control : std::vector(node->controls().begin(), node->controls().end())) {
        if (!is_in_a_step(*control) || is_collective(*control)) node->remove_control(control);
      }
      if (is_rematerialized(*node)) set_devices(*node, {});
    }
  }

  void place_node(Node& node) {
    const int place = place_of(node);
    const bool is_on_one_core = !is_partitioned_ || node.has_attr(kOnceAttr);
    const DeviceSet devices = is_on_one_core ? core(place) : DeviceSet();
    node.remove_attr(kOnceAttr);
    node.remove_attr(kSharedAttr);
    const size_t first_id = node.graph().id_limit();
    if (is_replica_collective(node) || is_replica_id(node)) {
      make_local_collective(node, devices_);
    } else if (is_device_end(node)) {
      make_queue_op(node, is_on_one_core ? place : 0);
    } else if (place == kHostPlace && (is_on_one_core || is_manual(node))) {
      node.set_attr(kOnHostAttr, attr::boolean(true));
    } else if (is_random_op(node) && is_seeded(node) && mesh_.num_devices() > 1) {
      // On a TPU each core draws its own numbers, whatever the seeds.
      std::vector<int64_t> seeds(mesh_.num_devices());
      for (int device = 0; device < mesh_.num_devices(); ++device)
        seeds[device] = seed_of_stream(node, is_on_one_core ? devices_.replica_of(device) : device);
      set_for_each_device(node, "seed2", attr::integers(seeds));
    }
    if (node.is("VarHandleOp")) node.set_attr(kStandaloneAttr, attr::boolean(true));
    for (std::vector<Node*> pending = {&node}; !pending.empty();) {
      Node& made = *pending.back();
      pending.pop_back();
      set_devices(made, devices);
      for_each_source(made, [&](Node& source) {
        if (source.id() >= first_id) pending.push_back(&source);
      });
    }
    for (Function* region : regions_of(node)) this->place(*region, &node);
  }

  static void set_for_each_device(Node& node, std::string_view key, const EncodedAttr& list) {
    node.set_attr(fmt::format("{}{}", kEachDevicePrefix, key), list);
    node.set_attr(kStandaloneAttr, attr::boolean(true));
  }

  void make_queue_op(Node& node, int place) {
    std::vector<std::string> names;
    for (int device = 0; device < mesh_.num_devices(); ++device)
      names.push_back(queue_name(node, devices_.physical_core(devices_.replica_of(device), place)));
    become_queue_op(node, {0, 0}, "");
    if (node.num_inputs() == 0) return;
    set_for_each_device(*node.input(0).node, "shared_name", attr::strings(names));
    node.input(0).node->set_attr(kOnHostAttr, attr::boolean(true));
  }

  // Joins the replicas that communicate within `node`. Returns whether its devices differ in what
  // they do there, so that no one function would serve them all.
  bool link(const Node& node, const Node& owner, std::vector<int>& leaders) const {
    const auto join = [&](int64_t a, int64_t b) {
      leaders[leader_of(static_cast<int>(a), leaders)] = leader_of(static_cast<int>(b), leaders);
    };
    const bool crosses_replicas = is_collective(node) && axes_of(node) == devices_.replica_axis();
    if (crosses_replicas && node.is(kPermuteOp)) {
      const std::vector<int64_t> sources = node.attr("sources").integers();
      for (int replica = 0; replica < devices_.replicas(); ++replica)
        join(replica, sources[replica]);
    } else if (crosses_replicas) {
      for (const std::vector<int>& group : groups_of(node, mesh_)) {
        for (const int replica : group) join(replica, group[0]);
      }
    }
    bool differs =
        is_collective(node) || node.has_attr(kStandaloneAttr) ||
        (is_in_a_step(node) && (devices_of(node) != devices_of(owner) ||
                                node.has_attr(kOnHostAttr) != owner.has_attr(kOnHostAttr)));
    for (Function* region : regions_of(node)) {
      for (const Node* inner : region->body().nodes()) differs |= link(*inner, owner, leaders);
    }
    return differs;
  }

  // Replicas branch and loop on their own, but for those that communicate there.
  bool form_teams(Node& owner) const {
    std::vector<int> leaders(devices_.replicas());
    std::iota(leaders.begin(), leaders.end(), 0);
    if (!link(owner, owner, leaders)) return false;
    ReplicaGroups teams(leaders.size());
    for (int replica = 0; replica < devices_.replicas(); ++replica)
      teams[leader_of(replica, leaders)].push_back(replica);
    std::erase(teams, std::vector<int>());
    set_groups(owner, devices_.replica_axis(), teams);
    return true;
  }

  void form_steps(Function& region, bool is_flat) const {
    for (Node* node : region.body().nodes()) {
      if (!is_in_a_step(*node) || is_collective(*node)) continue;
      if (has_regions(*node) && form_teams(*node)) {
        for (Function* inner : regions_of(*node)) form_steps(*inner, is_flat);
      } else if (is_flat || any_within({node}, must_stand_alone)) {
        node->set_attr(kStandaloneAttr, attr::boolean(true));
      }
    }
  }

  const ClusterDevices& devices_;
  const Mesh& mesh_;
  bool is_partitioned_;
};

}  // namespace

ClusterProgram import_cluster(const ClusterBody& body, const ClusterDevices& devices) {
  LocalProgram local{body.root().module().sibling(), devices.mesh()};
  register_local_ops(*local.module);
  RegionCopier copier(*local.module);
  for (Function* region : body.regions()) {
    for (Node* node : nodes_where(region->body(), is_replica_collective))
      note_replica_groups(
          *node, [&](Value v) { return body.source_of(v); }, devices.replicas());
    copier.bring_functions(*region);
  }
  local.entries = {{"replicas", &copier.copy(body.root())}};
  const bool is_partitioned = partition_over_cores(local, devices);
  Function& entry = *local.entries[0].function;
  entry.set_attr(kPerDeviceAttr, attr::boolean(true));
  ClusterPlacer(devices, is_partitioned).run(entry);
  return {std::move(local), is_partitioned};
}

}  // namespace graphshard
