#include <cmath>

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

// The op takes its operand with the padding, so that asking for a size makes no lanes part.
Item measured(Op& c, const Item& item, int result, bool is_vector, Shape (*measure)(const Shape&)) {
  if (!item.is(Item::Kind::kTensor)) {
    if (item.is(Item::Kind::kAbsent)) invalid("it measures a value that was never made");
    return reshape(c.code.integers(measure({}), c.type(result)), is_vector ? Shape{0} : Shape());
  }
  X x = item.tensor;
  const Shape shape = is_vector ? Shape{x.rank()} : Shape();
  if (!x.unpadded) return reshape(c.code.integers(measure(x.shape), c.type(result)), shape);
  return convert(by_lane(c.code, shape, [&](int lane) { return measure(x.shape_at(lane)); }),
                 c.type(result));
}

Shape itself(const Shape& shape) { return shape; }

Items shapes_of_operands(Op& c) {
  return mapped(span_of(0, c.size()),
                [&](int i) { return measured(c, c.item(i), i, true, itself); });
}

Items constant(Op& c) {
  return {c.type() == DataType::kString ? Item() : c.code.constant(c.attr("value").tensor())};
}

Items stand_in(Op& c) {
  if (!is_supported(c.type())) return {Item()};
  const Shape stated = c.attr("shape").shape().dims.value_or(Shape());
  Item zeros = full(c.code, mapped(stated, [](int64_t size) { return std::max<int64_t>(size, 0); }),
                    0, c.type());
  zeros.is_stand_in = true;
  return {zeros};
}

Tensor reshape_op(Op& c) {
  Shape shape = c.integers(1);
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    // As in TensorFlow, sizes of 0 on both sides are left out of the count.
    const bool has_zero = is_one_of(0, shape);
    const auto counts = [&](int64_t size) { return size > 0 || (size == 0 && !has_zero); };
    *open = product(filtered(c[0].shape, counts)) / product(filtered(shape, counts));
  }
  return reshape(c[0], shape);
}

int new_axis(X x, int64_t axis) {
  if (axis < -x.rank() - 1 || axis > x.rank()) invalid("there is no axis {}", axis);
  return static_cast<int>(axis < 0 ? axis + x.rank() + 1 : axis);
}

Tensor squeeze(Op& c) {
  const Tensor x = c[0];
  Shape gone =
      mapped(c.attr("squeeze_dims").integers(), [&](int64_t d) -> int64_t { return x.axis(d); });
  if (gone.empty())
    gone = filtered(span_of(0, x.rank()), [&](int64_t d) { return x.shape[d] == 1; });
  if (product(sizes_at(x.shape, gone)) != 1) invalid("it can only remove dimensions of size 1");
  return reshape(x, sizes_at(x.shape, other_dimensions(x.rank(), gone)));
}

Tensor transposed(Op& c) {
  return transpose(c[0], mapped(c.integers(1), [&](int64_t d) -> int64_t { return c[0].axis(d); }));
}

Tensor tile(Op& c) {
  const Tensor x = c[0];
  const Shape counts = c.integers(1);
  if (std::ssize(counts) != x.rank()) invalid("it needs a count for each dimension");
  Shape apart;
  Shape places;
  Shape joined;
  for (int d = 0; d < x.rank(); ++d) {
    apart.insert(apart.end(), {counts[d], x.shape[d]});
    places.push_back(2 * d + 1);
    joined.push_back(counts[d] * x.shape[d]);
  }
  return reshape(broadcast_in(x, apart, places), joined);
}

Tensors unpack(Op& c) {
  const Tensor x = c[0];
  const int d = x.axis(c.attr("axis").integer());
  if (x.shape[d] != c.node.num_outputs()) invalid("its operand has {} slices", x.shape[d]);
  const Shape shape = sizes_at(x.shape, other_dimensions(x.rank(), {d}));
  return mapped(span_of(0, x.shape[d]),
                [&](int64_t i) { return reshape(slice_along(x, d, i, 1), shape); });
}

Tensor one_hot(Op& c) {
  const int axis = new_axis(c[0], c.attr("axis").integer());
  const Tensor indices =
      expand(c[0].type == DataType::kInt64 ? c[0] : convert(c[0], DataType::kInt32), axis);
  return select(equal(indices, iota(c.code, with_size(indices.shape, axis, c.integer(1)), axis,
                                    indices.type)),
                c[2], c[3]);
}

