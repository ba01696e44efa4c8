// Code for the ops that are more than the same op on each shard. A rule names its lowering.
#pragma once

#include <string_view>
#include <vector>

#include "spmd/node_lowering.h"

namespace graphshard {

// It must leave a value for each of the node's outputs in `results`.
using Lowering = void (*)(NodeLowering&);
using LoweringTable = std::vector<std::pair<std::string_view, Lowering>>;

Lowering find_lowering(std::string_view name);

// One table for each file of `lowerings/`.
LoweringTable checkpoint_lowerings();
LoweringTable compiled_lowerings();
LoweringTable indexing_lowerings();
LoweringTable normalization_lowerings();
LoweringTable random_lowerings();
LoweringTable reduction_lowerings();
LoweringTable shape_lowerings();
LoweringTable slicing_lowerings();
LoweringTable window_lowerings();

// For a random op that has no stateless twin.
void draw_once(NodeLowering& n);

// Makes each device print its shard of a tensor that is marked for it.
void print_shards(LocalRegion& region, Value marked);

// Sums of half-precision numbers are made in float32.
inline DataType accumulation_type(DataType type) {
  return type == DataType::kHalf || type == DataType::kBfloat16 ? DataType::kFloat : type;
}

}  // namespace graphshard
