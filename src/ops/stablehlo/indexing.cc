// Gathers, scatters and segments. XLA clamps or drops an index that is out of range, so each is
// checked.
#include <limits>

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

Tensor as_rows(X indices) { return expand(indices, indices.rank()); }

Tensor gather_along(Op& c, X x, int64_t axis) {
  const int64_t batch = c.attr("batch_dims").integer();
  const int shared = batch < 0 ? c[1].axis(batch) : static_cast<int>(batch);
  const int first = axis == 0 ? shared : x.axis(axis);
  Tensor taken = gather(x, as_rows(c[1]), first, shared);
  if (taken.size() > 0 && !c.takes_any_index()) c.require_in_range(c[1], {x.dim(first)});
  return taken;
}

Tensor gather_nd(Op& c, X x) {
  Tensor taken = gather(x, c[1]);
  if (!c.takes_any_index()) c.require_in_range(c[1], part_of(x.shape, 0, c[1].dim(-1)));
  return taken;
}

// A vector of indices has one for each row.
Tensor nd_indices(Op& c, int operand, X x) {
  const Tensor indices = c[operand].rank() == 1 ? as_rows(c[operand]) : c[operand];
  return c.places_to_update(indices, part_of(x.shape, 0, indices.dim(-1)));
}

Tensor scatter_into(X x, X indices, X updates, std::string_view op) {
  if (indices.size() == 0 && updates.size() == 0) return x;
  if (op == "add" && x.type == DataType::kBool) op = "or";
  // In TensorFlow an update that is NaN never wins.
  if ((op == "minimum" || op == "maximum") && is_floating(x.type)) {
    const Tensor loser = neutral(*x.code, op, x.type);
    return scatter(x, indices, select(differs(updates, updates), loser, updates), op);
  }
  return scatter(x, indices, updates, op);
}

Tensor tensor_scatter(Op& c, std::string_view op) {
  return scatter_into(c[0], nd_indices(c, 1, c[0]), c[2], op);
}

// Once the call has failed, all updates fall outside. That costs less than a choice between two
// tables.
void update_variable(Op& c, X indices, X updates, std::string_view op) {
  const Tensor places = select(c.is_sound(), indices, -1);
  // Updates of one row may be combined with one another first.
  if (op == "subtract") return c.write_guarded(0, scatter_into(c.read(0), places, -updates, "add"));
  if (op != "divide") return c.write_guarded(0, scatter_into(c.read(0), places, updates, op));
  if (is_integer(updates.type)) unsupported("it divides rows of integers");
  c.write_guarded(0, c.read(0) / scatter_into(like(c.read(0), 1), places, updates, "multiply"));
}

void update_rows(Op& c, std::string_view op) {
  const Tensor x = c.read(0);
  const Tensor updates =
      c[2].rank() == 0 ? broadcast_to(c[2], c[1].shape + part_of(x.shape, 1)) : c[2];
  update_variable(c, c.places_to_update(as_rows(c[1]), {x.dim(0)}), updates, op);
}

void update_elements(Op& c, std::string_view op) {
  update_variable(c, nd_indices(c, 1, c.read(0)), c[2], op);
}

Tensor scatter_nd(Op& c) {
  const Tensor zeros = full(c.code, c.integers(2), 0, c.type());
  return scatter_into(zeros, nd_indices(c, 0, zeros), c[1], "add");
}

// What an empty segment has: of floats, the finite extremes.
Tensor segment_start(Op& c, std::string_view op) {
  if (!is_floating(c.type()) || (op != "maximum" && op != "minimum"))
    return neutral(c.code, op, c.type());
  const double largest = c.type() == DataType::kDouble  ? std::numeric_limits<double>::max()
                         : c.type() == DataType::kFloat ? std::numeric_limits<float>::max()
                         : c.type() == DataType::kHalf  ? 65504
                                                        : 0x1.FEp127;
  return c.code.number(op == "maximum" ? -largest : largest, c.type());
}

Tensor unsorted_segments(Op& c, std::string_view op) {
  const int64_t count = c.integer(2);
  c.require(convert(c[1], DataType::kInt64) < count,
            fmt::format("a segment's id is not below {}", count));
  const Shape shape = Shape{count} + part_of(c[0].shape, c[1].rank());
  return scatter(broadcast_to(segment_start(c, op), shape), as_rows(c.without_repeats(c[1])), c[0],
                 op);
}

