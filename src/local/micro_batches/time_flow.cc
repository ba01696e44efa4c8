#include "local/micro_batches/time_flow.h"

#include "local/effects.h"
#include "local/micro_batches/time_axis.h"
#include "local/region_builder.h"
#include "local/replication.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

Value time_index(Builder& b, const Mesh& mesh) {
  return b.op(kShardIndexOp, {},
              {{"axes", attr::integers(mesh.time_axis().to_vector())},
               {"T", attr::type(DataType::kInt64)}});
}

// Where a handle goes from this edge, into a region or out of one.
std::vector<Value> handles_after(Use use,
                                 const absl::flat_hash_map<const Function*, Node*>& owners) {
  Node& user = *use.user;
  std::vector<Value> next;
  if (is_function_result(user)) {
    Function& region = *user.graph().function();
    if (Node* owner = value_or(owners, &region))
      next = {owner->output(place_in(region.results(), user))};
    return next;
  }
  if (!has_regions(user)) return user.outputs();
  const int arg = use.input - operand_for_arg(user, 0);
  for (Function* region : regions_of(user)) next.push_back(region->args()[arg]->output());
  if (arg < num_carried(user)) next.push_back(user.output(arg));
  return next;
}

}  // namespace

TimeFlow::TimeFlow(LocalProgram& program) : program_(program) {
  register_op(*program.module, kCollectOp, {"input:T"}, "list:Tlist");
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      if (has_regions(*node) && may_repeat(*node)) pass_in_time(*node);
    }
  }
  const Replication replication(program);
  const uint32_t time = program.mesh.time_axis().mask();
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      for (int r = 0; r < node->num_outputs(); ++r) {
        if ((replication.varying_axes(node->output(r)) & time) != 0)
          differing_.insert(node->output(r));
      }
    }
  }
  follow_step_resources();
  for (const Entry& entry : program.entries) {
    if (entry.is_signature) open_regions(*entry.function);
  }
}

void TimeFlow::add_twin(Node& twin, Node& original) {
  for (const Value output : original.outputs()) {
    if (differs_in_time(output)) differing_.insert(twin.output(output.index));
  }
}

bool TimeFlow::is_sink(const Node& node) const {
  return node.is(kCollectOp) || (is_collective(node) && is_along_time(node, program_.mesh));
}

bool TimeFlow::may_repeat(Node& node) const {
  return !any_within({&node}, [&](const Node& inner) {
    if (inner.has_attr(kOnceAttr) || is_sink(inner)) return true;
    // What else has state on each device reads it, checks something, or prints shards.
    const Effect effect = inner.is_stateful() ? declared_effect(inner) : Effect::kDefault;
    return effect == Effect::kWritesVariables || draws(effect);
  });
}

// The number of the micro-batch becomes an operand.
void TimeFlow::pass_in_time(Node& owner) {
  const Mesh& mesh = program_.mesh;
  const auto is_index = [&](const Node* node) { return is_along_time(*node, mesh); };
  if (!any_within({&owner}, [&](const Node& node) { return is_index(&node); })) return;
  Builder outer(owner.graph(), owner.name());
  owner.add_input(time_index(outer, mesh));
  for (Function* region : regions_of(owner)) {
    for (Node* node : region->body().nodes()) {
      if (has_regions(*node)) pass_in_time(*node);
    }
    Node* arg = region->add_arg("micro_batch", DataType::kInt64);
    for (Node* index : filtered(region->body().nodes(), is_index)) {
      region->body().replace_all_uses(index, arg);
      remove_node(program_, *index);
    }
  }
  restate_types(owner);
}

