// StableHLO's ops as functions. Those on elements broadcast as NumPy does. Where shapes do not fit
// they raise Invalid.
#pragma once

#include "stablehlo/code.h"

namespace graphshard::hlo {

using X = const Tensor&;

// Shapes.
// [first, end).
Shape span_of(int64_t first, int64_t end);
Shape part_of(const Shape& shape, size_t first, size_t end = SIZE_MAX);
Shape operator+(Shape first, const Shape& second);
Shape with_size(Shape shape, size_t dimension, int64_t size);
// The sizes of these dimensions.
Shape sizes_at(const Shape& shape, const Shape& dimensions);
Shape other_dimensions(int rank, const Shape& dimensions);
int64_t product(const Shape& sizes);
Shape broadcast_shape(const Shape& a, const Shape& b);

// What is known before the run. These raise Unsupported if it is not, and Diverges.
Shape integers_of(X x);
double real_of_scalar(X x);
bool is_known(X x);
// Whether all lanes know that no element is false.
bool is_surely_true(X x);

// Sources.
Tensor full(Code& code, const Shape& shape, double value, DataType type);
Tensor like(X x, double value);
Tensor iota(Code& code, const Shape& shape, int dimension, DataType type = DataType::kInt32);
// An int32 tensor of this shape, whose elements depend on the lane alone.
Tensor by_lane(Code& code, const Shape& shape, const std::function<Shape(int)>& elements);
// The type's least and greatest values; of floats, the infinities.
Tensor lowest(Code& code, DataType type);
Tensor highest(Code& code, DataType type);

// Elements.
Tensor unary(std::string_view op, X x);
Tensor binary(std::string_view op, X x, X y);
Tensor compare(std::string_view direction, X x, X y);
Tensor select(X condition, X if_true, X if_false);
Tensor convert(X x, DataType type);
Tensor bitcast(X x, DataType type);
// Floats of 16 bits as float32, for sums.
Tensor widened(X x);
// The complex number's; any other is its own.
Tensor conjugate(X x);
inline Tensor operator+(X x, X y) { return binary("add", x, y); }
inline Tensor operator-(X x, X y) { return binary("subtract", x, y); }
inline Tensor operator*(X x, X y) { return binary("multiply", x, y); }
inline Tensor operator/(X x, X y) { return binary("divide", x, y); }
inline Tensor operator%(X x, X y) { return binary("remainder", x, y); }
inline Tensor operator&(X x, X y) { return binary("and", x, y); }
inline Tensor operator|(X x, X y) { return binary("or", x, y); }
inline Tensor operator^(X x, X y) { return binary("xor", x, y); }
inline Tensor operator<(X x, X y) { return compare("LT", x, y); }
inline Tensor operator<=(X x, X y) { return compare("LE", x, y); }
inline Tensor operator>(X x, X y) { return compare("GT", x, y); }
inline Tensor operator>=(X x, X y) { return compare("GE", x, y); }
inline Tensor operator-(X x) { return unary("negate", x); }
inline Tensor operator!(X x) { return unary("not", x); }
inline Tensor equal(X x, X y) { return compare("EQ", x, y); }
inline Tensor differs(X x, X y) { return compare("NE", x, y); }
inline Tensor maximum(X x, X y) { return binary("maximum", x, y); }
inline Tensor minimum(X x, X y) { return binary("minimum", x, y); }
inline Tensor power(X x, X y) { return binary("power", x, y); }
inline Tensor exp(X x) { return unary("exponential", x); }
inline Tensor log(X x) { return unary("log", x); }
inline Tensor sqrt(X x) { return unary("sqrt", x); }
inline Tensor rsqrt(X x) { return unary("rsqrt", x); }
Tensor abs(X x);

// Movement.
Tensor reshape(X x, const Shape& shape);
inline Tensor flatten(X x) { return reshape(x, {x.size()}); }
// With a dimension of size 1 there.
Tensor expand(X x, int dimension);
// With dimensions of size 1 after its own, up to this rank.
Tensor with_trailing(X x, int rank);
// Each dimension of x becomes the one that `dimensions` gives.
Tensor broadcast_in(X x, const Shape& shape, const Shape& dimensions);
Tensor broadcast_to(X x, const Shape& shape);
Tensor transpose(X x, const Shape& order);
Tensor move_dimension(X x, int from, int to);
Tensor slice(X x, const Shape& begin, const Shape& sizes, Shape strides = {});
Tensor slice_along(X x, int dimension, int64_t begin, int64_t size);
// Of a vector, as a scalar.
Tensor element(X x, int64_t position);
Tensor concat(const Tensors& pieces, int dimension);
Tensor stack(const Tensors& pieces, int dimension = 0);
Tensor pad(X x, X value, const Shape& before, const Shape& after, Shape between = {});
// With zeros at the end of each dimension.
Tensor pad_to(X x, const Shape& shape);
Tensor reverse(X x, const Shape& dimensions);
// These two clamp `begin`, which is a vector.
Tensor dynamic_slice(X x, X begin, const Shape& sizes);
Tensor dynamic_update(X x, X update, X begin);
// The last dimension of `indices` lists places along the dimensions of x from `first` on; they are
// clamped. The two tensors share `batch` leading dimensions.
Tensor gather(X x, X indices, int first = 0, int batch = 0);
inline Tensor take(X x, X indices, int dimension = 0) {
  return gather(x, expand(indices, indices.rank()), dimension);
}
// `indices` is as above, from dimension 0. Updates out of range are dropped. Without an `op`, they
// replace what is there.
Tensor scatter(X x, X indices, X updates, std::string_view op = {});

// Reductions, by a binary op.
Tensor neutral(Code& code, std::string_view op, DataType type);
Region combiner(Code& code, std::string_view op, DataType type);
Tensor reduce(std::string_view op, X x, const Shape& dimensions, bool keeps_dimensions = false);
inline Tensor sum(X x, const Shape& dimensions, bool keeps_dimensions = false) {
  return reduce("add", x, dimensions, keeps_dimensions);
}
inline Tensor all(X x) { return reduce("and", x, span_of(0, x.rank())); }
// Stable, by the first tensor, in which NaN is greatest.
Tensors sort(const Tensors& tensors, int dimension, bool is_descending = false);
// The result has the batch dimensions, then the other ones of x, then those of y.
Tensor dot(X x, X y, const Shape& x_summed, const Shape& y_summed, const Shape& x_batch = {},
           const Shape& y_batch = {});

// A loop over tensors that keep their shapes.
Tensors repeat(const Tensors& initial, const std::function<Tensor(const Tensors&)>& goes_on,
               const std::function<Tensors(const Tensors&)>& body);

}  // namespace graphshard::hlo