// The sums, and how many rows each has.
Tensors sparse_segments(Op& c) {
  const int64_t count = c.integer(3);
  c.require_in_range(c[1], {c[0].dim(0)});
  c.require_in_range(c[2], {count});
  const Tensor zeros = full(c.code, with_size(c[0].shape, 0, count), 0, c.type());
  const Tensor rows = scatter(full(c.code, {count}, 0, c.type()), as_rows(c[2]),
                              full(c.code, c[2].shape, 1, c.type()), "add");
  return {scatter(zeros, as_rows(c[2]), take(c[0], c[1]), "add"),
          with_trailing(maximum(rows, 1), zeros.rank())};
}

Tensor dynamic_stitch(Op& c) {
  const int count = c.size() / 2;
  const Shape row = part_of(c[count].shape, c[0].rank());
  Tensors indices;
  Tensors rows;
  for (int i = 0; i < count; ++i) {
    indices.push_back(flatten(c[i]));
    rows.push_back(reshape(c[count + i], Shape{c[i].size()} + row));
  }
  const Tensor places = concat(indices, 0);
  int64_t size = 0;
  for (X own : c.all(0, count)) {
    for (const int64_t place : integers_of(own)) size = std::max(size, place + 1);
  }
  // The last row for a place wins, in whatever order a device scatters.
  const Tensor winners = scatter(full(c.code, {size}, -1, places.type), as_rows(places),
                                 iota(c.code, places.shape, 0), "maximum");
  const Tensor taken = take(concat(rows, 0), winners);
  return select(with_trailing(winners >= 0, taken.rank()), taken, 0);
}

Tensor sparse_to_dense(Op& c) {
  const Tensor start = broadcast_to(c[3], c.integers(1));
  const Tensor indices = c[0].rank() == 2 ? c[0] : reshape(c[0], {c[0].size(), 1});
  return scatter(start, c.places_to_update(indices, start.shape),
                 broadcast_to(c[2], {indices.shape[0]}));
}

Tensor count_values(Op& c, bool by_row) {
  const Tensor values = by_row ? c[0] : reshape(c[0], {1, c[0].size()});
  c.require(values >= 0, "a value is negative");
  const Tensor weights =
      c[2].size() == 0 ? full(c.code, values.shape, 1, c.type()) : reshape(c[2], values.shape);
  const Tensor zeros = full(c.code, {values.shape[0], c.integer(1)}, 0, c.type());
  const Tensor places = stack({iota(c.code, values.shape, 0, values.type), values}, 2);
  const Tensor counts = c.flag("binary_output") ? scatter(zeros, places, like(weights, 1))
                                                : scatter(zeros, places, weights, "add");
  return by_row ? counts : flatten(counts);
}

Tensor unravel_index(Op& c) {
  const Shape shape = c.integers(1);
  c.require_in_range(c[0], {product(shape)});
  return stack(mapped(span_of(0, std::ssize(shape)), [&](int64_t d) {
    return c[0] / c.code.integer(product(part_of(shape, d + 1)), c.type()) %
           c.code.integer(shape[d], c.type());
  }));
}

// Only what is known before the run can decide a shape.
Tensor where(Op& c) {
  const Shape flags = integers_of(convert(c[0], DataType::kBool));
  const Shape found =
      filtered(span_of(0, std::ssize(flags)), [&](int64_t i) { return flags[i] != 0; });
  Shape places;
  for (const int64_t offset : found) {
    for (int d = 0; d < c[0].rank(); ++d)
      places.push_back(offset / product(part_of(c[0].shape, d + 1)) % c[0].shape[d]);
  }
  return reshape(c.code.integers(places, c.type()), {std::ssize(found), c[0].rank()});
}

Tensors list_difference(Op& c) {
  const Shape all = c.integers(0);
  const Shape others = c.integers(1);
  const Shape kept =
      filtered(span_of(0, std::ssize(all)), [&](int64_t i) { return !is_one_of(all[i], others); });
  const Tensor places = c.code.integers(kept, c.type(1));
  return {take(c[0], places), places};
}

}  // namespace

