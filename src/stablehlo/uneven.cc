#include "stablehlo/uneven.h"

#include "support/lists.h"

namespace graphshard::hlo {
namespace {

// For each piece, the sum of the lengths before it.
Tensor starts_of_pieces(Code& code, int64_t count,
                        const std::function<int64_t(int, int64_t)>& length_of) {
  return by_lane(code, {count}, [&](int lane) {
    int64_t end = 0;
    return mapped(span_of(0, count),
                  [&](int64_t piece) { return std::exchange(end, end + length_of(lane, piece)); });
  });
}

}  // namespace

Tensor bare(Tensor x) {
  x.known = {};
  x.unpadded = {};
  x.held = nullptr;
  return x;
}

Shape largest_shape(const ByLane<Shape>& shapes, const Lanes& lanes) {
  Shape largest = shapes.at(lanes[0]);
  for (size_t i = 1; i < lanes.size() && !shapes.is_uniform(); ++i) {
    for (size_t d = 0; d < largest.size(); ++d)
      largest[d] = std::max(largest[d], shapes.at(lanes[i]).at(d));
  }
  return largest;
}

Tensor padded_for(X x, const ByLane<Shape>& shapes) {
  Tensor made = pad_to(bare(x), largest_shape(shapes, x.code->lanes()));
  if (shapes.is_uniform()) return made;
  made.known = {};
  made.unpadded = shapes;
  return made;
}

Tensor joined_pieces(X x, int dimension, int64_t count, const PieceShape& shape_of) {
  Code& code = *x.code;
  const int64_t room = count == 0 ? 0 : x.shape[dimension] / count;
  const auto length_of = [&](int lane, int64_t piece) {
    return shape_of(lane, piece).at(dimension);
  };
  bool has_gaps = false;
  const auto shapes = ByLane<Shape>::of(code.lanes(), [&](int lane) {
    Shape shape = with_size(count == 0 ? x.shape : shape_of(lane, 0), dimension, 0);
    for (int64_t piece = 0; piece < count; ++piece) {
      has_gaps |= shape[dimension] != piece * room && length_of(lane, piece) > 0;
      shape[dimension] += length_of(lane, piece);
    }
    return shape;
  });
  if (!has_gaps) return padded_for(x, shapes);
  const Tensor starts = starts_of_pieces(code, count, length_of);
  const Tensor places = iota(code, {largest_shape(shapes, code.lanes())[dimension]}, 0);
  const Tensor pieces = sum(convert(expand(places, 1) >= starts, places.type), {1}) - 1;
  return padded_for(take(x, pieces * room + places - take(starts, pieces), dimension), shapes);
}

ByLane<Literal> joined_literals(X pieces, int64_t count,
                                const std::function<int(int, int64_t)>& lane_of) {
  constexpr int64_t kMostKnown = 1 << 22;
  const Lanes& lanes = pieces.code->lanes();
  if (!pieces.known || count * std::ssize(lanes) > kMostKnown) return {};
  return ByLane<Literal>::of(lanes, [&](int lane) {
    Literal all;
    for (int64_t piece = 0; piece < count; ++piece)
      std::ranges::copy(pieces.known.at(lane_of(lane, piece)), std::back_inserter(all));
    return all;
  });
}

Tensor padded_pieces(X x, int dimension, X lengths) {
  Code& code = *x.code;
  if (!is_known(lengths))
    unsupported("the sizes of the devices' pieces depend on the values of tensors");
  const int64_t count = lengths.size();
  const auto length_of = [&](int lane, int64_t piece) {
    return lengths.known.at(lane)[piece].value_or(0);
  };
  int64_t room = 0;
  int64_t shortest = INT64_MAX;
  for (const int lane : lengths.known.is_uniform() ? Lanes{0} : code.lanes()) {
    for (int64_t piece = 0; piece < count; ++piece) {
      room = std::max(room, length_of(lane, piece));
      shortest = std::min(shortest, length_of(lane, piece));
    }
  }
  if (room == shortest) return slice_along(bare(x), dimension, 0, count * room);
  const Tensor places = expand(starts_of_pieces(code, count, length_of), 1) + iota(code, {room}, 0);
  return take(bare(x), flatten(places), dimension);
}

}  // namespace graphshard::hlo
