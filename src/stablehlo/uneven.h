// Tensors whose shapes differ between lanes. These functions move them without reading the padding.
#pragma once

#include "stablehlo/primitives.h"

namespace graphshard::hlo {

// Only the statement: nothing is known of it, and its padding counts as elements.
Tensor bare(Tensor x);
Shape largest_shape(const ByLane<Shape>& shapes, const Lanes& lanes);
// `x` has each lane's elements at its start.
Tensor padded_for(X x, const ByLane<Shape>& shapes);

// The shape of a lane's piece of this number.
using PieceShape = std::function<Shape(int, int64_t)>;

// `x` has so many padded pieces in a row along a dimension. The result has them without gaps.
Tensor joined_pieces(X x, int dimension, int64_t count, const PieceShape& shape_of);
// What the lanes know of that result, if it is joined along its first dimension. `lane_of` gives
// the lane that knows a piece.
ByLane<Literal> joined_literals(X pieces, int64_t count,
                                const std::function<int(int, int64_t)>& lane_of);
// The opposite of `joined_pieces`. `lengths` is a vector that the lanes know.
Tensor padded_pieces(X x, int dimension, X lengths);

}  // namespace graphshard::hlo
