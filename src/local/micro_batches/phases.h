// A *phase* is a loop over the micro-batches. An op that needs the whole batch ends one, and what
// needs that op's result comes in a later one.
#pragma once

#include <vector>

#include "analysis/result_sets.h"
#include "local/micro_batches/time_flow.h"

namespace graphshard {

class Phases {
 public:
  static constexpr int kNone = -1;

  enum class Remake : uint8_t {
    kNo,
    // Sizes, and slices of what is there for all micro-batches.
    kCheap,
    // A sharded weight, while it is whole.
    kWeight,
  };

  Phases(Function& region, const LocalProgram& program, const TimeFlow& flow);

  // The nodes of each phase, each after what it needs.
  std::vector<std::vector<Node*>>& members() { return members_; }
  int phase_of(const Node& node) const {
    return node.id() < slots_.size() ? slots_[node.id()].phase : kNone;
  }
  // Such a node is in no phase. Each that needs it makes it anew.
  Remake remake_of(const Node& node) const {
    return node.id() < slots_.size() ? slots_[node.id()].remake : Remake::kNo;
  }
  // The nodes of a phase for which a later one waits, as they need all micro-batches.
  std::vector<Node*> barriers(int phase) const;
  // The latest `kEpochAttr` that leads to the phase.
  int64_t epoch(int phase) const { return slots_[members_[phase].back()->id()].epoch; }

  // For a node that has been added since. It goes before the others.
  void add_first(std::span<Node* const> nodes, int phase);

 private:
  // Round r is the nodes outside loops that need r earlier rounds, and then the loops.
  struct Slot {
    bool repeats = false;   // It runs for each micro-batch.
    bool is_bound = false;  // It must.
    bool is_sink = false;
    Remake remake = Remake::kNo;
    int earliest = 0;
    int latest = 0;
    int round = 0;
    int64_t epoch = 0;
    int phase = kNone;
  };

  Slot& slot(const Node& node) { return slots_[node.id()]; }
  int gap(const Node& source, const Slot& user) const;
  void classify(Node& node);
  bool is_cheap(Node& node) const;
  void mark_weights(Function& region);
  void place_late();
  void group(Function& region);

  const LocalProgram& program_;
  const TimeFlow& flow_;
  std::vector<Node*> order_;
  std::vector<Slot> slots_;  // By id.
  int last_round_ = 0;
  std::vector<std::vector<Node*>> members_;
};

}  // namespace graphshard
