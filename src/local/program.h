// The local program is what every device runs: one graph for all of them, whatever the mesh's size.
// It has a Program's form, and beside TensorFlow's ops it holds these:
//   _ShardIndex()            the device's place along `axes`, as an int64
//   _AllReduce(x)            combines x over `axes` by `reduction`
//   _AllGather(x)            joins x over `axes` along `dimension`
//   _ReduceScatter(x, sizes) combines, then gives each device its piece along `dimension`
//   _AllToAll(x, sizes)      cuts x along `dimension`, and joins pieces along `joined_dimension`
//   _Permute(x)              place i along `axes` gets the x of place `sources[i]`
//   _SendRecv(x)             each device of its set gets the x of place `source` along `axes`
// devices.h has device sets and replica groups.
// A node marked `_once` runs on the first device alone, and all devices see its results.
//
// Shapes, work and the schedule are in tables beside the graph. As attrs they would keep segments
// that differ only in these from sharing a function.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <string>
#include <vector>

#include "analysis/program.h"
#include "sharding/op_work.h"
#include "sharding/sharded_program.h"
#include "sharding/step_plan.h"
#include "target/hardware.h"

namespace graphshard {

// On a `_once` node: its twins in other entries, if they have the same inputs, must be one node.
inline constexpr std::string_view kSharedAttr = "_shared";
// On a node that may raise an error at run time; false if it then does each time that the call runs
// it. It is set only in entries that write variables.
inline constexpr std::string_view kMayFailAttr = "_may_fail";
// On a `_once` node that graphshard added to keep track of the model's state, with which calls from
// several threads must take turns.
inline constexpr std::string_view kBookkeepingAttr = "_bookkeeping";
// On a barrier: true before a phase of writes, and false after one. See write_phases.h.
inline constexpr std::string_view kOpensWritesAttr = "_opens_writes";
// On a collective: about how many bytes each device gives it.
inline constexpr std::string_view kBytesAttr = "_bytes";
// On a collective of weights or gradients. They go in buckets, so that few are whole at any time.
// It gives about the bytes that a device holds of the tensor while it is whole.
inline constexpr std::string_view kBucketedAttr = "_bucketed";
inline constexpr int64_t kLargestBucket = 32 << 20;
// On a loop whose iterations are micro-batches: their number.
inline constexpr std::string_view kMicroBatchesAttr = "_micro_batches";
// On a node that repeats one of the forward pass, to spare keeping its results.
inline constexpr std::string_view kRecomputedAttr = "_recomputed";
// On a *task*: a conditional in a loop of micro-batches, which holds a part of one stage's work. In
// iteration t it takes its second branch, for micro-batch t - lag, if there is such a micro-batch.
inline constexpr std::string_view kLagAttr = "_lag";
// On a task: "forward", "backward", "forward and backward" or "weight gradients".
inline constexpr std::string_view kTaskAttr = "_task";
// On the TensorListSetItem that leaves a value for another task: the iterations until it is taken.
inline constexpr std::string_view kDelayAttr = "_delay";

bool is_collective(const Node& node);
inline bool names_variable(const Node& node) { return node.is("VarHandleOp"); }
inline AxisList axes_of(const Node& node) { return AxisList::of(node.attr("axes").integers()); }
inline Reduction reduction_of(const Node& node) {
  return static_cast<Reduction>(node.attr("reduction").integer());
}

struct ShardedVariable {
  Variable variable;
  Layout layout;
  DeviceSet devices = {};  // Those of its stage, if there are stages.
};

// A value's sizes on the device that has most of it. Open sizes count as their typical values.
using LocalShape = absl::InlinedVector<int64_t, 4>;

// Counts of bytes stop here, so that their sums stay finite.
inline constexpr double kMostBytes = 1e24;

// A part of a function's schedule. Each step needs only earlier ones.
struct Step {
  enum class Kind : uint8_t {
    kSegment,     // What each device computes alone between two collectives.
    kCollective,  // Collectives of one kind over the same axes, done as one.
    kJoint,       // One node that runs once, or whose regions span devices.
  };
  Kind kind;
  std::vector<Node*> nodes;
};

// Where all micro-batches must have come before any goes on.
struct Barrier {
  int entry;
  Origin origin;  // Of the op that needs the whole batch.
  std::string_view op;
  // That a device keeps of all micro-batches until they go on.
  double kept_bytes = 0;
  // Of the products that are computed again instead, over all micro-batches.
  double repeated_operations = 0;
  // Of `kept_bytes`, those that recomputation would spare.
  double sparable_bytes = 0;
};

// Entries take whole inputs and give whole results, which are the first device's. The module also
// holds those of the model's functions that its ops name.
struct LocalProgram {
  std::shared_ptr<Module> module;
  Mesh mesh = Mesh({});
  std::vector<Entry> entries = {};
  std::vector<ShardedVariable> variables = {};
  std::vector<ReplicatedOp> replicated_ops = {};
  // It takes none of a GPU's memory, and so is empty for those.
  std::vector<HostState> host_state = {};
  // What the passes are to do. Until they have, `mesh` is `step.mesh_in_time` of the target's.
  StepPlan step = {};
  // What stages are balanced for.
  Hardware hardware = {};
  std::vector<Barrier> barriers = {};

  // The partitioner gives those of the model's tensors, and `infer_local_shapes` the others.
  absl::flat_hash_map<Value, LocalShape> shapes = {};
  // See `PartitionOptions::states_costs`. The helper nodes that handlers make have no work.
  absl::flat_hash_map<const Node*, OpWork> work = {};
  absl::flat_hash_map<const Node*, double> iterations = {};  // That a loop is expected to make.

  // By id, the earliest round of each node of a function whose collectives are in buckets.
  absl::flat_hash_map<const Function*, std::vector<int>> earliest_rounds = {};
  // Of each entry and each region, once the program is scheduled.
  absl::flat_hash_map<const Function*, std::vector<Step>> schedules = {};

  std::optional<double> bytes_of(Value value) const;
  // For a value that a pass has added, as a copy or a view of `like`.
  void give_shape(Value value, Value like);
};

// The entries, each followed by the regions within it.
std::vector<Function*> regions_in(const LocalProgram& program);

// A variable of unknown size counts as empty.
int64_t whole_bytes(const Variable& variable);
int64_t bytes_on_device(const ShardedVariable& sharded, const Mesh& mesh, int device);
int64_t bytes_on_device(const HostState& state, int device);
// With the host's state.
std::vector<int64_t> variable_bytes_by_device(const LocalProgram& program, const Mesh& mesh);

}  // namespace graphshard
