// An index that is out of range for the whole tensor stays so for a shard, and fails as it did.
#include "ops/skipped_rows.h"
#include "ops/traits.h"
#include "spmd/handlers.h"

namespace graphshard {
namespace {

struct LocalIndices {
  Value offsets;       // From the shard's first row.
  Value is_elsewhere;  // In range, but of another shard.
  Value is_here;
  bool are_vectors = false;
};

// `begin`, `extent` and `size` are scalars, or vectors if each index is one.
LocalIndices localize(LocalBuilder& b, Value indices, Value begin, Value extent, Value size,
                      bool are_vectors) {
  const auto is_below = [&](Value index, Value end) {
    const Value each = b.op(
        "LogicalAnd",
        {b.op("GreaterEqual", {index, b.integer(0, index.type())}), b.op("Less", {index, end})});
    return are_vectors ? b.reduce("All", each, {-1}, false) : each;
  };
  const Value offsets = b.op("Sub", {indices, begin});
  const Value is_here = is_below(offsets, extent);
  const Value in_range = is_below(indices, size);
  return {offsets, b.op("LogicalAnd", {in_range, b.op("LogicalNot", {is_here})}), is_here,
          are_vectors};
}

DataType index_type_for(Value indices) {
  return indices.type() == DataType::kInt64 ? DataType::kInt64 : DataType::kInt32;
}

LocalIndices localize(OpPartitioner& n, Value indices, int tensor, int dimension) {
  LocalBuilder& b = n.builder();
  const DataType type = index_type_for(indices);
  const Value begin = b.scalar(n.begin(tensor, dimension), type);
  const Value extent = b.scalar(n.extent(tensor, dimension), type);
  const Value size = b.scalar(b.global_size(n.sizes(tensor)[dimension]), type);
  return localize(b, b.cast(indices, type), begin, extent, size, false);
}

// For indices that each name `depth` dimensions. Those that `tensor` lacks have no bounds.
LocalIndices localize_places(OpPartitioner& n, Value indices, int tensor, int64_t depth) {
  LocalBuilder& b = n.builder();
  const DataType type = index_type_for(indices);
  std::vector<Size> begins(depth, 0);
  std::vector<Size> extents(depth, INT32_MAX);
  std::vector<Size> sizes(depth, INT32_MAX);
  for (int d = 0; d < depth && d < n.rank(tensor); ++d) {
    begins[d] = n.begin(tensor, d);
    extents[d] = n.extent(tensor, d);
    sizes[d] = b.global_size(n.sizes(tensor)[d]);
  }
  const Value begin = b.vector(begins, type);
  const Value extent = b.vector(extents, type);
  return localize(b, b.cast(indices, type), begin, extent, b.vector(sizes, type), true);
}

// The indices of other shards become `spare`, and those out of range -1.
Value redirected(LocalBuilder& b, const LocalIndices& local, Size spare, int rank) {
  const DataType type = local.offsets.type();
  const Value missing =
      b.select_elements(local.is_elsewhere, b.scalar(spare, type), b.integer(-1, type), rank);
  return b.select_elements(local.is_here, local.offsets, missing, rank);
}

// Leaves the indices of other shards out of operand `indices`, and their values out of `values`.
void keep_own_entries(OpPartitioner& n, const LocalIndices& local, int indices,
                      const std::vector<int>& values) {
  LocalBuilder& b = n.builder();
  if (has_static_shapes(n)) {
    const int trailing = local.are_vectors ? 1 : 0;
    n.operands[indices] = redirected(b,
                                     {local.offsets, b.with_trailing(local.is_elsewhere, trailing),
                                      b.with_trailing(local.is_here, trailing)},
                                     kForeignIndex, 0);
    return;
  }
  const Value is_kept = b.op("LogicalNot", {local.is_elsewhere});
  const Value flat = b.flatten(is_kept);
  const Value kept = b.flatten(b.op("Where", {flat}));
  const Value listed = b.op("Reshape", {b.op("Rank", {is_kept}), b.integers({1})});
  // GatherNd would be shorter, but refuses values that have no elements.
  const auto kept_of = [&](Value entries) {
    const Value each = b.op("Slice", {b.op("Shape", {entries}), listed, b.integers({-1})});
    const Value list = b.op("Reshape", {entries, b.concat({b.op("Shape", {flat}), each}, 0)});
    return b.op("GatherV2", {list, kept, b.integer(0)});
  };
  n.operands[indices] = kept_of(local.offsets);
  for (const int i : values) {
    const bool is_scalar = n.facts(i).has_rank && n.rank(i) == 0;
    if (!is_scalar) n.operands[i] = kept_of(n.operands[i]);
  }
}

Node* run_on_own_entries(OpPartitioner& n) {
  Node* kernel = n.run_kernel();
  if (has_static_shapes(n)) kernel->set_attr(kSkipsForeignAttr, attr::boolean(true));
  return kernel;
}

void gather(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int along = n.node().num_inputs() > 2 ? n.dimension_in(2, 0) : 0;
  auto batch_dims = static_cast<int>(n.node().attr("batch_dims").integer());
  if (batch_dims < 0) batch_dims += n.rank(1);
  const LocalIndices local = localize(n, n.operands[1], 0, along);
  const Value indices = redirected(b, local, 0, n.rank(1));
  Value rows;
  if (n.split(0, along).may_be_shorter(n.sizes(0)[along], 1, n.mesh())) {
    Value source = n.operands[0];
    if (n.node().is("ResourceGather")) {
      source = n.read_variable(source, n.node().attr("dtype"));
      b.state_shape(source, n.sizes(0), n.layout(0));
    }
    source = b.pad(source, n.rank(0), along, 0, b.maximum(b.subtract(1, n.extent(0, along)), 0));
    rows = b.op("GatherV2", {source, indices, b.integer(along)},
                {{"batch_dims", attr::integer(batch_dims)}});
  } else {
    n.operands[1] = indices;
    infer_attrs_from_inputs(*n.run_kernel());
    rows = n.results[0];
  }
  Value mask = local.is_here;
  for (int d = batch_dims; d < n.rank(0); ++d) {
    if (d != along) mask = b.op("ExpandDims", {mask, b.integer(d < along ? batch_dims : -1)});
  }
  n.results = {b.select_elements(mask, rows, b.number(0, rows.type()), n.rank(n.result_tensor()))};
}

void gather_nd(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int64_t depth = n.sizes(1).back().scale;
  const LocalIndices local = localize_places(n, n.operands[1], 0, depth);
  const LocalIndices wide = {local.offsets, b.with_trailing(local.is_elsewhere, 1),
                             b.with_trailing(local.is_here, 1)};
  n.operands[1] = redirected(b, wide, 0, n.rank(1));
  infer_attrs_from_inputs(*n.run_kernel());
  const Value is_here = b.with_trailing(local.is_here, n.rank(0) - static_cast<int>(depth));
  n.results[0] = b.select_elements(is_here, n.results[0], b.number(0, n.results[0].type()),
                                   n.rank(n.result_tensor()));
}

void scatter_nd(OpPartitioner& n) {
  const bool makes_target = n.node().is("ScatterNd");
  const int indices = makes_target ? 0 : 1;
  const DataType index_type = n.operands[indices].type();
  const int target = makes_target ? n.result_tensor() : 0;
  const int64_t depth = n.sizes(indices).back().scale;
  keep_own_entries(n, localize_places(n, n.operands[indices], target, depth), indices,
                   {indices + 1});
  n.operands[indices] = n.builder().cast(n.operands[indices], index_type);
  run_on_own_entries(n);
}

void sparse_to_dense(OpPartitioner& n) {
  const int dense = n.result_tensor();
  keep_own_entries(n, localize_places(n, n.operands[0], dense, n.rank(dense)), 0, {2});
  run_on_own_entries(n);
}

void ctc_loss(OpPartitioner& n) {
  keep_own_entries(n, localize_places(n, n.operands[1], n.result_tensor(), 2), 1, {2});
  // The sequence that an empty shard is padded with needs a label, and a step for it.
  LocalBuilder& b = n.builder();
  const Size padded = b.maximum(b.subtract(1, n.extent(3, 0)), 0);
  n.operands[1] = b.pad(n.operands[1], 2, 0, 0, padded);
  n.operands[2] = b.pad(n.operands[2], 1, 0, 0, padded);
  n.operands[3] = b.op("AddV2", {n.operands[3], b.scalar(padded, DataType::kInt32)});
  n.run_kernel();
}

// Each shard reduces its own rows, and is neutral in the segments that it has no rows of.
void sorted_segments(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const std::string_view op = n.node().op();
  const int rank = n.rank(0);
  if (n.sizes(1)[0] != n.sizes(0)[0])
    n.require_size(1, 0, n.sizes(0)[0], b.global_size(n.sizes(0)[0]));
  Value data = n.operands[0];
  const Value zero = b.number(0, data.type());
  const auto count = [&](Value ids) { return b.op("SegmentSum", {b.op("OnesLike", {ids}), ids}); };
  const Value counts = count(n.operands[1]);
  const Size segments = b.local_size(counts, 0);
  const auto for_all_segments = [&](Value some, int its_rank) {
    return b.pad(some, its_rank, 0, 0, b.subtract(segments, b.local_size(some, 0)));
  };
  const auto is_used = [&](Value of) {
    return b.with_trailing(b.cast(of, DataType::kBool), rank - 1);
  };
  Size first = n.begin(0, 0);
  Size length = n.extent(0, 0);
  if (is_floating(data.type()) && (op == "SegmentMax" || op == "SegmentMin")) {
    const Value is_nan = has_nan(b, data, n.split(0, 0).axes);
    data = gather_rows_if(b, is_nan, data, rank, n.split(0, 0).axes);
    first = b.select(is_nan, 0, first);
    length = b.select(is_nan, -1, length);
  }
  const Value ids = b.slice(n.operands[1], 1, 0, first, length);
  Value own = for_all_segments(b.op(op == "SegmentMean" ? "SegmentSum" : op, {data, ids}), rank);
  if (op == "SegmentMean") {
    own = b.op("DivNoNan", {own, b.with_trailing(b.cast(counts, data.type()), rank - 1)});
  } else if (op != "SegmentSum") {
    Value neutral =
        b.reduce(op.substr(std::size("Segment") - 1), b.slice(data, rank, 0, 0, 0), {0}, true);
    if (op != "SegmentProd") neutral = b.select_elements(is_used(counts), neutral, zero, rank);
    own = b.select_elements(is_used(for_all_segments(count(ids), 1)), own, neutral, rank);
  }
  n.results = {own};
}

// The rows of other shards are read from a row of zeros, so that means count them all.
void sparse_segments(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  n.operands[0] = b.pad(n.operands[0], n.rank(0), 0, 0, 1);
  n.operands[1] = redirected(b, localize(n, n.operands[1], 0, 0), n.extent(0, 0), 1);
  n.run_kernel();
}

// The kernel drops the rows of a negative segment.
void unsorted_segments(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int rows = n.rank(1) > 0 ? n.rule().factor_of(1, 0) : kWhole;
  if (rows != kWhole && n.rule().factors[rows].needs_code && !n.split(1, 0).is_replicated() &&
      !has_static_shapes(n)) {
    const AxisList axes = n.split(1, 0).axes;
    const Value is_nan = has_nan(b, n.operands[0], axes);
    for (const int i : {0, 1})
      n.operands[i] = gather_rows_if(b, is_nan, n.operands[i], n.rank(i), axes);
  }
  const LocalIndices local = localize(n, n.operands[1], n.result_tensor(), 0);
  n.operands[1] = b.select_elements(local.is_elsewhere, b.integer(-1, local.offsets.type()),
                                    local.offsets, n.rank(1));
  infer_attrs_from_inputs(*n.run_kernel());
}

void update_rows(OpPartitioner& n) {
  const int indices = indices_operand(n.node());
  std::vector<int> values;
  for (int i = 1; i < n.node().num_inputs(); ++i) {
    if (i != indices && !n.facts(i).is_handle()) values.push_back(i);
  }
  keep_own_entries(n, localize(n, n.operands[indices], 0, 0), indices, values);
  infer_attrs_from_inputs(*run_on_own_entries(n));
}

void where(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  std::vector<Size> corner(n.rank(0), 0);
  corner[0] = n.begin(0, 0);
  n.run_kernel();
  n.results[0] = b.all_gather(b.op("AddV2", {n.results[0], b.vector(corner)}), n.split(0, 0).axes,
                              0, n.bytes(0));
}

// For ops whose first results are sparse matrices with a row for each item of a batch: all their
// indices, then their values, then their shapes.
void sparse_rows(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int batch = n.node().is("CTCGreedyDecoder") ? 1 : 0;
  const AxisList axes = n.split(batch, 0).axes;
  const size_t count =
      n.node().op().starts_with("Parse") ? n.node().attr("sparse_types").types().size() : 1;
  n.run_kernel();
  for (size_t i = 0; i < count; ++i) {
    const Value indices = b.op("AddV2", {n.results[i], b.vector({n.begin(batch, 0), 0})});
    n.results[i] = b.all_gather(indices, axes, 0, n.bytes(batch));
    n.results[count + i] = b.all_gather(n.results[count + i], axes, 0, n.bytes(batch));
    Value& shape = n.results[2 * count + i];
    const Value width = b.all_reduce(b.element(shape, 1).value, axes, Reduction::kMax, 0);
    shape = b.vector({b.global_size(n.sizes(batch)[0]), Size(width)});
  }
}

}  // namespace

HandlerTable indexing_handlers() {
  return {{"gather", gather},
          {"unsorted_segments", unsorted_segments},
          {"update_rows", update_rows},
          {"where", where},
          {"gather_nd", gather_nd},
          {"scatter_nd", scatter_nd},
          {"sparse_to_dense", sparse_to_dense},
          {"ctc_loss", ctc_loss},
          {"sorted_segments", sorted_segments},
          {"sparse_segments", sparse_segments},
          {"sparse_rows", sparse_rows}};
}

}  // namespace graphshard
