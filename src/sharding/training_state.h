// Data parallelism repeats some work on every device: all that touches no tensor which the batch's
// axes split. That work is the *update*, whatever optimizer wrote it, and it can be split too.
#pragma once

#include "sharding/propagation.h"

namespace graphshard {

enum class VariableRole : uint8_t {
  kSlot,    // Only the update uses it: a moment, an accumulator, an average.
  kWeight,  // Work on the batch needs all of it.
  kTable,   // Work on the batch only looks up rows.
};

// What --shard-update and --shard-weights split: slots and tables, or weights as well.
enum class StateSharding : uint8_t { kNone, kUpdate, kWeights };

struct UpdateRequest {
  StateSharding sharding = StateSharding::kNone;
  // By default, those that split the batch.
  AxisList axes = {};
  // Variables that stay as they are.
  std::vector<int> kept = {};
};

// Finds weights, slots and the update by dataflow.
class TrainingState {
 public:
  // `plain` are the layouts that follow from `given`, which must have no `update`.
  TrainingState(const ProgramFacts& facts, const Mesh& mesh, const GivenLayouts& given,
                const Layouts& plain, const UpdateRequest& request = {});

  // The axes along which the update is repeated.
  AxisList axes() const { return axes_; }
  VariableRole role(int variable) const { return roles_[variable]; }
  bool is_update(Node& node) const;
  // The variable's plain layout, split along `axes()` too; unchanged if it cannot or need not be.
  Layout sharded_layout(int variable) const;

  // For `GivenLayouts::update`.
  ShardedUpdate sharded_update(StateSharding sharding) const;

 private:
  struct Flow {
    bool comes_from_batch = false;
    bool feeds_batch = false;
  };

  Flow& flow(Value value) { return flows_[facts_.number(value)]; }
  const Flow& flow(Value value) const { return flows_[facts_.number(value)]; }
  bool is_batch_work(Node& node) const;
  bool is_needed_whole(Value value) const;
  void follow_forwards(Function& region);
  void follow_backwards(Function& region);
  void follow_into_regions(Node& owner);
  void follow_loop(Node& loop);
  void note_use(Value handle, VariableRole role);
  bool looks_up_table(const Node& node) const;
  bool stays(int variable, StateSharding sharding) const;
  void add_weight_changes(const Node& write, StateSharding sharding, ShardedUpdate& update) const;

  const ProgramFacts& facts_;
  const Mesh& mesh_;
  const Layouts& plain_;
  AxisList axes_;
  std::vector<Flow> flows_;
  std::vector<VariableRole> roles_;
  std::vector<bool> is_pinned_;
  std::vector<bool> is_kept_;
  // The variables that work on the batch uses, and those that the update writes, as they are met.
  std::vector<int> uses_;
  std::vector<int> writes_;
  std::vector<int> loop_slots_;
};

// For a variable that only the checkpoint has, such as a slot in a serving model, which is not
// worth a copy on each device.
Layout parked_layout(const StaticShape& shape, const Mesh& mesh);

// `given`, with the update sharded. This propagates layouts once, to see what they leave repeated.
GivenLayouts with_sharded_state(ProgramFacts& facts, const Mesh& mesh, GivenLayouts given,
                                const UpdateRequest& request);

}  // namespace graphshard
