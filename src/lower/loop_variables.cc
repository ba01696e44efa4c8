#include "lower/loop_variables.h"

#include <absl/container/flat_hash_set.h>

#include <memory>

#include "analysis/frames.h"
#include "emit/function_library.h"
#include "ir/call_graph.h"
#include "ir/traversal.h"
#include "lower/flat_shards.h"
#include "lower/rewiring.h"
#include "lower/sources.h"
#include "passes/functional_ops.h"
#include "passes/node_lists.h"
#include "passes/variable_references.h"
#include "support/wire.h"

namespace graphshard {
namespace {

std::string variable_key(const Node& handle) {
  return fmt::format("{} {} {}", handle.device(), handle.attr("container").string(),
                     shared_name_of(handle));
}

bool is_invariant_enter(const Node& node) {
  return node.is("Enter") && node.attr("is_constant").boolean();
}

// Where a handle is put to use, past any identities.
std::vector<Use> final_uses(Value handle) {
  std::vector<Use> found;
  for (std::vector<Use> pending = uses_of(handle); !pending.empty();) {
    const Use use = pending.back();
    pending.pop_back();
    if (!use.user->is("Identity")) {
      found.push_back(use);
      continue;
    }
    for (const Use further : uses_of(use.user->output())) pending.push_back(further);
  }
  return found;
}

// Whether a While's body hands the value on as it is, and nothing else of the While looks at it.
bool only_passes_through(Node& loop, int number) {
  check_regions(loop);
  return hands_on(function_in_attr(loop, "body"), number) &&
         final_uses(function_in_attr(loop, "cond").args()[number]->output()).empty() &&
         final_uses(loop.output(number)).empty();
}

// Such an error is how input ends, and the steps before it must count.
bool fails_by_design(const Node* node) {
  const std::string_view op = node->op();
  const bool takes_next = op.find("GetNext") != std::string_view::npos && !op.ends_with("Optional");
  return takes_next || op.starts_with("QueueDequeue") || op.starts_with("ReaderRead") ||
         op.ends_with("CountUpTo") || op.ends_with("PyFunc") || op == "Assert";
}

Value read_of(Builder& b, Value handle, const HeldInShards& held) {
  return b.op("ReadVariableOp", {handle}, {{"dtype", attr::type(held.variable.type)}});
}

void take_shards(Function& function, const HeldInShards& held, const ClusterDevices& devices) {
  Builder b(function.body());
  const FlatShards shards(held.variable.shape, devices.replicas());
  Value whole;
  for (int replica = 0; replica < devices.replicas(); ++replica) {
    if (replica < std::ssize(held.handles))
      whole = read_of(b, function.add_arg("variable", DataType::kResource)->output(), held);
    Builder own = b.on(devices.device(replica, 0));
    const Value shard = shards.shard_of(own, whole, replica);
    function.add_control_result(
        b.node("AssignVariableOp", {held.lasting_shard(b, devices, replica), shard}));
  }
}

void join_shards(Function& function, const HeldInShards& held, const ClusterDevices& devices) {
  Builder b(function.body());
  std::vector<Value> shards;
  for (int replica = 0; replica < devices.replicas(); ++replica) {
    const Value handle = held.lasting_shard(b, devices, replica);
    shards.push_back(read_of(b, handle, held));
    Node* freed = b.node("DestroyResourceOp", {handle});
    freed->add_control(shards.back().node);
    function.add_control_result(freed);
  }
  Builder first = b.on(devices.device(0, 0));
  const Value whole = FlatShards(held.variable.shape, devices.replicas()).join(first, shards);
  for (size_t i = 0; i < held.handles.size(); ++i) {
    const Value handle = function.add_arg("variable", DataType::kResource)->output();
    function.add_control_result(b.node("AssignVariableOp", {handle, whole}));
  }
}

// One node needs no tying to the TF1 loop or branch around it, as the constants would.
Node* call_for_each(Graph& graph, std::string_view name, decltype(take_shards) work,
                    const std::vector<HeldInShards>& variables, const ClusterDevices& devices) {
  Function& function = *graph.module().add_function(fmt::format("graphshard_{}", name));
  std::vector<Value> operands;
  for (const HeldInShards& held : variables) {
    work(function, held, devices);
    operands.insert(operands.end(), held.handles.begin(), held.handles.end());
  }
  function.set_attr("_noinline", attr::boolean(true));
  note_statefulness(function);
  Builder outer(graph, name);
  return partitioned_call(outer, function, operands);
}

void wait_as(const Node& node, Node& waiter) {
  for (const Value input : node.inputs()) {
    if (!is_function_arg(*input.node)) waiter.add_control(input.node);
  }
  for (Node* control : node.controls()) waiter.add_control(control);
}

// Callers may fetch the end of a loop by its name, so a new node takes that over.
void hold_back(Node& end, Node& joined) {
  const std::vector<Use> uses(end.uses().begin(), end.uses().end());
  const auto is_handle = [](Value value) { return value.type() == DataType::kResource; };
  std::vector<Value> values = end.outputs();
  // One node cannot hand on the handles of several devices.
  const auto tensor = std::find_if_not(values.begin(), values.end(), is_handle);
  if (tensor != values.end())
    std::replace_if(values.begin(), values.end(), is_handle, Value(*tensor));
  const std::string name(end.name());
  end.rename(name + "/in_shards");
  Node* held = Builder(end.graph()).named(name, "NoOp", {});
  become_identity(*held, values);
  held->add_control(&joined);
  for (const Use use : uses) {
    if (use.is_control()) {
      use.user->remove_control(&end);
      use.user->add_control(held);
    } else if (const Value used = use.user->input(use.input); !is_handle(used)) {
      use.user->set_input(use.input, held->output(used.index));
    } else if (!is_function_result(*use.user)) {
      use.user->add_control(held);
    }
  }
  joined.add_control(&end);
}

}  // namespace

// The loops around one cluster. A loop is known by its While, or by its first Enter.
class LoopVariables::Surroundings {
 public:
  explicit Surroundings(const LoopVariables& all) : all_(all) {}

