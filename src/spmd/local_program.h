// The local program is what every device runs: one graph for all of them, whatever the mesh's size.
// It has a Program's form, and beside TensorFlow's ops it holds these:
//   _ShardIndex()            the device's place along `axes`, as an int64
//   _AllReduce(x)            combines x over `axes` by `reduction`
//   _AllGather(x)            joins x over `axes` along `dimension`
//   _ReduceScatter(x, sizes) combines, then gives each device its piece along `dimension`
//   _AllToAll(x, sizes)      cuts x along `dimension`, and joins pieces along `joined_dimension`
//   _Permute(x)              place i along `axes` gets the x of place `sources[i]`
// A node marked `_once` runs on the first device alone, and all devices see its results.
#pragma once

#include <string>
#include <vector>

#include "analysis/program.h"
#include "sharding/layout.h"

namespace graphshard {

inline constexpr std::string_view kShardIndexOp = "_ShardIndex";
inline constexpr std::string_view kAllReduceOp = "_AllReduce";
inline constexpr std::string_view kAllGatherOp = "_AllGather";
inline constexpr std::string_view kReduceScatterOp = "_ReduceScatter";
inline constexpr std::string_view kAllToAllOp = "_AllToAll";
inline constexpr std::string_view kPermuteOp = "_Permute";

inline constexpr std::string_view kOnceAttr = "_once";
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
// On a product or a convolution that takes a device a millisecond or more.
inline constexpr std::string_view kHeavyAttr = "_heavy";
// On an exchange: about how many bytes each device gives it.
inline constexpr std::string_view kBytesAttr = "_bytes";

void register_local_ops(Module& module);
bool is_exchange(const Node& node);
inline AxisList axes_of(const Node& node) { return AxisList::of(node.attr("axes").integers()); }
inline Reduction reduction_of(const Node& node) {
  return static_cast<Reduction>(node.attr("reduction").integer());
}

struct ShardedVariable {
  Variable variable;
  Layout layout;
};

// A node whose operands were split, but which ran on whole tensors.
struct WholeOp {
  Origin origin;
  std::string_view op;
  std::string reason;
  double gathered_bytes;
};

// Entries take whole inputs and give whole results, which are the first device's. The module also
// holds those of the model's functions that its ops name.
struct LocalProgram {
  std::unique_ptr<Module> module;
  std::vector<Entry> entries;
  std::vector<ShardedVariable> variables;
  std::vector<WholeOp> whole_ops;
  // The ops that would have been split otherwise, had it not been given how.
  std::vector<const Node*> overruled = {};
};

// A variable of unknown size counts as empty.
int64_t whole_bytes(const Variable& variable);
int64_t bytes_on_device(const ShardedVariable& sharded, const Mesh& mesh, int device);
std::vector<int64_t> variable_bytes_by_device(const LocalProgram& program, const Mesh& mesh);

}  // namespace graphshard
