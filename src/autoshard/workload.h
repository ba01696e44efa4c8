#pragma once

#include <map>

#include "autoshard/plan_drafts.h"

namespace graphshard {

// Seconds or bytes, as far as tensor parallelism divides them.
class Divisible {
 public:
  // `size` is that of the dimension that is split, or 1.
  void add(double amount, double size) { by_size_[size] += amount; }
  // What the device with most has, of `ways`.
  double over(int ways) const;
  double replicated() const { return value_or(by_size_, 1.0); }

 private:
  std::map<double, double> by_size_;
};

// A program in a few sums, for the whole batch on one device.
struct Workload {
  double rows = 1;
  // The second size of the largest input, such as a sequence's length.
  double length = 1;

  // Without the ops' overhead.
  Divisible batch_seconds;
  Divisible update_seconds;
  double batch_ops = 0;
  double update_ops = 0;
  // Weights that the batch is multiplied with: a stage should have at least one.
  int layers = 0;

  Divisible weights;
  Divisible slots;
  Divisible gradients;
  // Those that are live at the peak.
  Divisible activations;

  // The all-reduces of activations that tensor parallelism takes.
  double sums = 0;
  double summed_bytes = 0;

  bool trains() const { return gradients.over(1) > 0; }
  // About the least that the devices hold together, unless the step is spread over time.
  double plain_bytes() const { return weights.over(1) + slots.over(1) + activations.over(1); }
};

// `drafts` must be free of given layouts.
Workload measure_workload(ProgramFacts& facts, const PlanDrafts& drafts,
                          std::span<const KeyedInput> inputs, const Hardware& hardware);

}  // namespace graphshard