  // All edges that come into the loop start at these nodes' inputs.
  const std::vector<Node*>& gates(Node& gate) {
    const LoopFrame* frame = frame_of(gate);
    std::vector<Node*>& known = gates_[frame != nullptr ? static_cast<const void*>(frame) : &gate];
    if (!known.empty()) return known;
    if (frame == nullptr) return known = {&gate};
    for (Node* member : frame->members) {
      if (flow_op(*member) == FlowOp::kEnter) known.push_back(member);
    }
    return known;
  }

  bool has_other_entrance(Entrance entrance) {
    const std::vector<Node*>& all_gates = gates(*entrance.user);
    const auto [counts, is_new] = entrances_by_origin_.try_emplace(all_gates[0]);
    for (size_t i = 0; is_new && i < all_gates.size(); ++i) {
      for (const Value input : all_gates[i]->inputs()) {
        if (input.type() == DataType::kResource) ++counts->second[all_.origin_of(input)];
      }
    }
    return counts->second[all_.origin_of(entrance.user->input(entrance.input))] > 1;
  }

  bool may_end_early(Node& gate) {
    const auto [known, is_new] = ends_early_.try_emplace(gates(gate)[0]);
    if (!is_new) return known->second;
    const LoopFrame* frame = frame_of(gate);
    std::vector<Node*> inside = frame != nullptr ? gate.graph().nodes() : std::vector{&gate};
    std::erase_if(inside, [&](const Node* node) {
      const LoopFrame* own = frame != nullptr ? frames_[&gate.graph()]->frame_of(*node) : nullptr;
      while (own != nullptr && own != frame) own = own->parent;
      return own != frame;
    });
    inside = with_reachable_nodes(std::move(inside));
    return known->second = std::any_of(inside.begin(), inside.end(), fails_by_design);
  }

  // The nodes by which the loop hands out what depends on these gates.
  std::vector<Node*> ends(std::vector<Node*> reached) {
    const LoopFrame* frame = frame_of(*reached[0]);
    if (frame == nullptr) return {reached[0]};
    absl::flat_hash_set<const Node*> seen;
    for (size_t next = 0; next < reached.size(); ++next) {
      for (const Use use : reached[next]->uses()) {
        if (seen.insert(use.user).second) reached.push_back(use.user);
      }
    }
    std::vector<Node*> exits = frame->members;
    std::erase_if(exits,
                  [&](const Node* node) { return !node->is("Exit") || !seen.contains(node); });
    return exits;
  }

 private:
  const LoopFrame* frame_of(const Node& gate) {
    if (!gate.is("Enter")) return nullptr;
    std::unique_ptr<LoopFrames>& frames = frames_[&gate.graph()];
    if (frames == nullptr) frames = std::make_unique<LoopFrames>(gate.graph());
    return frames->frame_of(gate);
  }

