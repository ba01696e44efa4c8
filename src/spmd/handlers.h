// Code for the ops that are more than the same op on each shard. A rule names its handler.
#pragma once

#include "spmd/op_partitioner.h"

namespace graphshard {

// It must leave a value for each of the node's outputs in `results`.
using Handler = void (*)(OpPartitioner&);
using HandlerTable = absl::flat_hash_map<std::string_view, Handler>;

Handler find_handler(std::string_view name);

// A file of `handlers/` has one handler, or a table of them.
void restore_checkpoint(OpPartitioner& n);
void save_checkpoint(OpPartitioner& n);
void draw_shard(OpPartitioner& n);
void sample_rows(OpPartitioner& n);
void route_rows(OpPartitioner& n);
void slide_window(OpPartitioner& n);
HandlerTable batch_norm_handlers();
HandlerTable compiled_handlers();
HandlerTable indexing_handlers();
HandlerTable normalization_handlers();
HandlerTable recurrent_handlers();
HandlerTable reduction_handlers();
HandlerTable shape_handlers();
HandlerTable slicing_handlers();

// For a random op that has no stateless twin.
void draw_once(OpPartitioner& n);

// Makes each device print its shard of a tensor that is marked for it.
void print_shards(LocalRegion& region, Value marked);

// Sums of half-precision numbers are made in float32.
inline DataType accumulation_type(DataType type) {
  return type == DataType::kHalf || type == DataType::kBfloat16 ? DataType::kFloat : type;
}

// Lets XLA compile, along with a compiled node, the slices, pads and arithmetic that partitioning
// it has added: the local nodes from `first_id` on. They would otherwise cut the compiled code
// apart.
void mark_compiled_helpers(LocalRegion& region, Node& global, size_t first_id);

// Some kernels pick among numbers by comparisons alone. With a NaN among them, what they pick
// depends on the order of all the numbers, so a call with a NaN gathers them and runs the kernel on
// that.
//
// Whether the shard of any device along `axes` has a NaN.
inline Value has_nan(LocalBuilder& b, Value shard, AxisList axes) {
  const Value flat = b.flatten(b.op("IsNan", {shard}));
  return b.all_reduce(b.reduce("Any", flat, {0}, false), axes, Reduction::kAny, 1);
}

// All rows of a tensor if `condition` is as `wanted`, and else none.
inline Value rows_if(LocalBuilder& b, Value condition, bool wanted, Value tensor, int rank) {
  return b.slice(tensor, rank, 0, 0, b.select(condition, wanted ? -1 : 0, wanted ? 0 : -1));
}

// With a NaN, the rows of all shards; without, only this device's.
inline Value gather_rows_if(LocalBuilder& b, Value is_nan, Value shard, int rank, AxisList axes) {
  const Value all = b.all_gather(rows_if(b, is_nan, true, shard, rank), axes, 0, 0);
  return b.concat({all, rows_if(b, is_nan, false, shard, rank)}, 0);
}

inline bool has_static_shapes(OpPartitioner& n) {
  return n.region().partitioning().options.has_static_shapes;
}

}  // namespace graphshard
