#pragma once

#include "autoshard/recipe.h"
#include "autoshard/workload.h"

namespace graphshard {

struct RoughCost {
  double seconds = 0;
  // Weights and slots, which are nearly exact.
  double state_bytes = 0;
  double other_bytes = 0;
};

// The time and memory of one arrangement's recipes, in closed form. It only says which of them are
// worth a trial.
class RoughModel {
 public:
  RoughModel(const Workload& workload, const Arrangement& arrangement, const CostModel& costs);

  RoughCost cost_of(const Recipe& recipe) const;

 private:
  // A collective's price.
  struct Link {
    double latency = 0;
    double seconds_per_byte = 0;

    double seconds(double count, double bytes) const {
      return count * latency + bytes * seconds_per_byte;
    }
  };

  double micro_batch_seconds(const Recipe& recipe, double share) const;
  double activation_bytes(const Recipe& recipe, double share) const;
  double gradient_bytes(const Recipe& recipe) const;
  double together(double work_seconds, double link_seconds) const;

  const Workload& workload_;
  double op_overhead_;
  double memory_bandwidth_;
  bool overlaps_;
  // Numbers of devices.
  double stages_;
  int model_;
  double batch_;
  double sequence_;
  double shards_;
  // What the largest stage has of the layers.
  double stage_share_;
  // Of a device that has all layers and the whole batch.
  double batch_seconds_ = workload_.batch_seconds.over(model_);
  double update_seconds_ = workload_.update_seconds.over(model_);
  double weights_ = workload_.weights.over(model_);
  double slots_ = workload_.slots.over(model_);
  double gradients_ = workload_.gradients.over(model_);
  double activations_ = workload_.activations.over(model_);
  // All-reduces, but for the last.
  Link among_model_;
  Link among_sequence_;
  Link among_replicas_;
  Link among_shards_;
  Link between_stages_;
};

}  // namespace graphshard
