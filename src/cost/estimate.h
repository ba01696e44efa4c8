#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "cost/cost_model.h"
#include "local/program.h"

namespace graphshard {

inline constexpr int kAllStages = -1;

// Where a device's time goes in one call.
struct Times {
  double compute_seconds = 0;
  double collective_seconds = 0;
  // The part of that in which a GPU computes.
  double overlap_seconds = 0;
  // In which it waits for other stages: the bubble.
  double idle_seconds = 0;
  // A part of the compute.
  double recomputed_seconds = 0;

  double busy_seconds() const { return compute_seconds + collective_seconds - overlap_seconds; }
  double seconds() const { return busy_seconds() + idle_seconds; }
};

// What one call of an entry is expected to take. Its times are those of the busiest stage.
struct Estimate : Times {
  struct Collective {
    std::string_view op;
    AxisList axes;
    double bytes;    // That each device gives it, each time.
    double times;    // More than 1 in a loop.
    double seconds;  // In all.
    std::vector<Origin> origins;
    int stage = 0;
    double micro_batches = 1;  // A factor of `times`.
    const Function* region = nullptr;
  };
  // A point of the call, and what the fullest device holds there beside its variables.
  struct Moment {
    double seconds;
    double live_bytes;
    Origin origin;
  };
  struct LiveTensor {
    Origin origin;
    double bytes;
  };
  struct Stage : Times {
    double peak_bytes = 0;  // On its fullest device, variables included.
  };
  // A stretch of one stage's work.
  struct Span {
    // The kinds beside those of tasks: tasks too many to list, and work outside the loops.
    static constexpr std::string_view kSteady = "steady";
    static constexpr std::string_view kOther = "other";

    int stage;
    std::string_view kind;
    double start;
    double end;
    int micro_batch = -1;
    double recomputed_seconds = 0;
  };
  struct RecomputedOp {
    Origin origin;
    std::string_view op;
    double seconds;
  };

  // Of products, on one device of each stage: those of the model, and those that are repeated.
  double operations = 0;
  double recomputed_operations = 0;
  // If many calls are under way, one fills the time in which another waits.
  double seconds_between_calls = 0;
  // By device.
  std::vector<double> variable_bytes = {};
  // By device, variables included.
  std::vector<double> peak_bytes = {};
  std::vector<Collective> collectives = {};
  std::vector<Moment> timeline = {};
  // The largest tensors that live at the peak, the largest first.
  std::vector<LiveTensor> at_peak = {};
  // One, if the program has no stages.
  std::vector<Stage> stages = {};
  // Only with stages. Their number does not grow with that of the micro-batches.
  std::vector<Span> spans = {};
  std::vector<RecomputedOp> recomputed = {};

  double fullest_bytes() const { return *std::ranges::max_element(peak_bytes); }
};

// Prices a program that is scheduled and states its costs: an estimate for each of `entries`, or
// for all if it is empty. What the devices of one process share counts on each with its part. The
// texts live as long as the program's module.
std::vector<Estimate> estimate(const LocalProgram& program, const CostModel& cost,
                               const std::vector<int>& entries = {});

}  // namespace graphshard
