// Holds each GPU to the order of the schedule, with control edges between its calls. A collective's
// calls take their turns as local/pacing.h says, so only its copies run beside other work.
// No edge leads from one device to another, or to work on a host.
#pragma once

#include <map>
#include <vector>

#include "analysis/result_sets.h"
#include "backend/tensorflow/collectives.h"
#include "local/pacing.h"
#include "target/target.h"

namespace graphshard {

class DeviceOrder {
 public:
  DeviceOrder(Function& region, const std::vector<Step>& steps, ResultNeeds& needs,
              const LocalProgram& program, const Target& target);

  // Before each step is emitted, and after the last.
  void advance_to(size_t step);
  void add_segment(const std::vector<Node*>& calls);
  // The collective's nodes are those from `first_id` on.
  void add_collective(const std::vector<PerDevice>& results, size_t first_id);

 private:
  // The results that need a step, and the steps before it that may wait for something outside the
  // call. An edge must not make a fetch run more, nor a step wait for more of those.
  using Lane = std::pair<ResultSets::Set, ResultSets::Set>;
  using NodesByDevice = std::map<int, std::vector<Node*>>;
  // A collective's nodes, by the number of copies on the longest path to them.
  using Waves = std::vector<std::vector<Node*>>;
  struct Slot {
    Lane lane;
    // Else only the first device's results are used, and TensorFlow prunes the others' work.
    bool is_used_everywhere = false;
    Waves waves = {};
    size_t next_wave = 1;
  };

  void find_lanes(Function& region, const std::vector<Step>& steps);
  void find_uses(Function& region, const std::vector<Step>& steps, const LocalProgram& program);
  int device_of(const Node& node) const;
  Waves in_waves(const std::vector<Node*>& nodes) const;
  void wait_for_turn(const Slot& slot, const std::vector<Node*>& nodes);
  NodesByDevice last_of(const Slot& slot, const std::vector<Node*>& nodes) const;
  void append(const Slot& slot, const std::vector<Node*>& nodes);

  ResultNeeds& needs_;
  ResultSets waits_;
  std::vector<Flight> flights_;
  std::vector<std::vector<size_t>> due_;
  std::vector<Slot> slots_;  // By step.
  size_t step_ = 0;
  absl::flat_hash_map<std::string_view, int> device_numbers_;
  std::map<Lane, NodesByDevice> latest_;
};

}  // namespace graphshard
