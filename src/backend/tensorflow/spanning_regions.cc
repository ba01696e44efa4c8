// Loops and conditionals in which devices communicate. One loop serves a whole team, as loops of
// their own would wait for one another. A conditional is Switch and Merge nodes: TensorFlow's own
// lowering of an If would bring all results to one device.
#include "backend/tensorflow/region_emitter.h"
#include "local/stages/pipeline.h"

namespace graphshard {
namespace {

bool is_shared_by_all(const PerDevice& values) {
  return std::count(values.begin(), values.end(), values[0]) == std::ssize(values);
}

// Every index out of range stands for the last branch.
Value branch_taken(Builder& b, const Node& conditional, Value index) {
  const Value last = b.integer(std::ssize(regions_of(conditional)) - 1);
  return b.op("SelectV2",
              {b.op("Less", {index, b.integer(0)}), last, b.op("Minimum", {index, last})});
}

}  // namespace

Node* RegionEmitter::emit_spanning(Node& owner, Value ticket) {
  const std::vector<int> all = team_;
  const AxisList axes = axes_of(owner);
  std::vector<Node*> ends(owner.has_attr(kGroupsAttr) ? target_.num_devices() : 1);
  Span span{};
  for (const std::vector<int>& group : groups_of(owner, target_.mesh)) {
    team_ = filtered(
        all, [&](int device) { return is_one_of(target_.mesh.shard_of(device, axes), group); });
    if (team_.empty()) continue;
    span = owner.is(kLoopOp) ? emit_loop(owner, ticket) : emit_conditional(owner, ticket);
    for (const int device : running(owner)) ends[device % ends.size()] = span.end;
  }
  team_ = all;
  define_effects(std::array{&owner}, std::move(ends));
  return span.start;
}

// The first device's condition stands for the team's. Without replica groups, the verifier has
// shown that all have the same. With them, a device that would go another way is an error.
Value RegionEmitter::agreed_condition(const Node& owner, const PerDevice& conditions) {
  std::vector<Value> own = mapped(running(owner), [&](int device) { return conditions[device]; });
  if (!owner.has_attr(kGroupsAttr) || is_shared_by_all(own)) return own[0];
  for (Value& index : own) index = owner.is(kLoopOp) ? index : branch_taken(builder_, owner, index);
  const Value all = builder_.op("Pack", own);
  const Value agree =
      builder_.op("All", {builder_.op("Equal", {all, own[0]}), builder_.integer(0)});
  const Value message = builder_.string(
      fmt::format("Replicas that share a collective within '{}' disagree on its condition:",
                  owner.origin().node));
  const Value agreed = builder_.op("Identity", {own[0]});
  agreed.node->add_control(builder_.node("Assert", {agree, message, all}));
  return agreed;
}

RegionEmitter::Span RegionEmitter::emit_loop(Node& loop, Value ticket) {
  Function& body = *emitter_.library_.output().add_function("graphshard_loop_body");
  std::vector<std::vector<int>> holders;  // By operand.
  std::vector<Value> operands;
  std::vector<PerDevice> args;
  std::vector<size_t> first_operand;
  for (int i = 0; i < loop.num_inputs(); ++i) {
    const std::vector<int>& devices = holders.emplace_back(members(devices_taking(loop, i)));
    PerDevice values = values_of(loop.input(i));
    deliver(values);
    if (i == 0) values.assign(values.size(), agreed_condition(loop, values));
    // A carried tensor starts out on its device, so that it stays there.
    const bool is_carried =
        i > 0 && i < loop.num_outputs() && loop.input(i).type() != DataType::kResource;
    const bool is_shared =
        !is_carried && is_shared_by_all(mapped(devices, [&](int d) { return values[d]; }));
    first_operand.push_back(operands.size());
    PerDevice& own = args.emplace_back(values.size());
    for (const int device : devices) {
      if (is_shared && device != devices[0]) {
        own[device] = own[devices[0]];
        continue;
      }
      const bool is_elsewhere =
          is_carried && values[device].node->device() != target_.devices[device];
      operands.push_back(is_elsewhere ? on(device).op("Identity", {values[device]})
                                      : values[device]);
      own[device] = body.add_arg("carried", values[device].type())->output();
    }
  }
  first_operand.push_back(operands.size());

  if (ticket) operands.push_back(ticket);
  const Value inner_ticket = ticket ? body.add_arg("ticket", ticket.type())->output() : Value();

  ShardIndices indices;
  Function& region = *regions_of(loop)[0];
  RegionEmitter inner(emitter_, region, body.body(), "body", indices, Role::kLoopBody, team_);
  inner.emit(args, inner_ticket);
  for (int i = 0; i < loop.num_inputs(); ++i) {
    const std::vector<int>& devices = holders[i];
    PerDevice next = i < loop.num_outputs() ? inner.result(i) : args[i];
    if (i == 0) next[devices[0]] = inner.agreed_condition(loop, next);
    for (size_t k = 0; k < first_operand[i + 1] - first_operand[i]; ++k)
      body.add_result("next", emitter_.library_.pass_through(next[devices[k]]));
  }
  if (ticket) body.add_result("next", inner_ticket);
  for (Node* effect : inner.effects_for()) body.add_control_result(effect);
  note_statefulness(body);

  Node* made = builder_.on("").node(
      "While", operands,
      {{"body", attr::function({body.name()})},
       {"cond", attr::function({emitter_.library_.first_argument(types_of(operands)).name()})},
       {"parallel_iterations", attr::integer(open_iterations(loop, emitter_.program_))},
       {"_lower_using_switch_merge", attr::boolean(true)}});
  let_shapes_change(*made);
  wait_for(loop.controls(), made);
  for (int i = 0; i < loop.num_outputs(); ++i) {
    const std::vector<int>& devices = holders[i];
    PerDevice& values = values_[loop.output(i)];
    values.resize(target_.num_devices());
    const size_t count = first_operand[i + 1] - first_operand[i];
    for (size_t k = 0; k < devices.size(); ++k)
      values[devices[k]] = made->output(static_cast<int>(first_operand[i] + k % count));
  }
  if (collective_ops_) collective_ops_->put_in_order(made);
  return {made, made};
}

// A node with a dead control input is dead, so the tensors themselves need no Switch.
void RegionEmitter::gate_new_nodes(size_t first_id, Node* gate) {
  // Whoever comes after the conditional may use these too.
  absl::flat_hash_set<const Node*> always_live;
  for (const auto& [axes, indices] : indices_) {
    for (const Value index : indices) {
      if (index) always_live.insert({index.node, index.node->input(0).node});
    }
  }
  for (Node* node : builder_.graph().nodes()) {
    const auto is_gated = [&](Value input) {
      return input.node->id() >= first_id && !always_live.contains(input.node);
    };
    if (node->id() < first_id || always_live.contains(node)) continue;
    // Each input of a While or a Case enters it by itself, and none may do so alive.
    if (!node->is("While") && !node->is("Case") &&
        std::any_of(node->inputs().begin(), node->inputs().end(), is_gated))
      continue;
    node->add_control(gate);
  }
}

RegionEmitter::Span RegionEmitter::emit_conditional(Node& conditional, Value ticket) {
  const std::vector<Function*> branches = regions_of(conditional);
  std::vector<PerDevice> args;
  for (const Value input : conditional.inputs().subspan(1)) args.push_back(values_of(input));
  const Value index = agreed_condition(conditional, values_of(conditional.input(0)));
  // TensorFlow moves a switch to the device of the tensor that it passes on.
  const Value passed = target_.has_gpus ? builder_.integer(0) : index;
  Node* pick = builder_.node("_SwitchN", {passed, index},
                             {{"num_outs", attr::integer(std::ssize(branches))}});
  wait_for(conditional.controls(), pick);

  std::vector<std::vector<std::vector<Value>>> arms(
      conditional.num_outputs(), std::vector<std::vector<Value>>(target_.num_devices()));
  std::vector<Value> ends;
  for (int k = 0; k < std::ssize(branches); ++k) {
    const Value pivot = builder_.op("Identity", {pick->output(k)});
    const size_t first_id = builder_.graph().id_limit();
    RegionEmitter inner(emitter_, *branches[k], builder_.graph(),
                        fmt::format("{}/branch{}", scope_, k), indices_, Role::kBranch, team_);
    inner.emit(args, ticket);
    for (int r = 0; r < conditional.num_outputs(); ++r) {
      const PerDevice values = inner.result(r);
      const std::vector<int> devices = members(devices_holding(conditional.output(r)));
      const bool stays_put = values[devices[0]].type() == DataType::kResource;
      for (const int device : devices) {
        arms[r][device].push_back(
            (stays_put ? builder_.on("") : on(device)).op("Identity", {values[device]}));
      }
    }
    gate_new_nodes(first_id, pivot.node);
    ends.push_back(builder_.op("Identity", {pivot}));
    for (Node* effect : inner.effects_for()) ends.back().node->add_control(effect);
  }
  for (int r = 0; r < conditional.num_outputs(); ++r) {
    PerDevice& merged = values_[conditional.output(r)];
    merged.resize(target_.num_devices());
    for (const int device : members(devices_holding(conditional.output(r))))
      merged[device] = builder_.on(arms[r][device][0].node->device()).op("Merge", arms[r][device]);
  }
  return {pick, builder_.node("Identity", {builder_.op("Merge", ends)})};
}

}  // namespace graphshard
