// The primitives that only move elements, and the arithmetic of shapes.
#include "stablehlo/folding.h"
#include "stablehlo/primitives.h"
#include "support/lists.h"

namespace graphshard::hlo {
namespace {

// `source` turns a result's index into the operand's.
Tensor moved(std::string_view op, X x, Shape shape, std::string_view attrs,
             const std::function<int64_t(const Shape&, int)>& source) {
  return folded(*x.code, op, {x}, x.type, std::move(shape), attrs,
                [&](const KnownOperands& known, int64_t, const Shape& index) {
                  Shape at(x.rank());
                  for (int d = 0; d < x.rank(); ++d) at[d] = source(index, d);
                  return known.at(0, at);
                });
}

void require_rank(X x, const Shape& listed) {
  if (std::ssize(listed) != x.rank())
    invalid("{} does not go with the shape {}", shape_text(listed), shape_text(x.shape));
}

Tensors starts_of(X x, X begin) {
  if (begin.shape != Shape{x.rank()}) invalid("it needs a start for each dimension");
  return mapped(span_of(0, x.rank()), [&](int64_t d) { return element(begin, d); });
}

}  // namespace

Shape span_of(int64_t first, int64_t end) {
  Shape numbers(std::max<int64_t>(end - first, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Shape part_of(const Shape& shape, size_t first, size_t end) {
  end = std::min(end, shape.size());
  return {shape.begin() + std::min(first, end), shape.begin() + end};
}

Shape operator+(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Shape with_size(Shape shape, size_t dimension, int64_t size) {
  shape.at(dimension) = size;
  return shape;
}

Shape sizes_at(const Shape& shape, const Shape& dimensions) {
  return mapped(dimensions, [&](int64_t d) {
    if (d < 0 || d >= std::ssize(shape))
      invalid("the shape {} has no dimension {}", shape_text(shape), d);
    return shape[d];
  });
}

Shape other_dimensions(int rank, const Shape& dimensions) {
  return filtered(span_of(0, rank), [&](int64_t d) { return !is_one_of(d, dimensions); });
}

int64_t product(const Shape& sizes) { return StaticShape::of(sizes).num_elements(); }

Shape broadcast_shape(const Shape& a, const Shape& b) {
  Shape shape = a.size() < b.size() ? b : a;
  const Shape& shorter = a.size() < b.size() ? a : b;
  for (size_t d = 0; d < shorter.size(); ++d) {
    int64_t& size = shape[shape.size() - shorter.size() + d];
    if (size == 1) size = shorter[d];
    if (size != shorter[d] && shorter[d] != 1)
      invalid("the shapes {} and {} do not broadcast", shape_text(a), shape_text(b));
  }
  return shape;
}

Tensor reshape(X x, const Shape& shape) {
  if (shape == x.shape) return x;
  if (product(shape) != x.size())
    invalid("the shape {} cannot become {}", shape_text(x.shape), shape_text(shape));
  Tensor made = folded(
      *x.code, "reshape", {x}, x.type, shape, {},
      [](const KnownOperands& known, int64_t offset, const Shape&) { return known.at(0, offset); });
  if (!made.known) made.known = x.known;
  return made;
}

Tensor expand(X x, int dimension) {
  return reshape(x, part_of(x.shape, 0, dimension) + Shape{1} + part_of(x.shape, dimension));
}

Tensor with_trailing(X x, int rank) {
  return reshape(x, x.shape + Shape(std::max(rank - x.rank(), 0), 1));
}

Tensor broadcast_in(X x, const Shape& shape, const Shape& dimensions) {
  require_rank(x, dimensions);
  const Shape sizes = sizes_at(shape, dimensions);
  if (broadcast_shape(x.shape, sizes) != sizes)
    invalid("the shape {} does not broadcast to {}", shape_text(x.shape), shape_text(shape));
  return moved(
      "broadcast_in_dim", x, shape, "broadcast_dimensions = " + array_text(dimensions),
      [&](const Shape& index, int d) { return x.shape[d] == 1 ? 0 : index[dimensions[d]]; });
}

Tensor broadcast_to(X x, const Shape& shape) {
  const int64_t rank = std::ssize(shape);
  return shape == x.shape ? x : broadcast_in(x, shape, span_of(rank - x.rank(), rank));
}

Tensor transpose(X x, const Shape& order) {
  if (order == span_of(0, x.rank())) return x;
  if (!std::ranges::is_permutation(order, span_of(0, x.rank())))
    invalid("{} is no order of {} dimension(s)", shape_text(order), x.rank());
  return moved("transpose", x, sizes_at(x.shape, order), "permutation = " + array_text(order),
               [&](const Shape& index, int d) {
                 return index[std::ranges::find(order, d) - order.begin()];
               });
}

Tensor move_dimension(X x, int from, int to) {
  Shape order = other_dimensions(x.rank(), {x.axis(from)});
  order.insert(order.begin() + x.axis(to), x.axis(from));
  return transpose(x, order);
}

Tensor slice(X x, const Shape& begin, const Shape& sizes, Shape strides) {
  require_rank(x, begin);
  require_rank(x, sizes);
  strides.resize(x.rank(), 1);
  Shape end = begin;
  for (int d = 0; d < x.rank(); ++d) {
    if (sizes[d] > 0) end[d] += (sizes[d] - 1) * strides[d] + 1;
    if (begin[d] < 0 || sizes[d] < 0 || end[d] > x.shape[d]) {
      invalid("a slice of {} from {} lies outside {}", shape_text(sizes), shape_text(begin),
              shape_text(x.shape));
    }
  }
  if (sizes == x.shape) return x;
  return moved("slice", x, sizes,
               fmt::format("start_indices = {}, limit_indices = {}, strides = {}",
                           array_text(begin), array_text(end), array_text(strides)),
               [&](const Shape& index, int d) { return begin[d] + index[d] * strides[d]; });
}

Tensor slice_along(X x, int dimension, int64_t begin, int64_t size) {
  const int d = x.axis(dimension);
  return slice(x, with_size(Shape(x.rank()), d, begin), with_size(x.shape, d, size));
}

Tensor element(X x, int64_t position) { return reshape(slice_along(x, 0, position, 1), {}); }

Tensor concat(const Tensors& pieces, int dimension) {
  if (pieces.size() == 1) return pieces[0];
  const int d = pieces[0].axis(dimension);
  Shape shape = with_size(pieces[0].shape, d, 0);
  for (X piece : pieces) {
    if (piece.rank() != pieces[0].rank() || with_size(piece.shape, d, shape[d]) != shape) {
      invalid("the shapes {} and {} cannot be joined along dimension {}",
              shape_text(pieces[0].shape), shape_text(piece.shape), d);
    }
    shape[d] += piece.shape[d];
  }
  return folded(*pieces[0].code, "concatenate", pieces, pieces[0].type, shape,
                fmt::format("dimension = {} : i64", d),
                [&](const KnownOperands& known, int64_t, const Shape& index) {
                  Shape at = index;
                  size_t piece = 0;
                  while (at[d] >= pieces[piece].shape[d]) at[d] -= pieces[piece++].shape[d];
                  return known.at(piece, at);
                });
}

Tensor stack(const Tensors& pieces, int dimension) {
  return concat(mapped(pieces, [&](X piece) { return expand(piece, dimension); }), dimension);
}

Tensor pad(X x, X value, const Shape& before, const Shape& after, Shape between) {
  require_rank(x, before);
  between.resize(x.rank());
  Shape shape = x.shape;
  for (int d = 0; d < x.rank(); ++d)
    shape[d] += before[d] + after[d] + std::max<int64_t>(shape[d] - 1, 0) * between[d];
  if (shape == x.shape && before == Shape(x.rank()) && after == before) return x;
  const Tensor filler = value.code != nullptr ? value : x.code->number(value.number, x.type);
  if (x.size() == 0) return broadcast_to(filler, shape);
  return folded(*x.code, "pad", {x, filler}, x.type, shape,
                fmt::format("edge_padding_low = {}, edge_padding_high = {}, interior_padding = {}",
                            array_text(before), array_text(after), array_text(between)),
                [&](const KnownOperands& known, int64_t, const Shape& index) {
                  Shape at(x.rank());
                  for (int d = 0; d < x.rank(); ++d) {
                    const int64_t place = index[d] - before[d];
                    at[d] = place / (between[d] + 1);
                    if (place < 0 || place % (between[d] + 1) != 0 || at[d] >= x.shape[d])
                      return known.at(1, 0);
                  }
                  return known.at(0, at);
                });
}

Tensor pad_to(X x, const Shape& shape) {
  Shape after = shape;
  for (int d = 0; d < x.rank(); ++d) after[d] -= x.shape[d];
  return pad(x, 0, Shape(x.rank()), after);
}

Tensor reverse(X x, const Shape& dimensions) {
  if (dimensions.empty()) return x;
  return moved("reverse", x, x.shape, "dimensions = " + array_text(dimensions),
               [&](const Shape& index, int d) {
                 return is_one_of(d, dimensions) ? x.shape[d] - 1 - index[d] : index[d];
               });
}

Tensor dynamic_slice(X x, X begin, const Shape& sizes) {
  slice(x, Shape(x.rank()), sizes);  // Raises an error if they are too large.
  if (sizes == x.shape) return x;
  Tensors operands = starts_of(x, begin);
  operands.push_back(x);
  std::rotate(operands.begin(), operands.end() - 1, operands.end());
  return folded(*x.code, "dynamic_slice", operands, x.type, sizes,
                "slice_sizes = " + array_text(sizes),
                [&](const KnownOperands& known, int64_t, const Shape& index) -> Element {
                  Shape at = index;
                  for (int d = 0; d < x.rank(); ++d) {
                    const Element start = known.at(d + 1, 0);
                    if (!start) return {};
                    at[d] += std::clamp<int64_t>(*start, 0, x.shape[d] - sizes[d]);
                  }
                  return known.at(0, at);
                });
}

Tensor dynamic_update(X x, X update, X begin) {
  slice(x, Shape(x.rank()), update.shape);  // Raises an error if it is too large.
  if (update.shape == x.shape) return update;
  if (update.size() == 0) return x;
  Tensors operands = starts_of(x, begin);
  operands.insert(operands.begin(), {x, update});
  return folded(*x.code, "dynamic_update_slice", operands, x.type, x.shape, {},
                [&](const KnownOperands& known, int64_t offset, const Shape& index) -> Element {
                  Shape at = index;
                  bool is_inside = true;
                  for (int d = 0; d < x.rank(); ++d) {
                    const Element start = known.at(d + 2, 0);
                    if (!start) return {};
                    at[d] -= std::clamp<int64_t>(*start, 0, x.shape[d] - update.shape[d]);
                    is_inside &= at[d] >= 0 && at[d] < update.shape[d];
                  }
                  return is_inside ? known.at(1, at) : known.at(0, offset);
                });
}

Tensor gather(X x, X indices, int first, int batch) {
  const int64_t depth = indices.dim(-1);
  const int64_t end = first + depth;
  const Shape picks = part_of(indices.shape, batch, indices.rank() - 1);
  if (end > x.rank() || batch > first || batch >= indices.rank() ||
      part_of(x.shape, 0, batch) != part_of(indices.shape, 0, batch))
    invalid("indices of {} do not fit {}", shape_text(indices.shape), shape_text(x.shape));
  const Shape shape = part_of(x.shape, 0, first) + picks + part_of(x.shape, end);
  const int64_t after = first + std::ssize(picks);
  if (x.size() == 0) return full(*x.code, shape, 0, x.type);
  if (depth == 0)
    return broadcast_in(x, shape, span_of(0, first) + span_of(after, std::ssize(shape)));
  Shape sizes = x.shape;
  for (const int64_t d : span_of(0, batch) + span_of(first, end)) sizes[d] = 1;
  const std::string attrs = fmt::format(
      "dimension_numbers = #stablehlo.gather<offset_dims = [{0}], collapsed_slice_dims = [{1}], "
      "operand_batching_dims = [{2}], start_indices_batching_dims = [{2}], start_index_map = "
      "[{1}], "
      "index_vector_dim = {3}>, slice_sizes = {4}",
      list_text(span_of(batch, first) + span_of(after, std::ssize(shape))),
      list_text(span_of(first, end)), list_text(span_of(0, batch)), indices.rank() - 1,
      array_text(sizes));
  return folded(*x.code, "gather", {x, indices}, x.type, shape, attrs,
                [&](const KnownOperands& known, int64_t, const Shape& index) -> Element {
                  const Shape pick = part_of(index, 0, batch) + part_of(index, first, after);
                  Shape at = part_of(index, 0, first);
                  for (int64_t d = 0; d < depth; ++d) {
                    const Element place = known.at(1, pick + Shape{d});
                    if (!place) return {};
                    at.push_back(std::clamp<int64_t>(*place, 0, x.shape[first + d] - 1));
                  }
                  return known.at(0, at + part_of(index, after));
                });
}

Tensor scatter(X x, X indices, X updates, std::string_view op) {
  const int64_t depth = indices.dim(-1);
  const Shape picks = part_of(indices.shape, 0, indices.rank() - 1);
  const Shape window = part_of(x.shape, depth);
  if (depth > x.rank() || updates.shape != picks + window) {
    invalid("updates of {} and indices of {} do not fit {}", shape_text(updates.shape),
            shape_text(indices.shape), shape_text(x.shape));
  }
  if (x.size() == 0 || updates.size() == 0) return x;
  Code& code = *x.code;
  const int64_t count = product(picks);
  if (depth == 0) {
    const Tensor first = full(code, picks + Shape{1}, 0, DataType::kInt32);
    return reshape(scatter(expand(x, 0), first, updates, op), x.shape);
  }
  const std::string attrs = fmt::format(
      "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{0}], "
      "inserted_window_dims = [{1}], scatter_dims_to_operand_dims = [{1}], index_vector_dim = 1>",
      list_text(span_of(1, std::ssize(window) + 1)), list_text(span_of(0, depth)));
  const auto fold = [&](const KnownOperands& known, int64_t offset, const Shape& index) -> Element {
    if (!indices.known) return {};
    Element now = known.at(0, offset);
    for (int64_t row = 0; row < count; ++row) {
      bool is_hit = true;
      for (int64_t d = 0; d < depth; ++d) {
        const Element place = known.at(1, row * depth + d);
        if (!place) return {};
        is_hit &= place == index[d];
      }
      if (!is_hit) continue;
      const Element update = known.at(2, Shape{row} + part_of(index, depth));
      now = op.empty() ? update : fold_binary(op, x.type, now, update);
    }
    return now;
  };
  return folded(code, "scatter",
                {x, reshape(indices, {count, depth}), reshape(updates, Shape{count} + window)},
                x.type, x.shape, attrs, fold, {combiner(code, op, x.type)});
}

}  // namespace graphshard::hlo
