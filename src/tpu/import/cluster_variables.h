// Makes a cluster's run a transaction on its variables. Each replica changes private copies, which
// are stored once all replicas are done, so a step that fails changes nothing. A lock keeps the
// steps of several threads apart.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <string>
#include <vector>

#include "backend/tensorflow/collectives.h"
#include "ir/builder.h"
#include "tpu/import/split_update.h"
#include "tpu/import/tpu_devices.h"

namespace graphshard {

// A TPUPartitionedInput of handles: a variable in pieces on a replica's cores.
bool is_partitioned(Value handle);

// What a cluster does with one of its variables.
struct VariableUse {
  DataType type = DataType::kInvalid;  // kInvalid for a resource that is no variable.
  StaticShape shape = {};
  bool is_written = false;
  // Whether it is assigned before all else, and so need not have a value yet.
  bool is_overwritten = false;
  // Whether the step fails unless all replicas that share it leave it with one value.
  bool checks_agreement = false;
};

// The copies of a variable that all replicas change alike.
struct Mirror {
  std::vector<Value> handles;
  DataType type;
};

// Builds in `function`, which is to take the cluster's place. All values that it is given from the
// cluster's graph become arguments.
class ClusterVariables {
 public:
  // `name` is unique in the module.
  ClusterVariables(Function& function, std::string name, const ClusterDevices& devices);

  Value captured(Value outer);
  const std::vector<Value>& captured_values() const { return inputs_; }

  // Before any of the following. Clusters that take the lock run one at a time.
  void lock();
  // Next: makes the copies equal again if an earlier step was stopped while it stored them.
  void realign(const std::vector<Mirror>& mirrors);
  // The handle by which a replica works on the variable `source`.
  Value handle_for(Value source, const VariableUse& use, int replica);
  // For each replica, a handle of its shard. `sources` has one for each replica, or one for all.
  std::vector<Value> shard_handles(const std::vector<Value>& sources,
                                   const SplitVariable& variable);
  // Makes the handles among `args` wait for the lock and for the copies' first values.
  void hold_back(std::vector<PerDevice>& args);
  // Stores the copies after `done`, and unlocks.
  void commit(Node* done);

  // The parts of those, for a caller whose replicas share one program.
  struct Store {
    Value variable;
    Value value;
  };
  Value read(Value handle, DataType type, Node* after);
  Value initial_value(Value source, DataType type);
  Value new_variable(Value initial, DataType type, const StaticShape& shape, int replica);
  Node* after_first_values() { return builder_.after(first_writes_); }
  Node* assert_agreement(Value source, const std::vector<Value>& values);
  void add_stores(Value source, Value value, std::vector<Store>& stores);

 private:
  struct Copies {
    Value source;
    VariableUse use;
    Value initial = {};
    std::vector<Value> handles = {};  // The first one's value is stored.
  };
  struct Shards {
    std::vector<Value> sources;
    SplitVariable variable;
    std::vector<Value> handles = {};
  };

  int64_t own_key() const;
  Node* set_row(int64_t key, Value value, Node* after);
  Value row_is(int64_t key, Value value, Node* after);
  Node* assert_lock_is_kept(Node* done);

  Function& function_;
  std::string name_;
  const ClusterDevices& devices_;
  Builder builder_;
  absl::flat_hash_map<Value, Value> captures_;
  std::vector<Value> inputs_;
  std::vector<Value> locks_;
  Node* locked_ = nullptr;
  Value table_;
  Value ticket_;
  Value is_storing_;
  int num_variables_ = 0;
  std::vector<Node*> first_writes_;
  std::vector<Copies> copies_;
  std::vector<Shards> shards_;
  // These two are by the variable's handle outside.
  absl::flat_hash_map<Value, size_t> places_in_copies_;
  absl::flat_hash_map<std::pair<Value, int>, Value> handles_;
};

}  // namespace graphshard