Tensor first_places(X x) {
  if (x.size() == 0) return iota(*x.code, x.shape, 0);
  const Tensor places = iota(*x.code, x.shape, 0);
  const Tensors sorted = sort({x, places}, 0);
  const Tensor is_new = differs(sorted[0], take(sorted[0], places - 1));
  const Tensor firsts = take(sorted[1], running("maximum", select(is_new, places, 0), 0));
  return scatter(places, as_rows(sorted[1]), firsts);
}

Translations indexing_translations() {
  return {
      {"Gather", +[](Op& c) { return gather_along(c, c[0], 0); }},
      {"GatherV2", +[](Op& c) { return gather_along(c, c[0], c.integer(2)); }},
      {"ResourceGather", +[](Op& c) { return gather_along(c, c.read(0), 0); }},
      {"GatherNd", +[](Op& c) { return gather_nd(c, c[0]); }},
      {"ResourceGatherNd", +[](Op& c) { return gather_nd(c, c.read(0)); }},
      {"ScatterNd", scatter_nd},
      {"TensorScatterUpdate", +[](Op& c) { return tensor_scatter(c, {}); }},
      {"TensorScatterAdd ScatterNdNonAliasingAdd", +[](Op& c) { return tensor_scatter(c, "add"); }},
      {"TensorScatterSub",
       +[](Op& c) { return scatter_into(c[0], nd_indices(c, 1, c[0]), -c[2], "add"); }},
      {"TensorScatterMax", +[](Op& c) { return tensor_scatter(c, "maximum"); }},
      {"TensorScatterMin", +[](Op& c) { return tensor_scatter(c, "minimum"); }},
      {"ResourceScatterUpdate", +[](Op& c) { update_rows(c, {}); }},
      {"ResourceScatterAdd", +[](Op& c) { update_rows(c, "add"); }},
      {"ResourceScatterSub", +[](Op& c) { update_rows(c, "subtract"); }},
      {"ResourceScatterMul", +[](Op& c) { update_rows(c, "multiply"); }},
      {"ResourceScatterDiv", +[](Op& c) { update_rows(c, "divide"); }},
      {"ResourceScatterMax", +[](Op& c) { update_rows(c, "maximum"); }},
      {"ResourceScatterMin", +[](Op& c) { update_rows(c, "minimum"); }},
      {"ResourceScatterNdUpdate", +[](Op& c) { update_elements(c, {}); }},
      {"ResourceScatterNdAdd", +[](Op& c) { update_elements(c, "add"); }},
      {"ResourceScatterNdSub", +[](Op& c) { update_elements(c, "subtract"); }},
      {"ResourceScatterNdMax", +[](Op& c) { update_elements(c, "maximum"); }},
      {"ResourceScatterNdMin", +[](Op& c) { update_elements(c, "minimum"); }},
      {"UnsortedSegmentSum", +[](Op& c) { return unsorted_segments(c, "add"); }},
      {"UnsortedSegmentProd", +[](Op& c) { return unsorted_segments(c, "multiply"); }},
      {"UnsortedSegmentMax", +[](Op& c) { return unsorted_segments(c, "maximum"); }},
      {"UnsortedSegmentMin", +[](Op& c) { return unsorted_segments(c, "minimum"); }},
      {"SparseSegmentSumWithNumSegments", +[](Op& c) { return sparse_segments(c)[0]; }},
      {"SparseSegmentMeanWithNumSegments",
       +[](Op& c) {
         const Tensors both = sparse_segments(c);
         return both[0] / both[1];
       }},
      {"SparseSegmentSqrtNWithNumSegments",
       +[](Op& c) {
         const Tensors both = sparse_segments(c);
         return both[0] / sqrt(both[1]);
       }},
      {"DynamicStitch ParallelDynamicStitch", dynamic_stitch},
      {"SparseToDense", sparse_to_dense},
      {"Bincount", +[](Op& c) { return count_values(c, false); }},
      {"DenseBincount", +[](Op& c) { return count_values(c, c[0].rank() == 2); }},
      {"UnravelIndex", unravel_index},
      {"Where", where},
      {"ListDiff", list_difference},
  };
}

}  // namespace graphshard::hlo
