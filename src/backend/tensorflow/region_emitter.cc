#include "backend/tensorflow/region_emitter.h"

#include "analysis/compiled.h"
#include "backend/tensorflow/compiled_groups.h"
#include "backend/tensorflow/repeats.h"
#include "local/host_steps.h"
#include "local/host_work.h"

namespace graphshard {
namespace {

PerDevice outputs_of(const std::vector<Node*>& calls, int index) {
  PerDevice values(calls.size());
  for (size_t device = 0; device < calls.size(); ++device) values[device] = {calls[device], index};
  return values;
}

void take_own_attrs(const Node& local, int device, Node& made) {
  for (const Attr& list : local.attrs()) {
    if (!list.key.starts_with(kEachDevicePrefix)) continue;
    const std::vector<int64_t> numbers = list.value.integers();
    made.set_attr(list.key.substr(kEachDevicePrefix.size()),
                  numbers.empty() ? attr::string(list.value.strings()[device])
                                  : attr::integer(numbers[device]));
  }
}

}  // namespace

RegionEmitter::RegionEmitter(Emitter& emitter, Function& region, Graph& into, std::string scope,
                             ShardIndices& indices, Role role, std::vector<int> team)
    : emitter_(emitter),
      target_(emitter.target_),
      region_(region),
      scope_(std::move(scope)),
      builder_(into, scope_, target_.host),
      indices_(indices),
      role_(role),
      team_(std::move(team)),
      needs_(region) {}

std::vector<int> RegionEmitter::members(DeviceSet set) const {
  return filtered(team_, [&](int device) { return set.contains(target_.mesh, device); });
}

void RegionEmitter::emit(const std::vector<PerDevice>& args, Value ticket) {
  for (size_t i = 0; i < args.size(); ++i) values_[region_.args()[i]->output()] = args[i];
  std::vector<Step> steps = emitter_.program_.schedules.at(&region_);
  SegmentReader reader(region_.body(), emitter_.segments_.forms());
  // At the top level, more calls would cost all that they save.
  if (role_ == Role::kOutlinedEntry)
    steps = cut_into_repeats(std::move(steps), reader, target_.num_devices());
  // Collective ops run in one order, which would tie together what some runs must skip.
  if (target_.uses_collective_ops && role_ != Role::kBranch && !has_separate_results(region_))
    collective_ops_.emplace(emitter_.num_collective_ops_, target_.num_devices());
  std::vector<Segment> segments;
  for (const Step& step : steps) {
    if (step.kind == Step::Kind::kSegment) segments.push_back(reader.read(step.nodes));
  }
  size_t num_values = args.size();
  for (const Segment& segment : segments)
    num_values += segment.outputs.size() + segment.handles.size();
  values_.reserve(num_values);
  const std::vector<bool> takes_handles = emit_handles(segments);
  std::optional<StateLock> lock;
  if (!ticket && !is_per_device(emitter_.program_)) {
    lock.emplace(region_, needs_, steps, emitter_.program_, collective_ops_.has_value());
    lock->open(emitter_.lock_functions_, builder_, emitter_.needs_intact_variables_);
  }
  if (target_.has_gpus) order_.emplace(region_, steps, needs_, emitter_.program_, target_);
  for (size_t s = 0, segment = 0; s < steps.size(); ++s) {
    if (order_) order_->advance_to(s);
    if (steps[s].kind == Step::Kind::kSegment) {
      std::vector<Node*> calls = emit_segment(segments[segment], takes_handles[segment]);
      std::erase(calls, nullptr);
      if (lock) lock->note_emitted(s, calls, calls);
      if (order_) order_->add_segment(calls);
      ++segment;
    } else if (steps[s].kind == Step::Kind::kCollective) {
      emit_collective(steps[s].nodes);
    } else {
      Node& node = *steps[s].nodes[0];
      std::vector<Node*> starts = {emit_joint(node, lock ? lock->ticket_of(s) : ticket)};
      // A node that entries share must not wait for one of them.
      if (node.has_attr(kSharedAttr)) starts.clear();
      if (lock) lock->note_emitted(s, starts, effects_of(node));
    }
  }
  if (order_) order_->advance_to(steps.size());
  if (lock) releases_ = lock->close(emitter_.lock_functions_, builder_);
}

std::vector<Node*> RegionEmitter::effects_for(std::optional<size_t> result) {
  ResultSets& sets = needs_.sets();
  std::vector<Node*> all;
  std::vector<bool> is_listed(effects_.size());
  for (const Node* effect : region_.control_results()) {
    const size_t number = effect_numbers_.at(effect->controls()[0]);
    if ((result && !sets.contains(needs_.of(*effect), *result)) || is_listed[number]) continue;
    is_listed[number] = true;
    for (Node* emitted : effects_of(*effect->controls()[0])) all.push_back(emitted);
  }
  for (const StateLock::Release& release : releases_) {
    if (!result || sets.contains(release.needed_by, *result)) all.push_back(release.node);
  }
  return all;
}

// Grappler would copy a function for each constant that it is called with, so where it runs, the
// constants go through a call of their own.
const PerDevice& RegionEmitter::shard_indices(AxisList axes) {
  const auto pass_on = [](Function& f) {
    add_output(f, Builder(f.body()).op("Identity", {add_input(f, DataType::kInt64)}));
  };
  FunctionLibrary& library = emitter_.library_;
  PerDevice& indices = indices_[axes.key()];
  indices.resize(target_.num_devices());
  for (const int device : team_) {
    if (indices[device]) continue;
    Builder b = on(device);
    Value index = b.integer(target_.mesh.shard_of(device, axes), DataType::kInt64);
    if (role_ != Role::kOutlinedEntry)
      index = library.call(b, library.shared("opaque", "shard_index", pass_on), {index})->output();
    indices[device] = index;
  }
  return indices;
}

const PerDevice& RegionEmitter::values_of(Value value) {
  if (const auto known = values_.find(value); known != values_.end()) return known->second;
  const Node& node = *value.node;
  if (node.is(kShardIndexOp)) return shard_indices(axes_of(node));
  PerDevice made(target_.num_devices());
  if (!names_variable(node)) {
    made.assign(made.size(), builder_.constant(node.attr("value").tensor().bytes()));
    return values_[value] = std::move(made);
  }
  for (const int device : running(node)) {
    made[device] = emitter_.segments_.make_handle(node, device, builder_.graph())->output();
    emitter_.library_.place(*made[device].node, device);
  }
  return values_[value] = std::move(made);
}

void RegionEmitter::define_effects(std::span<Node* const> nodes, std::vector<Node*> emitted) {
  for (const Node* node : nodes) effect_numbers_[node] = effects_.size();
  effects_.push_back(std::move(emitted));
}

std::vector<Node*> RegionEmitter::effects_of(const Node& node) const {
  const std::vector<Node*>& all = effects_[effect_numbers_.at(&node)];
  if (all.size() == 1) return all;
  std::vector<Node*> own = mapped(running(node), [&](int device) { return all[device]; });
  own.erase(std::unique(own.begin(), own.end()), own.end());
  return own;
}

// A device waits for its own earlier node, or for its counterparts in another device set.
void RegionEmitter::wait_on_each_device(std::span<Node* const> earlier, const Node& local,
                                        const std::vector<Node*>& users) const {
  absl::flat_hash_set<size_t> seen;
  for (const Node* node : earlier) {
    if (!seen.insert(effect_numbers_.at(node)).second) continue;
    const std::vector<Node*>& effects = effects_[effect_numbers_.at(node)];
    const AxisList axes =
        AxisList::of_mask(devices_of(*node).axes.mask() | devices_of(local).axes.mask());
    for (const int device : running(local)) {
      for (int place = 0; place < target_.mesh.num_shards(axes); ++place) {
        Node* effect = effects[target_.mesh.neighbour(device, axes, place) % effects.size()];
        if (effect != nullptr) users[device]->add_control(effect);
      }
    }
  }
}

void RegionEmitter::wait_for(std::span<Node* const> earlier, Node* user) const {
  absl::flat_hash_set<size_t> seen;
  std::vector<Node*> all;
  for (const Node* node : earlier) {
    if (!seen.insert(effect_numbers_.at(node)).second) continue;
    for (Node* effect : effects_of(*node)) all.push_back(effect);
  }
  wait_for_devices(*user, all);
}

// Returns which segments take their handles as arguments: those whose function must suit several
// sets of variables. One call on each device makes all of these.
std::vector<bool> RegionEmitter::emit_handles(const std::vector<Segment>& segments) {
  absl::flat_hash_map<uint32_t, int> repeats;
  for (const Segment& segment : segments) ++repeats[segment.form];
  std::vector<bool> takes_handles;
  // Each GPU has its own copy of a function that names a variable on the host, so those stand
  // apart, as those of each stage do.
  std::map<std::tuple<bool, uint32_t, int>, std::vector<Node*>> groups;
  const auto is_on_host = [](const Node* handle) { return handle->has_attr(kOnHostAttr); };
  for (const Segment& segment : segments) {
    takes_handles.push_back(repeats[segment.form] > 1 ||
                            std::ranges::any_of(segment.handles, is_on_host) ||
                            !emitter_.segments_.has_even_variables(segment));
    for (Node* handle : segment.handles) {
      if (takes_handles.back() && values_.try_emplace(handle->output()).second)
        groups[{is_on_host(handle), devices_of(*handle).axes.key(), devices_of(*handle).place}]
            .push_back(handle);
    }
  }
  for (const auto& [key, handles] : groups) {
    const std::vector<Function*> makers = emitter_.segments_.handle_makers(handles);
    std::vector<Node*> calls(target_.num_devices());
    for (const int device : running(*handles[0])) {
      Builder b = on(device);
      calls[device] = emitter_.library_.call(b, *makers[device], {});
    }
    for (int i = 0; i < std::ssize(handles); ++i)
      values_[handles[i]->output()] = outputs_of(calls, i);
  }
  return takes_handles;
}

std::vector<Node*> RegionEmitter::emit_segment(const Segment& segment, bool takes_handles) {
  if (!target_.is_one_site() && segment.nodes[0]->has_attr(kAtSourceAttr))
    return emit_at_source(segment);
  Function& function = emitter_.segments_.function_for(segment, takes_handles);
  std::vector<Value> operands = segment.inputs;
  for (size_t i = 0; takes_handles && i < segment.handles.size(); ++i)
    operands.push_back(segment.handles[i]->output());
  std::vector<std::vector<Value>> inputs(target_.num_devices(), operands);
  PerDevice values;
  for (size_t i = 0; i < operands.size(); ++i) {
    values = values_of(operands[i]);
    deliver(values);
    for (size_t device = 0; device < values.size(); ++device) inputs[device][i] = values[device];
  }
  const bool is_host_step = segment.nodes[0]->has_attr(kHostStepAttr);
  std::vector<Node*> calls(target_.num_devices());
  for (const int device : running(*segment.nodes[0])) {
    Builder b = is_host_step ? builder_.on(target_.hosts[device]) : on(device);
    calls[device] = emitter_.library_.call(b, function, inputs[device]);
  }
  wait_on_each_device(segment.waits_for, *segment.nodes[0], calls);
  return define_results(segment, std::move(calls));
}

std::vector<Node*> RegionEmitter::define_results(const Segment& segment, std::vector<Node*> calls) {
  for (int i = 0; i < std::ssize(segment.outputs); ++i)
    values_[segment.outputs[i]] = outputs_of(calls, i);
  define_effects(segment.effects, calls);
  return calls;
}

void RegionEmitter::emit_collective(std::span<Node* const> nodes) {
  EmittedCollective record{nodes[0]->op(), axes_of(*nodes[0]), 0, {}, &region_};
  std::vector<std::vector<PerDevice>> operands;
  for (const Node* node : nodes) {
    operands.emplace_back();
    for (const Value input : node->inputs()) operands.back().push_back(values_of(input));
    record.bytes += static_cast<double>(node->attr(kBytesAttr).integer());
    record.origins.push_back(node->origin());
  }
  Builder builder(builder_.graph(), fmt::format("{}/{}", scope_, nodes[0]->op().substr(1)));
  const size_t first_id = builder_.graph().id_limit();
  std::vector<PerDevice> results =
      emit_collectives(nodes, operands, team_, target_, emitter_.library_, builder,
                       collective_ops_ ? &*collective_ops_ : nullptr);
  if (order_) order_->add_collective(results, first_id);
  for (size_t i = 0; i < nodes.size(); ++i) values_[nodes[i]->output()] = std::move(results[i]);
  emitter_.collectives_.push_back(std::move(record));
}

Node* RegionEmitter::emit_joint(Node& node, Value ticket) {
  if (node.has_attr(kStandaloneAttr)) return emit_standalone(node);
  if (has_regions(node)) return emit_spanning(node, ticket);
  return node.has_attr(kOpensWritesAttr) && ticket ? emit_write_barrier(node, ticket)
                                                   : emit_once(node);
}

Node* RegionEmitter::emit_standalone(Node& node) {
  Graph& graph = builder_.graph();
  const auto operand = [&](Value input, int device) {
    if (!input.node->is("Const") || is_in_a_step(*input.node)) return values_of(input)[device];
    Value& own = device_constants_[{input, device}];
    if (!own) own = on(device).constant(input.node->attr("value").tensor().bytes());
    return own;
  };
  const std::vector<int> devices = running(node);
  Node* first = emitter_.library_.copy(node, graph);
  std::vector<Node*> copies(target_.num_devices());
  for (const int device : devices) {
    Node* copy = copies[device] = device == devices[0] ? first : graph.add_copy(*first, "copy");
    copy->rename(fmt::format("{}/device_{}/{}", scope_, device, node.name()));
    copy->set_inputs(mapped(node.inputs(), [&](Value input) { return operand(input, device); }));
    if (copy == first && has_regions(node)) emitter_.segments_.convert_regions(node, *copy);
    take_own_attrs(node, device, *copy);
    copy->set_device(node.has_attr(kOnHostAttr) ? target_.host : target_.devices[device]);
    // An op on a resource runs where that is.
    if (takes_handle(node) && functions_named_by(node).empty()) copy->set_device("");
  }
  wait_on_each_device(node.controls(), node, copies);
  for (const Value output : node.outputs()) values_[output] = outputs_of(copies, output.index);
  define_effects(std::array{&node}, std::move(copies));
  return first;
}

Node* RegionEmitter::emit_write_barrier(Node& barrier, Value ticket) {
  LockFunctions& functions = emitter_.lock_functions_;
  Node* made = barrier.attr(kOpensWritesAttr).boolean() ? functions.begin_writes(builder_, ticket)
                                                        : functions.end_writes(builder_, ticket);
  wait_for(barrier.controls(), made);
  define_effects(std::array{&barrier}, {made});
  return made;
}

Node* RegionEmitter::emit_once(Node& node) {
  std::vector<Value> inputs;
  std::string key(node.attr(kSharedAttr).string());
  for (const Value input : node.inputs()) {
    inputs.push_back(values_of(input)[0]);
    if (!key.empty()) key += " " + inputs.back().name();
  }
  Node* unshared = nullptr;
  Node*& made = key.empty() ? unshared : emitter_.shared_nodes_[key];
  if (made == nullptr) {
    made = emitter_.library_.copy(node, builder_.graph());
    made->rename(fmt::format("{}/{}", scope_, node.name()));
    made->set_device(node.has_attr(kOnFirstGpuAttr) ? target_.devices[0] : target_.host);
    if (node.has_attr(kHolderAttr)) {
      const int64_t holder = node.attr(kHolderAttr).integer() % target_.num_devices();
      made->set_device(target_.has_gpus ? target_.hosts[holder] : target_.devices[holder]);
    }
    made->set_inputs(inputs);
    if (is_compiled(node)) {
      compile_alone(*made, emitter_.library_);
    } else if (node.has_attr(kOnFirstGpuAttr) && find_tensorflow_op(node.op()) == nullptr) {
      emitter_.library_.allow_cpu_kernel(*made);
    }
    wait_for(node.controls(), made);
  }
  for (const Value output : node.outputs())
    values_[output].assign(target_.num_devices(), made->output(output.index));
  define_effects(std::array{&node}, {made});
  return made;
}

}  // namespace graphshard
