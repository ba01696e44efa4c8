#pragma once

#include <optional>
#include <vector>

#include "sharding/mesh.h"

namespace graphshard {

// How a call is spread over time: what a plan says beside its layouts.
struct StepPlan {
  static constexpr int kMostMicroBatches = 1 << 16;
  static constexpr int kOpen = -1;

  int micro_batches = 1;
  // The axis that holds stages, or -1. It has more than one place.
  int stage_axis = -1;
  // Each stage gets so many runs of layers, in turn with the others.
  int interleaving = 1;
  // By variable: its stage, or kOpen for `assign_stages` to choose. Those past the end are open.
  std::vector<int> variable_stages = {};
  // With recomputation: about the share of the activations' bytes that may stay for the backward
  // pass. At 0, as few stay as can.
  std::optional<double> kept_share = {};

  bool operator==(const StepPlan&) const = default;
  bool has_stages() const { return stage_axis >= 0; }
  // Whether the call runs as the model wrote it.
  bool is_plain() const { return micro_batches == 1 && !has_stages() && !kept_share; }
  int stage_of(int variable) const {
    return variable < std::ssize(variable_stages) ? variable_stages[variable] : kOpen;
  }
  int num_stages(const Mesh& mesh) const { return has_stages() ? mesh.axes()[stage_axis].size : 1; }

  // The devices of one stage, over which tensors are split. Its axes have the numbers of `mesh`'s.
  Mesh stage_mesh(const Mesh& mesh) const {
    return has_stages() ? mesh.with_size(stage_axis, 1) : mesh;
  }
  // The same, with the micro-batches as an axis: what `Layouts` and `partition` are given.
  Mesh mesh_in_time(const Mesh& mesh) const {
    return stage_mesh(mesh).with_time_axis(micro_batches);
  }
};

}  // namespace graphshard
