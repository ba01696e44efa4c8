#pragma once

#include "sharding/layout.h"

namespace graphshard {

// One step from a layout towards another.
struct ReshardStep {
  enum class Kind : uint8_t {
    kSlice,          // Keep a part of what is there.
    kAllGather,      // Join `dimension` over `axes`.
    kAllReduce,      // Combine terms over `axes`.
    kReduceScatter,  // The same, each device keeping only its part of `dimension`.
    kAllToAll,       // `axes` move from `dimension` to `to_dimension`.
    kPermute,        // Shards keep their bounds but change devices.
    kRebalance,      // The bounds along `dimension` move.
    kMakePartial,    // One device along `axes` keeps the value, and the others hold zeros.
  };
  Kind kind;
  Layout result;
  AxisList axes = {};
  int dimension = -1;
  int to_dimension = -1;
};

using ReshardPlan = absl::InlinedVector<ReshardStep, 2>;

// The one routine that turns any layout into any other. Steps that shrink a shard come first, and
// those that grow it last. Both layouts must be normalized.
ReshardPlan plan_reshard(const Dims& sizes, const Layout& from, const Layout& to, const Mesh& mesh);

// The elements that a device sends for each element of the whole tensor.
double reshard_traffic(const Dims& sizes, const Layout& from, const Layout& to, const Mesh& mesh);

}  // namespace graphshard
