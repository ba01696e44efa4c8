#include "ops/families.h"

namespace graphshard {
namespace {

// Along the gathered dimension each shard gives the rows that it has, and zeros for the rest.
void gather_from(OpContext& c, const Axes& source, int64_t along_index, int64_t batch_dims) {
  const int along = c.axis(along_index, source.size());
  if (batch_dims < 0) batch_dims += c.rank(1);
  if (batch_dims < 0 || batch_dims > std::min(along, c.rank(1))) {
    fail_at(c.node(), "batch_dims is out of range");
  }
  const Axes picks = c.free(Dims(c.dims(1).begin() + batch_dims, c.dims(1).end()));
  c.bind(1, joined(part(source, 0, batch_dims), picks));
  const DataType type = c.node().output().type();
  if (is_floating(type) || is_complex(type) || type == DataType::kInt32 ||
      type == DataType::kInt64) {
    c.reduce(source[along], Reduction::kAdd);
    c.needs_code(source[along]);
  }
  c.result(0, joined(joined(part(source, 0, along), picks), tail(source, along + 1)));
  c.lower_with("gather");
}

void gather(OpContext& c) {
  const bool has_axis = c.num_operands() > 2;
  gather_from(c, c.operand(0), has_axis ? c.integer(2) : 0, c.attr("batch_dims").integer());
}

void gather_from_variable(OpContext& c) {
  const int64_t batch_dims = c.attr("batch_dims").integer();
  const Axes source = c.held(0);
  if (batch_dims != 0) throw NoRule{"it gathers from a variable in batches"};
  gather_from(c, source, 0, 0);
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
  const Axes source = c.node().is("GatherNd") ? c.operand(0) : c.held(0);
  const size_t depth = index_depth(c, 1, source.size());
  Axes picks = c.operand(1);
  picks.pop_back();
  const Axes slice = tail(source, depth);
  for (const Axis& axis : slice) c.needs_at_least(axis, 1);
  c.result(0, joined(picks, slice));
}

// Binds the updates of an N-d scatter into `target`, and returns the axes that count them.
Axes bind_scattered(OpContext& c, int indices, int updates, const Axes& target) {
  const size_t depth = index_depth(c, indices, target.size());
  if (c.rank(indices) < 2) throw NoRule{"its indices are a vector"};
  for (const Axis& axis : part(target, 0, depth)) c.keep_whole(axis);
  Axes picks = c.operand(indices);
  picks.pop_back();
  c.bind(updates, joined(picks, tail(target, depth)));
  for (const Axis& axis : tail(target, depth)) c.needs_at_least(axis, 1);
  return picks;
}

void scatter_nd(OpContext& c) {
  const Axes target = c.free(c.elements(2));
  const Axes picks = bind_scattered(c, 0, 1, target);
  for (const Axis& axis : picks) {
    if (c.attr("T").type() != DataType::kBool && c.attr("T").type() != DataType::kString) {
      c.reduce(axis, Reduction::kAdd);
    }
  }
  c.shape_operand(2, target);
  c.result(0, target);
}

void scatter_nd_into(OpContext& c) {
  const Axes target = c.num_results() == 0 ? c.held(0) : c.operand(0);
  bind_scattered(c, 1, 2, target);
  c.result(0, target);
}

void unsorted_segments(OpContext& c, Reduction reduction) {
  const Axes data = c.operand(0);
  const Axes ids = part(data, 0, c.rank(1));
  c.bind(1, ids);
  for (const Axis& axis : ids) c.reduce(axis, reduction);
  const Axis segments = c.free(c.scalar(2));
  c.needs_code(segments);
  c.shape_operand(2, {segments});
  c.result(0, joined({segments}, tail(data, ids.size())));
  c.lower_with("unsorted_segments");
}

template <Reduction kReduction>
void unsorted_segments_by(OpContext& c) {
  unsorted_segments(c, kReduction);
}

void dynamic_partition(OpContext& c) {
  const Axes rest = tail(c.operand(0), c.rank(1));
  for (int i = 0; i < c.num_results(); ++i) {
    c.result(i, joined({OpContext::whole(Dim::unknown())}, rest));
  }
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
}

// Each shard of the first dimension lists its own elements; the lists are joined in order.
void where(OpContext& c) {
  const Axes axes = c.operand(0);
  if (!axes.empty()) c.needs_code(axes[0]);
  c.result(0, {OpContext::whole(Dim::unknown()), OpContext::whole(c.rank(0))});
  c.lower_with("where");
}

}  // namespace

OpFamily indexing_ops() {
  constexpr std::string_view kNotIndexed = "the dimensions that are not indexed";
  constexpr std::string_view kSegments = "all dimensions, the segments too";
  return {
      "Gathering, scattering and segments",
      {
          {"Gather GatherV2", gather, "all dimensions, the gathered one too"},
          {"ResourceGather", gather_from_variable, "all dimensions, the gathered one too",
           Effect::kReadsVariables},
          {"GatherNd", gather_nd, "the indices, and the dimensions that are not indexed"},
          {"ResourceGatherNd", gather_nd, "as GatherNd", Effect::kReadsVariables},
          {"ScatterNd", scatter_nd, "the updates, and the dimensions that are not indexed"},
          {"TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub "
           "TensorScatterUpdate ScatterNdNonAliasingAdd",
           scatter_nd_into, kNotIndexed},
          {"ResourceScatterNdAdd ResourceScatterNdMax ResourceScatterNdMin ResourceScatterNdSub "
           "ResourceScatterNdUpdate",
           scatter_nd_into, kNotIndexed, Effect::kWritesVariables},
          {"UnsortedSegmentSum", unsorted_segments_by<Reduction::kAdd>, kSegments},
          {"UnsortedSegmentProd", unsorted_segments_by<Reduction::kMul>, kSegments},
          {"UnsortedSegmentMin", unsorted_segments_by<Reduction::kMin>, kSegments},
          {"UnsortedSegmentMax", unsorted_segments_by<Reduction::kMax>, kSegments},
          {"SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum",
           "_ ..., - -> _ ...; nonempty ..."},
          {"SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum",
           "_ ..., - -> _ ...; nonempty ..."},
          {"SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments "
           "SparseSegmentSumWithNumSegments SparseSegmentMeanGrad SparseSegmentSqrtNGrad "
           "SparseSegmentSumGrad",
           "_ ..., -, -, size s -> s ...; whole s; nonempty ..."},
          {"DynamicPartition", dynamic_partition, "the dimensions after the partitioned ones"},
          {"DynamicStitch ParallelDynamicStitch", dynamic_stitch,
           "the dimensions after the indexed ones"},
          {"Where", where, "the first dimension"},
      }};
}

}  // namespace graphshard
