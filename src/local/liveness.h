#pragma once

#include <span>
#include <vector>

#include "local/program.h"

namespace graphshard {

// When each value of a scheduled region is made, and until when its buffer is needed. Time counts
// the nodes in the order of the schedule, from 0 for the arguments. A step's collectives share one
// time. A loop or a conditional takes two, with its regions between them.
class LocalLiveness {
 public:
  struct Range {
    int first = 0;
    int last = 0;
  };

  LocalLiveness(const LocalProgram& program, Function& region);

  // Values are numbered, to index side tables.
  size_t number(Value value) const { return first_values_[value.node->id()] + value.index; }
  std::span<const Range> ranges() const { return ranges_; }
  Range of(Value value) const { return ranges_[number(value)]; }
  int time_of(const Node& node) const { return times_[node.id()]; }
  // The last time of a step.
  int end_of(size_t step) const { return ends_[step]; }

 private:
  std::vector<uint32_t> first_values_;  // By the nodes' ids, as `times_` is.
  std::vector<int> times_;
  std::vector<int> ends_;
  std::vector<Range> ranges_;
};

}  // namespace graphshard