  const LoopVariables& all_;
  absl::flat_hash_map<const Graph*, std::unique_ptr<LoopFrames>> frames_;
  std::map<const void*, std::vector<Node*>> gates_;
  absl::flat_hash_map<const Node*, absl::flat_hash_map<Value, int>> entrances_by_origin_;
  absl::flat_hash_map<const Node*, bool> ends_early_;
};

Value HeldInShards::lasting_shard(const Builder& b, const ClusterDevices& devices,
                                  int replica) const {
  const int64_t length = FlatShards(variable.shape, devices.replicas()).length(replica);
  return b.on(devices.device(replica, 0))
      .op("VarHandleOp", {},
          {{"dtype", attr::type(variable.type)},
           {"shape", attr::shape(StaticShape::of({length}))},
           {"shared_name", attr::string(fmt::format("{}/shard_{}", name, replica))}});
}

LoopVariables::LoopVariables(Module& module, const std::vector<Function*>& entries) {
  for (const Function* entry : entries) callers_[entry].push_back(nullptr);
  for (Function* function : module.functions()) {
    for (int i = 0; i < std::ssize(function->args()); ++i) arg_numbers_[function->args()[i]] = i;
  }
  for (Node* node : all_nodes(module)) {
    for (const Function* function : functions_named_by(*node)) callers_[function].push_back(node);
    if (node->is("VarHandleOp")) ++handles_by_name_[variable_key(*node)];
  }
}

// Null unless one While has the graph for its body, or one call runs it.
Node* LoopVariables::sole_caller(const Graph& graph) const {
  const auto callers = callers_.find(graph.function());
  if (callers == callers_.end() || callers->second.size() != 1) return nullptr;
  Node* caller = callers->second[0];
  if (caller == nullptr || caller->num_inputs() != std::ssize(graph.function()->args()))
    return nullptr;
  const Function* runs =
      caller->is("While") ? &function_in_attr(*caller, "body") : called_function(*caller);
  return runs == graph.function() ? caller : nullptr;
}

Value LoopVariables::origin_of(Value handle) const {
  // Only recursion goes on for longer.
  for (size_t calls = 0; calls <= callers_.size(); ++calls) {
    handle = original_handle(handle);
    const Node* caller =
        is_function_arg(*handle.node) ? sole_caller(handle.node->graph()) : nullptr;
    if (caller == nullptr) break;
    handle = caller->input(arg_numbers_.at(handle.node));
  }
  return handle;
}

StaticShape LoopVariables::declared_shape(Value handle) const {
  const Node& origin = *origin_of(handle).node;
  if (origin.is("VarHandleOp")) return origin.attr("shape").shape();
  // An ArgDef's handle_data.
  const std::string_view held =
      is_function_arg(origin) ? bytes_field(origin.source_bytes(), 7) : "";
  return held.empty() ? StaticShape() : StaticShape::decode(bytes_field(held, 2));
}

// From the innermost loop outwards, for as long as `use` is the handle's only one.
std::vector<LoopVariables::Entrance> LoopVariables::entrances(Use use, Surroundings& loops) const {
  const Node& origin = *origin_of(use.user->input(use.input)).node;
  if (origin.is("VarHandleOp") && handles_by_name_.at(variable_key(origin)) > 1) return {};
  std::vector<Entrance> found;
  for (absl::flat_hash_set<const Node*> passed; passed.insert(use.user).second;) {
    Node& source = *skip_identities(use.user->input(use.input)).node;
    Node* gate = is_function_arg(source)      ? sole_caller(source.graph())
                 : is_invariant_enter(source) ? &source
                                              : nullptr;
    if (gate == nullptr) break;
    use = {gate, gate == &source ? 0 : arg_numbers_.at(&source)};
    const bool is_loop = gate->is("While");
    if (final_uses(source.output()).size() != (is_loop ? 2 : 1) ||
        (is_loop && !only_passes_through(*gate, use.input)) || loops.has_other_entrance(use))
      break;
    if (!is_loop && gate != &source) continue;
    if (loops.may_end_early(*gate)) break;
    found.push_back(use);
  }
  return found;
}

void LoopVariables::split_around_loops(Node& cluster, const ClusterDevices& devices,
                                       std::span<HeldInShards* const> variables) {
  struct Loop {
    std::vector<HeldInShards> variables;  // With their handles outside.
    std::vector<Node*> gates;
  };
  Surroundings loops(*this);
  absl::flat_hash_map<Value, int> inputs;
  for (int i = 0; i < cluster.num_inputs(); ++i) inputs[cluster.input(i)] = i;
  std::map<size_t, Loop> by_depth;
  for (HeldInShards* held : variables) {
    std::vector<std::vector<Entrance>> paths;
    size_t depth = SIZE_MAX;
    for (const Value handle : held->handles) {
      paths.push_back(entrances({&cluster, inputs.at(handle)}, loops));
      depth = std::min(depth, paths.back().size());
    }
    if (depth == 0) continue;
    held->is_split_by_loop = true;
    Loop& loop = by_depth[depth];
    loop.variables.push_back({held->variable, held->name, {}});
    for (const std::vector<Entrance>& path : paths) {
      const Entrance entrance = path[depth - 1];
      loop.variables.back().handles.push_back(entrance.user->input(entrance.input));
      loop.gates.push_back(entrance.user);
    }
  }
  for (const auto& [depth, loop] : by_depth) {
    Graph& graph = loop.gates[0]->graph();
    const std::vector<Node*> ends = loops.ends(loop.gates);
    const std::vector<Node*> needed = needed_in_order(graph, ends);
    const absl::flat_hash_set<const Node*> is_needed(needed.begin(), needed.end());
    Node* taken = call_for_each(graph, "take_shards", take_shards, loop.variables, devices);
    for (const Node* gate : loops.gates(*loop.gates[0])) {
      if (is_needed.contains(gate)) wait_as(*gate, *taken);
    }
    for (Node* gate : loop.gates) gate->add_control(taken);
    Node* joined = call_for_each(graph, "join_shards", join_shards, loop.variables, devices);
    joined->add_control(taken);
    for (Node* end : ends) hold_back(*end, *joined);
  }
}

}  // namespace graphshard
