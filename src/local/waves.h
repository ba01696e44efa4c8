// A CPU runs many ops at once, so its segments are not chained node by node. Their order is cut
// into *waves*: runs of nodes that stay within the order's peak of memory, however they overlap. A
// fence holds each wave back until the one before has ended. Far from the peak, waves are long.
#pragma once

#include <span>
#include <vector>

#include "local/value_sizes.h"

namespace graphshard {

// An op on smaller tensors neither waits at a fence nor is awaited.
inline constexpr double kLargeBytes = 16 << 10;
inline constexpr double kFewestSpareBytes = 256 << 10;

// Marks a region whose segments are in order, with how far its waves may pass their peaks.
// `peak_bytes` is the highest of these.
void allow_spare_bytes(Function& region, double peak_bytes);
bool runs_in_waves(Function& region);

struct Fence {
  std::vector<Node*> awaited;
  std::vector<Node*> waiting;
};

// For a segment of such a region, or a part of one.
std::vector<Fence> find_fences(std::span<Node* const> nodes, const ValueSizes& sizes);

}  // namespace graphshard
