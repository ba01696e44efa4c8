#include "tpu/import/cluster_variables.h"

#include <farmhash.h>

#include <set>
#include <utility>

#include "ir/diagnostics.h"
#include "passes/variable_references.h"
#include "tpu/import/flat_shards.h"
#include "tpu/import/sources.h"
#include "tpu/import/tiling.h"

namespace graphshard {
namespace {

constexpr int64_t kTicketKey = 0;

}  // namespace

bool is_partitioned(Value handle) { return handle.node->op().starts_with("TPUPartitionedInput"); }

ClusterVariables::ClusterVariables(Function& function, std::string name,
                                   const ClusterDevices& devices)
    : function_(function),
      name_(std::move(name)),
      devices_(devices),
      builder_(function.body(), "variables") {}

Value ClusterVariables::captured(Value outer) {
  Value& inner = captures_[outer];
  if (!inner) {
    inner = function_.add_arg("input", without_ref(outer.type()))->output();
    inputs_.push_back(outer);
  }
  return inner;
}

// After an error, TensorFlow frees a lock when the lock's own device has stopped. So one lock gives
// the order, and one on each device keeps a step from meeting what is left of one that failed.
//
// TensorFlow also frees a mutex when a step that only waits for it is cancelled. Steps wait at the
// first lock, so that rarely frees the others. Where it does, the step that is overtaken finds
// another's ticket in the table, and fails before it stores anything.
void ClusterVariables::lock() {
  Builder host = builder_.on(devices_.target().host);
  const auto take = [&](Builder b, std::string_view role) {
    const std::string name = fmt::format("graphshard/cluster_lock/{}", role);
    const Value mutex = b.op("MutexV2", {}, {{"shared_name", attr::string(name)}});
    return locks_.emplace_back(b.op("MutexLock", {mutex})).node;
  };
  Node* taken = take(host, "turn");
  std::set<std::string> devices;
  for (int replica = 0; replica < devices_.replicas(); ++replica)
    devices.insert(devices_.device(replica, 0));
  // Always in one order, or two steps that are past the first lock could wait for each other.
  for (const std::string& device : devices) {
    Node* earlier = std::exchange(taken, take(builder_.on(device), device));
    taken->add_control(earlier);
  }

  table_ = host.op("MutableHashTableV2", {},
                   {{"shared_name", attr::string("graphshard/cluster_lock/ticket")},
                    {"key_dtype", attr::type(DataType::kInt64)},
                    {"value_dtype", attr::type(DataType::kDouble)}});
  // With op determinism on, TensorFlow refuses to draw without a seed.
  ticket_ = host.op("RandomUniform", {host.integers({})},
                    {{"dtype", attr::type(DataType::kDouble)}, {"seed", attr::integer(own_key())}});
  locked_ = set_row(kTicketKey, ticket_, taken);
}

int64_t ClusterVariables::own_key() const {
  return static_cast<int64_t>(util::Fingerprint32(name_.data(), name_.size())) + 1;
}

Node* ClusterVariables::set_row(int64_t key, Value value, Node* after) {
  Builder host = builder_.on(devices_.target().host);
  Node* set =
      host.node("LookupTableInsertV2", {table_, host.integer(key, DataType::kInt64), value});
  set->add_control(after);
  return set;
}

Value ClusterVariables::row_is(int64_t key, Value value, Node* after) {
  Builder host = builder_.on(devices_.target().host);
  const Value row = host.op("LookupTableFindV2", {table_, host.integer(key, DataType::kInt64),
                                                  host.number(-1, DataType::kDouble)});
  row.node->add_control(after);
  return host.op("Equal", {row, value});
}

// A deadline can stop a step between the stores of two devices. The cluster's row in the table is
// 1 while it stores, and a step that finds it so gives all copies the first one's value.
void ClusterVariables::realign(const std::vector<Mirror>& mirrors) {
  if (mirrors.empty()) return;
  Builder host = builder_.on(devices_.target().host);
  is_storing_ = host.number(1, DataType::kDouble);
  const Value was_stopped = row_is(own_key(), is_storing_, locked_);
  Node* branch = host.node("Switch", {was_stopped, was_stopped});
  const Value pivot = host.op("Identity", {branch->output(1)});
  const Value end = host.op("Identity", {pivot});
  for (const auto& [handles, type] : mirrors) {
    const Value first = read(captured(handles[0]), type, pivot.node);
    for (const Value other : std::span(handles).subspan(1))
      end.node->add_control(builder_.node("AssignVariableOp", {captured(other), first}));
  }
  locked_ = host.node("Identity", {host.op("Merge", {branch->output(0), end})});
}

Node* ClusterVariables::assert_lock_is_kept(Node* done) {
  Builder host = builder_.on(devices_.target().host);
  const Value message = host.string(
      "graphshard: when a waiting step was cancelled, TensorFlow let another run beside this one. "
      "This step has stored nothing, and may be run again.");
  return host.node("Assert", {row_is(kTicketKey, ticket_, host.after({done, locked_})), message});
}

Value ClusterVariables::read(Value handle, DataType type, Node* after) {
  const Value value = builder_.op("ReadVariableOp", {handle}, {{"dtype", attr::type(type)}});
  if (after != nullptr) value.node->add_control(after);
  return value;
}

// A variable in pieces on several cores is worked on whole, and cut again at the end.
Value ClusterVariables::initial_value(Value source, DataType type) {
  if (!is_partitioned(source)) return read(captured(source), type, locked_);
  const Node& partitioned = *source.node;
  const Tiling tiling = Tiling::of_partitioned(partitioned, partitioned.num_inputs());
  std::vector<Value> pieces;
  for (const Value piece : partitioned.inputs())
    pieces.push_back(read(captured(piece), type, locked_));
  return tiling.join(builder_, pieces);
}

// tf.saved_model.load changes shared names, and then the containers keep these apart.
Value ClusterVariables::new_variable(Value initial, DataType type, const StaticShape& shape,
                                     int replica) {
  const std::string container = fmt::format("{}_{}", name_, num_variables_++);
  const Value handle = builder_.on(devices_.device(replica, 0))
                           .op("VarHandleOp", {},
                               {{"dtype", attr::type(type)},
                                {"shape", attr::shape(shape)},
                                {"container", attr::string(container)},
                                {"shared_name", attr::string(kAnonymousVariable)}});
  if (initial) first_writes_.push_back(builder_.node("AssignVariableOp", {handle, initial}));
  return handle;
}

Value ClusterVariables::handle_for(Value source, const VariableUse& use, int replica) {
  if (is_partitioned(source)) {
    const Node& partitioned = *source.node;
    const int64_t tiles =
        StaticShape::of(partitioned.attr("partition_dims").integers()).num_elements();
    if (partitioned.attr("is_packed").boolean() && tiles > 1)
      fail_at(partitioned, "a packed variable has one tile, so its others are unknown");
    const bool is_replicated =
        Tiling::of_partitioned(partitioned, partitioned.num_inputs()).num_tiles() == 1;
    if (!use.is_written && (is_replicated || use.type == DataType::kInvalid))
      return captured(partitioned.input(0));
  } else if (!use.is_written) {
    return captured(source);
  }
  const Value variable = original_handle(source);
  const auto [place, is_new] = places_in_copies_.try_emplace(variable, copies_.size());
  if (is_new) copies_.push_back({source, use});
  Copies& copies = copies_[place->second];
  copies.use.is_written |= use.is_written;
  if (!copies.initial && !use.is_overwritten) copies.initial = initial_value(source, use.type);
  Value& handle = handles_[{variable, replica}];
  if (!handle) {
    handle = new_variable(copies.initial, use.type, use.shape, replica);
    copies.handles.push_back(handle);
  }
  return handle;
}

std::vector<Value> ClusterVariables::shard_handles(const std::vector<Value>& sources,
                                                   const SplitVariable& variable) {
  const FlatShards flat(variable.shape, devices_.replicas());
  Shards& shards = shards_.emplace_back(Shards{sources, variable});
  Value whole;
  for (int replica = 0; replica < devices_.replicas(); ++replica) {
    if (replica < std::ssize(sources)) whole = initial_value(sources[replica], variable.type);
    Builder own = builder_.on(devices_.device(replica, 0));
    shards.handles.push_back(new_variable(flat.shard_of(own, whole, replica), variable.type,
                                          StaticShape::of({flat.length(replica)}), replica));
  }
  return shards.handles;
}

void ClusterVariables::hold_back(std::vector<PerDevice>& args) {
  if (locked_ != nullptr) first_writes_.push_back(locked_);
  if (first_writes_.empty()) return;
  Node* ready = builder_.on(devices_.target().host).after(first_writes_);
  absl::flat_hash_map<Value, Value> held;
  for (PerDevice& values : args) {
    for (Value& value : values) {
      if (value.type() != DataType::kResource) continue;
      Value& later = held[value];
      if (!later) {
        later = builder_.op("Identity", {value});
        later.node->add_control(ready);
      }
      value = later;
    }
  }
}

Node* ClusterVariables::assert_agreement(Value source, const std::vector<Value>& values) {
  Builder b = builder_.on(devices_.target().host);
  std::vector<Value> agreements;
  const Value first = values[0];
  for (const Value other : std::span(values).subspan(1)) {
    const Value both_nan =
        b.op("LogicalAnd", {b.op("NotEqual", {first, first}), b.op("NotEqual", {other, other})});
    const Value same = b.op("LogicalOr", {b.op("Equal", {first, other}), both_nan});
    agreements.push_back(b.op("All", {b.op("Reshape", {same, b.integers({-1})}), b.integer(0)}));
  }
  const Value message = b.string(fmt::format(
      "The replicas give different values to the distributed variable {}, of which this model "
      "holds only one copy.",
      original_handle(source).node->name()));
  return b.node("Assert", {b.op("All", {b.op("Pack", agreements), b.integer(0)}), message});
}

void ClusterVariables::add_stores(Value source, Value value, std::vector<Store>& stores) {
  if (!is_partitioned(source)) return stores.push_back({captured(source), value});
  const Node& partitioned = *source.node;
  const std::vector<Value> pieces =
      Tiling::of_partitioned(partitioned, partitioned.num_inputs()).cut(builder_, value);
  for (int i = 0; i < partitioned.num_inputs(); ++i)
    stores.push_back({captured(partitioned.input(i)), pieces[i]});
}

void ClusterVariables::commit(Node* done) {
  // Grappler removes a loop that never runs, and with it all that led from a first value to `done`.
  if (!first_writes_.empty()) {
    first_writes_.push_back(done);
    done = builder_.on(devices_.target().host).after(first_writes_);
  }
  std::vector<Store> stores;
  std::vector<Node*> before_stores = {done};
  for (const Copies& copies : copies_) {
    if (!copies.use.is_written) continue;
    const Value value = read(copies.handles[0], copies.use.type, done);
    if (copies.use.checks_agreement && copies.handles.size() > 1) {
      std::vector<Value> values = {value};
      for (const Value other : std::span(copies.handles).subspan(1))
        values.push_back(read(other, copies.use.type, done));
      before_stores.push_back(assert_agreement(copies.source, values));
    }
    add_stores(copies.source, value, stores);
  }
  for (const Shards& shards : shards_) {
    std::vector<Value> values;
    values.reserve(shards.handles.size());
    for (const Value handle : shards.handles)
      values.push_back(read(handle, shards.variable.type, done));
    Builder first = builder_.on(devices_.device(0, 0));
    const Value whole = FlatShards(shards.variable.shape, devices_.replicas()).join(first, values);
    for (const Value source : shards.sources) add_stores(source, whole, stores);
  }
  function_.add_control_result(done);
  if (stores.empty() && locks_.empty()) return;

  // Nothing that may fail comes after the first store.
  Builder host = builder_.on(devices_.target().host);
  for (const Store& store : stores) before_stores.push_back(store.value.node);
  Node* ready = host.after(before_stores);
  if (locked_ != nullptr) ready = assert_lock_is_kept(ready);
  if (is_storing_) ready = set_row(own_key(), is_storing_, ready);
  std::vector<Node*> stored = {ready};
  for (const Store& store : stores) {
    stored.push_back(builder_.node("AssignVariableOp", {store.variable, store.value}));
    stored.back()->add_control(ready);
  }
  Node* end = host.after(stored);
  if (is_storing_) end = set_row(own_key(), host.number(0, DataType::kDouble), end);
  function_.add_control_result(end);
  for (const Value lock : locks_) {
    Node* unlock = builder_.on(lock.node->device()).node("ConsumeMutexLock", {lock});
    unlock->add_control(end);
    function_.add_control_result(unlock);
  }
}

}  // namespace graphshard