Tensor range(Op& c) {
  // Where only the start differs between lanes, they need not part.
  const double span = real_of_scalar(c[1] - c[0]);
  const double step = real_of_scalar(c[2]);
  if (step == 0 || span * step < 0) invalid("its step does not lead from its start to its limit");
  const double steps = c.type() == DataType::kFloat ? static_cast<float>(span / step) : span / step;
  const Tensor places = iota(c.code, {static_cast<int64_t>(std::ceil(steps))}, 0, c.type());
  return reshape(c[0], {}) + places * reshape(c[2], {});
}

Tensor evenly_spaced(Op& c) {
  const int64_t count = c.integer(2);
  if (count == 1) return expand(c[0], 0);
  const Tensor step = (c[1] - c[0]) / static_cast<double>(count - 1);
  return concat({c[0] + iota(c.code, {count - 1}, 0, c.type()) * step, expand(c[1], 0)}, 0);
}

Tensors broadcast_gradient_args(Op& c) {
  const Shape whole = broadcast_shape(c.integers(0), c.integers(1));
  const bool are_same = c.integers(0) == c.integers(1);
  return mapped(span_of(0, 2), [&](int i) {
    const Shape own = Shape(whole.size() - c[i].size(), 1) + c.integers(i);
    const auto is_summed = [&](int64_t d) { return own[d] == 1 && !are_same; };
    return c.code.integers(filtered(span_of(0, std::ssize(own)), is_summed), c.type());
  });
}

Tensors concat_offset(Op& c) {
  const int64_t rank = c[1].size();
  const Tensor is_joined = equal(iota(c.code, {rank}, 0), (c[0] + rank) % rank);
  Tensors offsets = {like(c[1], 0)};
  for (X shape : c.all(1, 1)) offsets.push_back(offsets.back() + select(is_joined, shape, 0));
  return offsets;
}

Tensor invert_permutation(Op& c) {
  const Tensor places = iota(c.code, c[0].shape, 0, c.type());
  Tensor inverse = scatter(like(places, -1), expand(c[0], 1), places);
  c.require(inverse >= 0, "its operand is no permutation");
  return inverse;
}

Tensor permute_by_format(Op& c) {
  std::string from(c.attr("src_format").string());
  std::string to(c.attr("dst_format").string());
  if (c[0].dim(0) + 2 == std::ssize(from)) {
    for (std::string* format : {&from, &to})
      std::erase_if(*format, [](char d) { return d == 'N' || d == 'C'; });
  }
  return take(c[0], c.code.integers(mapped(to, [&](char d) -> int64_t { return from.find(d); })));
}

}  // namespace

Translations shape_translations() {
  return {
      {"Const", constant},
      {"FakeParam", stand_in},
      {"Shape ShapeN", shapes_of_operands},
      {"VariableShape",
       +[](Op& c) -> Items { return {measured(c, c.state(c.slot(0)), 0, true, itself)}; }},
      {"Size",
       +[](Op& c) -> Items {
         return {measured(c, c.item(0), 0, false,
                          [](const Shape& shape) { return Shape{product(shape)}; })};
       }},
      {"Rank", +[](Op& c) -> Items { return {c.code.integer(c.item(0).tensor.rank())}; }},
      {"Reshape", reshape_op},
      {"ExpandDims", +[](Op& c) { return expand(c[0], new_axis(c[0], c.integer(1))); }},
      {"Squeeze", squeeze},
      {"Transpose", transposed},
      {"ConjugateTranspose", +[](Op& c) { return conjugate(transposed(c)); }},
      {"Fill", +[](Op& c) { return broadcast_to(reshape(c[1], {}), c.integers(0)); }},
      {"Empty", +[](Op& c) { return full(c.code, c.integers(0), 0, c.type()); }},
      {"BroadcastTo", +[](Op& c) { return broadcast_to(c[0], c.integers(1)); }},
      {"Tile", tile},
      {"Pack", +[](Op& c) { return stack(c.all(), new_axis(c[0], c.attr("axis").integer())); }},
      {"Unpack", unpack},
      {"OneHot", one_hot},
      {"Range", range},
      {"LinSpace", evenly_spaced},
      {"BroadcastArgs",
       +[](Op& c) {
         return c.code.integers(broadcast_shape(c.integers(0), c.integers(1)), c.type());
       }},
      {"BroadcastGradientArgs", broadcast_gradient_args},
      {"ConcatOffset", concat_offset},
      {"InvertPermutation", invert_permutation},
      {"DataFormatVecPermute", permute_by_format},
  };
}

}  // namespace graphshard::hlo
