#pragma once

#include <vector>

#include "cost/estimate.h"

namespace graphshard {

// How far each stage has come in a call. A program without stages has one.
class StageClocks {
 public:
  explicit StageClocks(int stages) : clocks_(stages) {}

  int size() const { return static_cast<int>(clocks_.size()); }
  // For kAllStages, the latest.
  double now(int stage) const;
  // The part of that in which the stage did not wait for another.
  double busy(int stage) const { return clocks_[stage].busy; }

  void work(int stage, double seconds);
  void idle_until(int stage, double time);

 private:
  struct Clock {
    double now = 0;
    double busy = 0;
  };

  std::span<Clock> clocks_of(int stage);

  std::vector<Clock> clocks_;
};

// When each step of a region had its results, in one run of it.
class ReadyTimes {
 public:
  // For a step of that stage, or of all, which has just ended.
  void note(const Step& step, int stage, const StageClocks& clocks);
  void note(const Step& step, double time);

  // Where all stages ran the node, the time is that of `stage`.
  double of(const Node& node, int stage) const;
  // Of the last of the nodes that the step needs.
  double of_sources(const Step& step, int stage) const;

 private:
  void add(const Step& step, std::vector<double> times);

  absl::flat_hash_map<const Node*, size_t> rows_;
  std::vector<std::vector<double>> times_;  // One time, or one for each stage.
};

}  // namespace graphshard
