// A model in the form that the partitioner reads. `passes/tidy.h` makes it.
//
// Each entry point is a function with its calls inlined. Control flow takes two forms, whose
// functions, the *regions*, belong to one node each:
//   _Loop(go_on, carried..., invariant...)   its body maps all of these to go_on and the carried
//   Case(index, invariant...)                each branch maps the invariants to the results
// A variable is named by a VarHandleOp in the region that uses it. Control edges do nothing but
// order side effects.
//
// A *manual* region is partitioned by the model itself. Two ops bound it, whose `counts` give the
// number of tiles along each leading dimension:
//   _FullToShard(x)   each device's shard of x, a marked tensor whose layout is given
//   _ShardToFull(x)   the tensor whose shards are the devices' x; its one user is such a mark
#pragma once

#include "ir/call_graph.h"
#include "ir/internal_ops.h"
#include "ir/traversal.h"

namespace graphshard {

struct Variable {
  std::string name;  // Its shared_name, and its container's name if it has one.
  DataType type;
  StaticShape shape;
  // The names that layouts may call it by: its nodes' and its checkpoint keys too.
  std::vector<std::string> names = {};
  // Its handle goes where it cannot be followed, so it stays in one piece on the first device.
  bool is_opaque = false;
  // In a local program for several devices: a signature writes their shards or copies.
  bool is_updated = false;
  // Beside GPUs: it is in the memory of a host, and takes none of theirs.
  bool is_on_host = false;
};

struct Entry {
  std::string key;
  Function* function;
  // False for the saver's entries and the initialiser.
  bool is_signature = true;
};

// A hash table, or a variable's strings. They lie in a host's memory, and no shape tells their
// size.
struct HostState {
  std::string name;
  int64_t bytes = 0;
  // The devices on whose hosts it lies, in equal parts.
  std::vector<int> holders = {0};
};

struct Program {
  Module* module;
  std::vector<Entry> entries = {};
  std::vector<Variable> variables = {};
  std::vector<HostState> host_state = {};
};

// On a VarHandleOp: its number in `Program::variables`.
inline constexpr std::string_view kVariableAttr = "_variable";
// On an entry's argument: the shape that it is fed with.
inline constexpr std::string_view kFedShapeAttr = "_fed_shape";
// On an Identity that stands for a tensor which the user named.
inline constexpr std::string_view kMarkAttr = "_mark";
// On a marked Identity: each device prints its shard, under this name.
inline constexpr std::string_view kPrintAttr = "_print";
// On each node of a manual region: every device runs it as it is, on values of its own.
inline constexpr std::string_view kManualAttr = "_manual";
// The node runs on one device alone, and all devices see its results.
inline constexpr std::string_view kOnceAttr = "_once";
// On a node that runs once: the device on whose host it does, if not the first.
inline constexpr std::string_view kHolderAttr = "_holder";
// A number that says where the node is to run. Its local copy keeps it.
inline constexpr std::string_view kPlaceAttr = "_place";

// On a write or an op that may fail: how often, on the longest path of the model that leads to it,
// such an op follows a write. It keeps their order once the control edges are gone. Without it, 0.
inline constexpr std::string_view kEpochAttr = "_epoch";

// The number of the variable that a node names, or -1.
inline int variable_number(const Node& node) {
  const AttrValue number = node.attr(kVariableAttr);
  return number.present() ? static_cast<int>(number.integer()) : -1;
}

inline std::vector<Entry> entries_numbered(const Program& program, std::span<const int> numbers) {
  return mapped(numbers, [&](int number) { return program.entries[number]; });
}

inline bool is_manual(const Node& node) { return node.has_attr(kManualAttr); }
inline bool bounds_manual_region(const Node& node) {
  return node.is(kFullToShardOp) || node.is(kShardToFullOp);
}
inline bool has_regions(const Node& node) { return node.is(kLoopOp) || node.is("Case"); }
inline bool takes_handle(const Node& node) {
  return std::ranges::any_of(node.inputs(),
                             [](Value v) { return v.type() == DataType::kResource; });
}
// What a branch gives in place of a value that only another branch has. Nothing reads it.
inline bool is_stand_in(const Node& node) { return node.is("FakeParam"); }
inline std::vector<Function*> regions_of(const Node& node) {
  if (!has_regions(node)) return {};
  return functions_in_attr(node, node.is(kLoopOp) ? "body" : "branches");
}
// Whether any of `nodes`, or any node in the regions within them, passes the test.
template <typename Test>
bool any_within(const std::vector<Node*>& nodes, const Test& test) {
  const auto is_in = [&](Function* region) { return any_within(region->body().nodes(), test); };
  return std::ranges::any_of(nodes, [&](Node* node) {
    return test(*node) || std::ranges::any_of(regions_of(*node), is_in);
  });
}
// How many of a region's arguments change from one iteration to the next.
inline int num_carried(const Node& owner) { return owner.is(kLoopOp) ? owner.num_outputs() : 0; }
// The owner's operand for a region's argument.
inline int operand_for_arg(const Node& owner, size_t arg) {
  return static_cast<int>(arg) + (owner.is(kLoopOp) ? 0 : 1);
}

// Among a function's arguments or results; past the last if it is none of them.
inline int place_in(const std::vector<Node*>& nodes, const Node& node) {
  return static_cast<int>(std::ranges::find(nodes, &node) - nodes.begin());
}

// What a function's results and effects need, in order, with its arguments first.
inline std::vector<Node*> region_order(Function& function) {
  std::vector<Node*> roots = function.args();
  for (const auto& list : {function.results(), function.control_results()})
    roots.insert(roots.end(), list.begin(), list.end());
  return needed_in_order(function.body(), roots);
}

}  // namespace graphshard
