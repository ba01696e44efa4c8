#pragma once

#include <vector>

#include "cost/stage_clocks.h"

namespace graphshard {

// A loop of micro-batches whose body has tasks. One walk of the body gives their prices, and this
// plays them through time: a stage runs its tasks in the order of their lags, and a task waits for
// what other stages send it of its micro-batch. All times are those of one micro-batch.
class PipelineLoop {
 public:
  struct Task {
    const Node* node;
    int stage;
    double seconds;
    double recomputed_seconds;  // A part of that.
  };
  struct Transfer {
    Node* node;
    CostModel::CollectiveCost cost;
  };

  PipelineLoop(const Node& loop, std::vector<Task> tasks, const std::vector<Transfer>& transfers);

  // `overheads` are what each stage does in an iteration beside its tasks.
  void play(const std::vector<double>& overheads, StageClocks& clocks,
            std::vector<Estimate::Span>& spans) const;

 private:
  // All that one task sends another.
  struct Hop {
    size_t source;
    CostModel::CollectiveCost cost;
  };

  // By task and micro-batch, when it ends.
  using Ends = std::vector<std::vector<double>>;

  std::vector<size_t> tasks_reached(Node* start, bool is_forward) const;
  void add_hop(size_t source, size_t taker, CostModel::CollectiveCost cost);
  Ends ends_of_tasks(int count, const std::vector<double>& overheads, StageClocks& clocks) const;
  double period_of(const Ends& ends) const;
  void add_spans(const Ends& ends, double skipped_seconds,
                 std::vector<Estimate::Span>& spans) const;

  int micro_batches_;
  std::vector<Task> tasks_;  // By their lags.
  std::vector<int> lags_;
  std::vector<std::vector<Hop>> hops_;  // To each task.
  absl::flat_hash_map<const Node*, size_t> task_numbers_;
  // From the result that carries a value to its argument, and back.
  absl::flat_hash_map<const Node*, Node*> twins_;
};

inline bool is_task(const Node& node) { return node.has_attr(kLagAttr); }

}  // namespace graphshard
