#pragma once

#include <vector>

#include "cost/live_ranges.h"
#include "cost/stage_clocks.h"

namespace graphshard {

// The books of one call: what each tick of the walk takes, and on which stage. Times are those of
// all of a loop's iterations.
class Ledger {
 public:
  // A point of the walk.
  struct Mark {
    size_t tick;
    size_t collective;
    StageClocks clocks;
  };

  Ledger(int stages, LiveRanges& memory)
      : memory_(memory), clocks_(stages), ticks_(1), other_spans_(stages) {}

  StageClocks& clocks() { return clocks_; }
  std::vector<Estimate::Span>& spans() { return spans_; }
  Mark mark() const { return {ticks_.size(), collectives_.size(), clocks_}; }

  // Ticks, and the buffers that they make, belong to the stage that was last set.
  int stage() const { return memory_.stage(); }
  void set_stage(int stage) { memory_.set_stage(stage); }
  void tick(const Origin& origin);

  // These add to the present tick.
  void compute(double seconds, double operations = 0);
  void note_recomputed(std::string_view op) { ticks_.back().recomputed_op = op; }
  void start(Estimate::Collective collective);
  void wait_for_collective(double seconds);

  // For what each stage has done since its clock read so.
  void add_spans_since(const StageClocks& before);
  double recomputed_seconds_since(size_t tick) const;
  // For a branch that is not taken.
  void strike_out(const Mark& from, const Mark& to);

  // `stages` has the stage of each device.
  Estimate finish(const std::vector<int64_t>& variable_bytes, const std::vector<int>& stages);

 private:
  struct Tick {
    int stage = kAllStages;
    Origin origin = {};
    double compute_seconds = 0;
    double collective_seconds = 0;  // Of those that start here.
    double waiting_seconds = 0;     // For collectives.
    double operations = 0;
    std::string_view recomputed_op = {};
  };

  void add_times(Estimate& estimate) const;
  void add_moments(int stage, Estimate& estimate) const;

  LiveRanges& memory_;
  StageClocks clocks_;
  std::vector<Tick> ticks_;
  std::vector<Estimate::Collective> collectives_;
  std::vector<Estimate::Span> spans_;
  // By stage. They join the others at the end.
  std::vector<std::vector<Estimate::Span>> other_spans_;
};

}  // namespace graphshard