// Each micro-batch has arrays and stacks of its own, even where they would hold the same.
void TimeFlow::follow_step_resources() {
  absl::flat_hash_map<const Function*, Node*> owners;
  std::vector<Value> pending;
  absl::flat_hash_set<Value> seen;
  const auto reach = [&](const std::vector<Value>& values) {
    for (const Value value : values) {
      if (value.type() == DataType::kResource && !value.node->has_attr(kOnceAttr) &&
          seen.insert(value).second)
        pending.push_back(value);
    }
  };
  for (Function* region : regions_in(program_)) {
    for (Node* node : region->body().nodes()) {
      for (const Function* inner : regions_of(*node)) owners[inner] = node;
      if (has_trait(*node, kStepResource) && !takes_handle(*node)) reach(node->outputs());
    }
  }
  while (!pending.empty()) {
    const Value handle = pending.back();
    pending.pop_back();
    differing_.insert(handle);
    for (const Use use : uses_of(handle)) reach(handles_after(use, owners));
  }
}

void TimeFlow::open_regions(Function& region) {
  regions_.push_back(&region);
  for (Node* node : region_order(region)) {
    if (!has_regions(*node) || may_repeat(*node)) continue;
    open(*node);
    for (Function* inner : regions_of(*node)) open_regions(*inner);
  }
}

void TimeFlow::open(Node& owner) {
  const std::vector<Function*> regions = regions_of(owner);
  const std::vector<DataType> types = types_of(owner.outputs());
  std::vector<bool> gives_list;
  for (const Value output : owner.outputs()) {
    gives_list.push_back(
        differs_in_time(output) ||
        (owner.is(kLoopOp) && differs_in_time(regions[0]->args()[output.index]->output())));
  }
  for (int a = 0; a < std::ssize(regions[0]->args()); ++a) {
    const int input = operand_for_arg(owner, a);
    if (a < num_carried(owner) ? !gives_list[a] : !differs_in_time(owner.input(input))) continue;
    const DataType type = owner.input(input).type();
    const DeviceSet devices = devices_taking(owner, input);
    list_operand(owner, input, devices);
    for (Function* region : regions) {
      region->args()[a]->set_attr("T", attr::type(DataType::kVariant));
      unlist(region->args()[a]->output(), type, owner, devices);
    }
  }
  for (Function* region : regions) {
    for (int r = 0; r < std::ssize(types); ++r) {
      if (!gives_list[r]) continue;
      list_operand(*region->results()[r], 0, devices_holding(owner.output(r)));
      region->results()[r]->set_attr("T", attr::type(DataType::kVariant));
    }
    region->set_results(region->results());  // Its signature has changed.
  }
  restate_types(owner);
  for (const Value output : owner.outputs()) {
    if (gives_list[output.index])
      unlist(output, types[output.index], owner, devices_holding(output));
  }
}

void TimeFlow::list_operand(Node& user, int input, DeviceSet devices) {
  const Value element = user.input(input);
  Value& list = lists_[element];
  if (!list) {
    list = build_on(user.graph(), devices, *element.node, [&](Builder& b) {
      return b.op(kCollectOp, {element}, {{"Tlist", attr::type(DataType::kVariant)}});
    });
  }
  user.set_input(input, list);
}

// The value has become a list; its users take their micro-batch's element.
void TimeFlow::unlist(Value list, DataType element, const Node& purpose, DeviceSet devices) {
  const std::vector<Use> uses = uses_of(list);
  Graph& graph = list.node->graph();
  const size_t first_id = graph.id_limit();
  const Value own = build_on(graph, devices, purpose, [&](Builder& b) {
    return take_from_list(b, list, b.cast(time_index(b, program_.mesh), DataType::kInt32), element);
  });
  reached_from({own.node}, [&](Node& node, const auto& reach) {
    differing_.insert(node.output());
    for (const Value input : node.inputs()) {
      if (input.node->id() >= first_id &&
          (!has_no_inputs(*input.node) || input.node->is(kShardIndexOp)))
        reach(*input.node);
    }
  });
  for (const Use use : uses) use.redirect(own);
  program_.give_shape(own, list);
  program_.shapes.erase(list);
  differing_.erase(list);
  lists_[own] = list;
}

}  // namespace graphshard
