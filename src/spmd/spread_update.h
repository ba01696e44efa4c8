// Where a spread update meets the work on the batch: gradients are scattered and weights gathered.
#pragma once

#include "spmd/local_region.h"

namespace graphshard {

// On an exchange of weights or gradients. They go in buckets, so that few are whole at any time.
// It gives about the bytes that a device holds of the tensor while it is whole.
inline constexpr std::string_view kPacedAttr = "_paced";
inline constexpr int64_t kLargestBucket = 32 << 20;

// The layout that an operand or result, numbered as in a Rule, is taken to have when the node's
// assignment is chosen.
const Layout& layout_to_go_by(const LocalRegion& region, Node& node, int tensor);

// `made` is `value` in another layout.
void mark_if_paced(const Partitioning& all, Value value, Value made);

}  // namespace graphshard
