// The plans that people write by hand, as a few numbers each.
#pragma once

#include "autoshard/plan.h"

namespace graphshard {

// A mesh, and the part that each axis plays. Those that are not named here split the batch.
struct Arrangement {
  Mesh mesh;
  // Each has one axis at most.
  AxisList stages = {};
  AxisList model = {};
  AxisList sequence = {};
  // It splits the batch too, and state is sharded along it alone, which spares the slow links.
  AxisList shards = {};

  AxisList batch() const {
    return mesh.splitting_axes().among(~(stages.mask() | model.mask() | sequence.mask()));
  }
  // Those along which gradients are summed.
  AxisList replicas() const { return AxisList::of_mask(batch().mask() | sequence.mask()); }
  AxisList state_axes() const { return shards.empty() ? replicas() : shards; }
  int size(AxisList axes) const { return mesh.num_shards(axes); }
};

// What is left to choose on an arrangement.
struct Recipe {
  StateSharding sharding = StateSharding::kNone;
  bool shards_sequence = false;
  int micro_batches = 1;
  int interleaving = 1;
  std::optional<double> kept_share = {};

  bool operator==(const Recipe&) const = default;
};

}  // namespace graphshard
