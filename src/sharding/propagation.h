#pragma once

#include "analysis/program_facts.h"
#include "sharding/assignment.h"

namespace graphshard {

// Where a layout came from, for reports.
struct LayoutSource {
  enum class Kind : uint8_t {
    kNeighbour,  // None: it came from another tensor.
    kRule,       // The user's PATTERN=SPEC.
    kModel,      // The model states it, at a node.
    kBatch,      // The `data` axis splits batches.
    kUnused,     // No signature uses the variable, so it is split over all devices.
    kSearch,
    kShardUpdate,
    kShardWeights,
  };

  Kind kind = Kind::kNeighbour;
  std::string_view text = {};  // Of a rule, or that node's name; it must outlive the layouts.
};

// Splits the update and its state further, once all other layouts have settled. Work on the batch
// goes on as if nothing had changed: it gathers what it takes. `training_state.h` makes one.
struct ShardedUpdate {
  enum class Part : uint8_t {
    kPlain,     // It keeps its layout.
    kGradient,  // It is made as before, and the update may ask for it in shards.
    kUpdate,    // It is made by the update.
  };

  AxisList axes = {};  // Empty if the update is not sharded.
  // Other variables keep their layouts.
  std::vector<std::pair<int, Layout>> variables = {};
  std::vector<std::pair<Value, Layout>> tensors = {};
  std::vector<Part> parts = {};  // By the values' numbers.
  LayoutSource source = {};
};

// The layouts that are given, by the user or by a search.
struct GivenLayouts {
  template <typename Subject>
  struct Given {
    Subject subject;
    Layout layout;
    LayoutSource source;
  };

  // The op runs split so, whatever its operands' layouts. Nothing propagates from it.
  struct Op {
    Node* node;
    Assignment axes;
    LayoutSource source;
  };

  std::vector<Given<Value>> tensors;
  std::vector<Given<int>> variables;
  // The axis that splits batches, or -1. Where a batch has passed through ops that ran replicated,
  // it is split again.
  int batch_axis = -1;
  ShardedUpdate update = {};
  std::vector<Op> ops = {};
  // Activations that these axes leave replicated are split along the sequence over them.
  AxisList sequence_axes = {};
};

// The mesh's `data` axis, if it splits anything; else -1.
int batch_axis_of(const Mesh& mesh);

// Whether it can be given how the op is split. One that works on a container follows that.
bool may_be_given(Node& op, const ProgramFacts& facts);

// A layout for every tensor of a program. That of a variable, a list, an entry's input, a loop's
// carried value or a marked tensor is binding. Any other is a preference, which `insert_reshards`
// follows where the op's operands allow it.
class Layouts {
 public:
  // Propagates the given layouts through the rules of the ops, forwards and backwards.
  Layouts(ProgramFacts& facts, const Mesh& mesh, const GivenLayouts& given);

  ProgramFacts& facts() const { return facts_; }
  const Mesh& mesh() const { return mesh_; }
  // For a handle, the layout of what it holds.
  const Layout& of(Value value) const { return *slots_[slot_of(value)].layout; }
  bool is_given(Value value) const { return slots_[slot_of(value)].is_given; }
  const Layout& of_variable(int variable) const { return *slots_[variable].layout; }

  // Null unless it is given how the op is split.
  const GivenLayouts::Op* given_op(const Node& node) const;
  // In place of those that were given.
  void give_ops(std::span<const GivenLayouts::Op> ops);

  bool may_split_variable(int variable, int dimension) const;

  // Whether the node is part of a sharded update.
  bool is_in_update(Node& node) const;
  // The layout that the value had before the update was sharded; null if that changed nothing.
  const Layout* before_update(Value value) const;
  AxisList update_axes() const { return update_axes_; }

  AxisList sequence_axes() const { return sequence_axes_; }
  // Whether the value has those axes only because it would else be replicated along them.
  bool is_along_sequence(Value value) const {
    return !sequence_axes_.empty() && is_along_sequence_[slot_of(value)];
  }

  // Values that must be laid out alike share a slot. A variable's has the variable's number.
  uint32_t slot_of(Value value) const { return slot_of_value_[facts_.number(value)]; }
  size_t num_slots() const { return slots_.size(); }

  // Why a slot is split along some axes; with no axes, why it was given a replicated layout.
  struct Cause {
    uint32_t slot;
    uint32_t axes;
    LayoutSource source;
    // Without a source: the slot that had these axes first, and the node that joins the two, if
    // any.
    uint32_t neighbour = 0;
    const Node* node = nullptr;
  };
  // In the order in which they took effect.
  const std::vector<Cause>& causes() const { return causes_; }

  // Checks that each layout fits its tensor, and that sizes and what must stay unsplit are unsplit.
  void verify() const;

 private:
  friend class GlobalText;
  friend class Propagation;

  // In added_axes.cc. Adds `axis` to the layouts, at the dimensions that `probe` splits along it.
  void add_major_axis(const Layouts& probe, AxisList axis);
  void cut_into_micro_batches(const GivenLayouts& given);

  // In sequence_parallel.cc.
  void split_sequences(AxisList axes);

  // In interleaving.cc. `joins` are the ops that cut or join equal parts.
  void interleave_parts(std::span<Node* const> joins);
  // In experts.cc. The first gives the tensors whose rows go to or come from experts, and their
  // axis.
  std::vector<std::pair<Value, AxisList>> batches_of_routes() const;
  void give_rows_to_experts();

  // The containers' come first.
  struct Slot {
    static constexpr int kMostDimensions = 64;  // Later ones stay unsplit.

    const Dims* sizes;
    const Layout* layout = LayoutPool::replicated();
    uint64_t whole_dimensions = 0;
    int element_bytes = 4;
    bool is_given = false;
  };

  ProgramFacts& facts_;
  const Mesh& mesh_;
  std::unique_ptr<LayoutPool> pool_ = std::make_unique<LayoutPool>();
  std::vector<Slot> slots_;
  std::vector<uint32_t> slot_of_value_;
  std::vector<Cause> causes_;
  absl::flat_hash_map<const Node*, GivenLayouts::Op> ops_;
  AxisList sequence_axes_;
  std::vector<bool> is_along_sequence_;  // By slot.
  AxisList update_axes_;
  std::vector<ShardedUpdate::Part> parts_;
  std::vector<const Layout*> plain_layouts_;  // By slot; empty unless the update is sharded.
};

}  // namespace graphshard
