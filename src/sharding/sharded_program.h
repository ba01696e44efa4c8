// A global program in which all is decided: how each op is split, the layout of each operand and
// result, and each reshard. `insert_reshards` makes one, and spmd/ carries it out.
//
// The decisions are tables beside the graph, as the search tries many on one program. text.h prints
// them as attrs and nodes.
#pragma once

#include "analysis/program_facts.h"
#include "sharding/assignment.h"

namespace graphshard {

// A node whose operands were split, but which ran replicated.
struct ReplicatedOp {
  Origin origin;
  std::string_view op;
  std::string reason;
  double gathered_bytes;
  // In the global program, and its first operand that was split.
  Node* node = nullptr;
  int operand = 0;
};

// One of the layouts that a value is held in.
struct ValueForm {
  const Layout* layout;
  // The form that it is resharded from; null for the one that its node gives.
  const Layout* source = nullptr;
  // It is a weight or a gradient of a sharded update, which travels in a bucket.
  bool is_bucketed = false;
};

struct OpSplit {
  const Assignment* assignment = nullptr;  // Null if no factor is split.
  // By operand, then by result. For a handle, the layout in which the op takes what it holds. Null
  // for an operand that is taken as its node gives it, or not at all.
  absl::InlinedVector<const Layout*, 3> layouts = {};
};

// All its layouts are in `pool`, so their addresses can be compared.
class ShardedProgram {
 public:
  ShardedProgram(ProgramFacts& facts, const Mesh& mesh, std::vector<Entry> entries);

  OpSplit& split_of(const Node& node) { return splits_[facts.number(node)]; }
  const OpSplit& split_of(const Node& node) const { return splits_[facts.number(node)]; }
  // Gives the node's tensors the layouts that follow from `assignment`. A caller that has asked
  // `AssignmentChooser` for them already passes them as `known`.
  OpSplit& split_op(Node& node, Assignment assignment = {},
                    std::span<const Layout* const> known = {});
  // Has a split op take and give terms that are still to be summed over `axes`, if it can.
  bool keep_partial(Node& node, uint32_t axes);
  bool needs_handler(const Node& node) const;

  // A given layout comes first, and else the node's own. A region's argument that stands for a
  // value outside has none, as that value is resharded out there.
  std::span<const ValueForm> forms_of(Value value) const { return forms_[facts.number(value)]; }
  // These three look through such arguments.
  const Layout* layout_of(Value value) const { return forms_of(outermost(value))[0].layout; }
  const Layout* own_layout(Value value) const;
  const ValueForm* find_form(Value value, const Layout* layout) const;
  // In place of all its forms.
  void define(Value value, const Layout* layout);
  // Nothing changes if the value has that layout already.
  void add_form(Value value, const ValueForm& form);
  void put_first(Value value, const Layout* layout);

  Value outermost(Value value) const;
  // Without the units that do not divide the value's sizes: their symbols may have no value yet.
  const Layout* with_own_units(Value value, const Layout& layout) const;
  // The layout in which `value` becomes what a loop carries or a conditional gives in `layout`.
  const Layout* joining_layout(Value value, const Layout& layout) const;
  const Layout* held_by(Value handle) const {
    return containers[facts.containers().root(facts.of(handle).container)];
  }

  ProgramFacts& facts;
  const Mesh& mesh;
  std::vector<Entry> entries;  // Those that are decided.
  std::unique_ptr<LayoutPool> pool = std::make_unique<LayoutPool>();
  std::vector<const Layout*> containers;  // The variables come first.
  std::vector<ReplicatedOp> replicated_ops;
  // Of the ops whose split was given, those that would have been split otherwise.
  std::vector<const Node*> forced_ops;

 private:
  void adjust_for_handler(Node& node, OpSplit& split);

  std::vector<OpSplit> splits_;
  std::vector<absl::InlinedVector<ValueForm, 1>> forms_;
};

}  // namespace graphshard
