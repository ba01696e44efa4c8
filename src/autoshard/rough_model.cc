#include "autoshard/rough_model.h"

#include <cmath>

#include "local/program.h"

namespace graphshard {
namespace {

// Of a training step's work on the batch.
constexpr double kForwardShare = 1.0 / 3;
// Of the activations, about what stays if all that can be is computed again.
constexpr double kLeastKept = 0.04;
// The products of a block, whose activations or gathered weights are live at one time.
constexpr double kLayersInBlock = 6;

}  // namespace

RoughModel::RoughModel(const Workload& workload, const Arrangement& arrangement,
                       const CostModel& costs)
    : workload_(workload),
      op_overhead_(costs.hardware().op_overhead),
      memory_bandwidth_(costs.hardware().memory_bandwidth),
      overlaps_(!costs.hardware().is_cpu),
      stages_(arrangement.size(arrangement.stages)),
      model_(arrangement.size(arrangement.model)),
      batch_(arrangement.size(arrangement.batch())),
      sequence_(arrangement.size(arrangement.sequence)),
      shards_(arrangement.size(arrangement.state_axes())),
      // Stages end between layers, so one has a little more than its part.
      stage_share_(std::min(1.0, 1 / stages_ + 1.0 / std::max(workload.layers, 1))) {
  const auto link = [&](AxisList axes, ReshardStep::Kind kind = ReshardStep::Kind::kAllReduce) {
    const CostModel::CollectiveCost cost = costs.collective(kind, axes, 1);
    return Link{cost.latency, cost.transfer};
  };
  among_model_ = link(arrangement.model);
  among_sequence_ = link(arrangement.sequence);
  among_replicas_ = link(arrangement.replicas());
  among_shards_ = link(arrangement.state_axes());
  between_stages_ = link(arrangement.stages, ReshardStep::Kind::kPermute);
}

// A GPU hides most of the shorter behind the longer.
double RoughModel::together(double work_seconds, double link_seconds) const {
  constexpr double kHidden = 0.7;
  return work_seconds + link_seconds -
         (overlaps_ ? kHidden * std::min(work_seconds, link_seconds) : 0);
}

// Through all layers, for this share of the batch.
double RoughModel::micro_batch_seconds(const Recipe& recipe, double share) const {
  double work = batch_seconds_;
  if (recipe.shards_sequence) work -= workload_.batch_seconds.replicated() * (1 - 1.0 / model_);
  const double summed = workload_.summed_bytes * share;
  double seconds = work * share + workload_.batch_ops * op_overhead_ +
                   among_model_.seconds(workload_.sums * (recipe.shards_sequence ? 2 : 1), summed) +
                   among_sequence_.seconds(workload_.sums, summed * sequence_ / model_ / 2);
  // Cheap ops are the first to be computed again.
  if (recipe.kept_share) seconds *= 1 + kForwardShare * std::pow(1 - *recipe.kept_share, 3);
  // Each micro-batch reads the weights, and adds to their gradients.
  const double accumulated = recipe.micro_batches > 1 && workload_.trains() ? 3 * weights_ : 0;
  return seconds + (weights_ + 2 * gradients_ + accumulated) / memory_bandwidth_;
}

double RoughModel::activation_bytes(const Recipe& recipe, double share) const {
  double bytes = activations_;
  if (recipe.shards_sequence) bytes -= workload_.activations.replicated() * (1 - 1.0 / model_) / 2;
  bytes *= share;
  if (!workload_.trains()) return bytes;
  // The first stage has begun a micro-batch for each stage before the first one comes back.
  // With interleaving, that one goes round several times.
  const double begun = stages_ * (2 * recipe.interleaving - 1);
  const double in_flight = std::min<double>(recipe.micro_batches, begun) * stage_share_;
  if (!recipe.kept_share) return bytes * in_flight;
  const double block = kLayersInBlock / std::max<double>(workload_.layers, kLayersInBlock);
  return bytes * std::min(in_flight, in_flight * std::max(*recipe.kept_share, kLeastKept) + block);
}

double RoughModel::gradient_bytes(const Recipe& recipe) const {
  const bool accumulates = recipe.micro_batches > 1 && workload_.trains();
  const double whole = (accumulates ? weights_ : gradients_) * stage_share_;
  // Gradients that are narrower than their weights are those of copies in the narrower type.
  const double copies = gradients_ < 0.75 * weights_ ? gradients_ * stage_share_ : 0;
  const double block = 2 * std::max(gradients_, copies) * kLayersInBlock /
                       std::max<double>(workload_.layers, kLayersInBlock);
  if (recipe.sharding == StateSharding::kWeights) return (whole + copies) / shards_ + block;
  return whole + copies;
}

RoughCost RoughModel::cost_of(const Recipe& recipe) const {
  const double count = recipe.micro_batches;
  const double share = std::ceil(workload_.rows / batch_ / count) / workload_.rows / sequence_;
  const bool gathers = recipe.sharding == StateSharding::kWeights;
  const double shards = recipe.sharding == StateSharding::kNone ? 1 : shards_;

  const double gradients = gradients_ * stage_share_;
  const double buckets = std::min(std::ceil(gradients / kLargestBucket),
                                  std::ceil(workload_.layers * stage_share_) + 1);
  double turn = micro_batch_seconds(recipe, share) * stage_share_;
  const double hop = workload_.summed_bytes / std::max(workload_.sums, 1.0) * share /
                     (recipe.shards_sequence ? model_ : 1);
  turn = together(turn, 2 * recipe.interleaving * between_stages_.seconds(1, hop));
  // Two gathers and a reduce-scatter are one and a half all-reduces.
  const double gathered = workload_.trains() ? 1.5 * gradients : 0.5 * weights_ * stage_share_;
  if (gathers) turn = together(turn, among_shards_.seconds(1.5 * buckets, gathered));
  const double turns = turn * (count + (stages_ - 1) / recipe.interleaving);

  double sums = among_replicas_.seconds(buckets, gradients);
  if (gathers) sums -= among_shards_.seconds(buckets, gradients);
  // A sharded update gathers the weights, which may be wider than their gradients.
  if (recipe.sharding == StateSharding::kUpdate && workload_.trains())
    sums += among_shards_.seconds(buckets, (weights_ * stage_share_ - gradients) / 2);
  const double update =
      (update_seconds_ / shards + workload_.update_ops * op_overhead_) * stage_share_;
  return {update + (count > 1 ? turns + sums : together(turns, sums)),
          (weights_ / (gathers ? shards : 1) + slots_ / shards) * stage_share_,
          activation_bytes(recipe, share) + gradient_bytes(recipe) + 1};
}

}  // namespace graphshard
