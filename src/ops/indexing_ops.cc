#include "ops/families.h"

namespace graphshard {
namespace {

// Whether one shard's elements can be picked out by adding the others' zeros to them.
bool can_add_shards(const OpContext& c) { return is_summable(c.node().output().type()); }

// Along the gathered dimension each shard gives the rows that it has, and zeros for the rest.
void gather_from(OpContext& c, const Axes& source, int64_t along_index, int64_t batch_dims) {
  const int along = c.axis(along_index, source.size());
  if (batch_dims < 0) batch_dims += c.rank(1);
  if (batch_dims < 0 || batch_dims > std::min(along, c.rank(1))) {
    fail_at(c.node(), "batch_dims is out of range");
  }
  const Axes picks = c.free(Dims(c.dims(1).begin() + batch_dims, c.dims(1).end()));
  c.bind(1, joined(part(source, 0, batch_dims), picks));
  if (can_add_shards(c)) c.reduce_in_handler(source[along], Reduction::kAdd);
  c.result(0, joined(joined(part(source, 0, along), picks), tail(source, along + 1)));
  c.use_handler("gather");
}

void gather(OpContext& c) {
  const bool has_axis = c.num_operands() > 2;
  gather_from(c, c.operand(0), has_axis ? c.integer(2) : 0, c.attr("batch_dims").integer());
}

void gather_from_variable(OpContext& c) {
  const int64_t batch_dims = c.attr("batch_dims").integer();
  const Axes source = c.held(0);
  if (batch_dims < 0) throw NoRule{"it counts its batch dimensions from the end"};
  gather_from(c, source, batch_dims, batch_dims);
  if (batch_dims > 0) c.keep_whole(source[batch_dims]);
}

// How many dimensions each index of an N-d gather or scatter names.
size_t index_depth(OpContext& c, int indices, size_t rank) {
  c.require_rank(indices, 1, INT32_MAX);
  const Dim depth = c.dims(indices).back();
  if (!depth.is_static()) throw NoRule{"the length of its indices is known only at run time"};
  if (static_cast<size_t>(depth.scale) > rank) fail_at(c.node(), "its indices are too long");
  return depth.scale;
}

void gather_nd(OpContext& c) {
  const Axes source = c.is("GatherNd") ? c.operand(0) : c.held(0);
  const size_t depth = index_depth(c, 1, source.size());
  Axes picks = c.operand(1);
  picks.pop_back();
  for (const Axis& axis : source) c.needs_at_least(axis, 1);
  for (const Axis& axis : part(source, 0, can_add_shards(c) ? depth : 0))
    c.reduce_in_handler(axis, Reduction::kAdd);
  c.result(0, joined(picks, tail(source, depth)));
  c.use_handler("gather_nd");
}

// Binds the updates of an N-d scatter into `target`, and returns the axes that count them.
Axes bind_scattered(OpContext& c, int indices, int updates, const Axes& target) {
  const Facts& places = c.facts(indices);
  if (places.rank() < 2 || !places.dims.back().is_static() || !c.facts(updates).has_rank) {
    c.keep_whole(target);
    return {};
  }
  const size_t depth = index_depth(c, indices, target.size());
  for (const Axis& axis : part(target, 0, depth)) c.needs_code(axis);
  c.use_handler("scatter_nd");
  Axes picks = c.operand(indices);
  picks.pop_back();
  c.bind(updates, joined(picks, tail(target, depth)));
  for (const Axis& axis : tail(target, depth)) c.needs_at_least(axis, 1);
  return picks;
}

void scatter_nd(OpContext& c) {
  const Axes target = c.free(c.elements(2));
  const Axes picks = bind_scattered(c, 0, 1, target);
  const DataType type = c.attr("T").type();
  const bool adds = type != DataType::kBool && type != DataType::kString;
  for (const Axis& axis : picks) c.reduce(axis, adds ? Reduction::kAdd : Reduction::kNone);
  c.shape_operand(2, target);
  c.result(0, target);
}

void scatter_nd_into(OpContext& c) {
  const Axes target = c.num_results() == 0 ? c.held(0) : c.operand(0);
  bind_scattered(c, 1, 2, target);
  c.result(0, target);
}

void dynamic_partition(OpContext& c) {
  const Axes rest = tail(c.operand(0), c.rank(1));
  for (int i = 0; i < c.num_results(); ++i) {
    c.result(i, joined({kAnyLength}, rest));
  }
  c.use_handler("dynamic_partition");
}

void dynamic_stitch(OpContext& c) {
  const int count = c.num_operands() / 2;
  c.require_rank(count, c.rank(0), INT32_MAX);
  const Axes rest = c.free(Dims(c.dims(count).begin() + c.rank(0), c.dims(count).end()));
  Dim length = 0;
  for (int i = 0; i < count; ++i) {
    c.bind(count + i, joined(OpContext::whole(c.dims(i)), rest));
    const std::optional<std::vector<int64_t>> places = c.facts(i).constant();
    if (!places) length = Dim::unknown();
    for (const int64_t place : places.value_or(std::vector<int64_t>())) {
      if (length.is_static()) length = std::max(length.scale, place + 1);
    }
  }
  for (const Axis& axis : rest) c.needs_at_least(axis, 1);
  c.result(0, joined({OpContext::whole(length)}, rest));
  c.use_handler("dynamic_stitch");
}

// Each shard of the first dimension lists its own elements; the lists are joined in order.
void where(OpContext& c) {
  const Axes axes = c.operand(0);
  if (!axes.empty()) c.needs_code(axes[0]);
  c.result(0, {kAnyLength, OpContext::whole(c.rank(0))});
  c.use_handler("where");
}

}  // namespace

OpFamily indexing_ops() {
  constexpr std::string_view kTarget = "all dimensions; each shard makes its own updates";
  return {
      "Gathering and scattering",
      {
          {"Gather GatherV2", gather, "all dimensions, the gathered one too", Work::kGathers},
          {"ResourceGather", gather_from_variable, "all dimensions, the gathered one too",
           Effect::kReadsVariables, Work::kGathers},
          {"GatherNd", gather_nd, "all dimensions, the gathered ones too", Work::kGathers},
          {"ResourceGatherNd", gather_nd, "as GatherNd", Effect::kReadsVariables, Work::kGathers},
          {"ScatterNd", scatter_nd, "the updates, and all dimensions of the result"},
          {"TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub "
           "TensorScatterUpdate",
           scatter_nd_into, kTarget, kInPlace},
          {"ScatterNdNonAliasingAdd", scatter_nd_into, kTarget},
          {"ResourceScatterNdAdd ResourceScatterNdMax ResourceScatterNdMin ResourceScatterNdSub "
           "ResourceScatterNdUpdate",
           scatter_nd_into, kTarget, Effect::kWritesVariables, Work::kUpdatesRows},
          {"DynamicPartition", dynamic_partition, "the dimensions after the partitioned ones",
           kDataDependentSize, kSelectsRows},
          {"DynamicStitch ParallelDynamicStitch", dynamic_stitch,
           "the dimensions after the indexed ones"},
          {"Where", where, "the first dimension", kDataDependentSize, kSelectsRows},
          {"UnravelIndex", "..., r -> r ...; whole r; nonempty ..."},
      }};
}

}  // namespace graphshard
