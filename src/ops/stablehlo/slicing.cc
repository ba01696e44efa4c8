#include "ops/slice_geometry.h"
#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

Tensor as_index(X x) { return convert(x, DataType::kInt64); }

bool is_same_for_all(X x) { return is_known(x) && x.known.is_uniform(); }

// What the device holds of an input may have all of the slice, which then needs no collective.
std::optional<Tensor> slice_of_held(X x, X begin, const Shape& sizes) {
  if (!x.held || !is_known(begin)) return {};
  bool is_held = true;
  const Tensor within = by_lane(*x.code, begin.shape, [&](int lane) {
    Shape own = x.held->begin.at(lane);
    for (int d = 0; d < x.rank(); ++d) {
      own[d] = begin.known.at(lane)[d].value_or(0) - own[d];
      is_held &= own[d] >= 0 && own[d] + sizes[d] <= x.held->part.shape[d];
    }
    return own;
  });
  return is_held ? std::optional(dynamic_slice(x.held->part, within, sizes)) : std::nullopt;
}

Tensor slice_op(Op& c) {
  const Tensor x = c[0];
  if (c[1].shape != Shape{x.rank()} || c[2].shape != c[1].shape)
    invalid("it needs a start and a size for each of {} dimension(s)", x.rank());
  const Tensor begin = as_index(c[1]);
  const Tensor room = c.code.integers(x.shape, begin.type) - begin;
  const Tensor lengths = select(equal(c[2], -1), room, as_index(c[2]));
  const Shape sizes = integers_of(lengths);
  if (const std::optional<Tensor> held = slice_of_held(x, begin, sizes)) return *held;
  if (is_same_for_all(begin)) return slice(x, integers_of(begin), sizes);
  c.require((begin >= 0) & (lengths <= room),
            fmt::format("a slice lies outside {}", shape_text(x.shape)));
  return dynamic_slice(x, begin, sizes);
}

// A strided slice as a box, within which it takes every so many elements.
class Strided {
 public:
  // `c` has the bounds as its operands 1 to 3.
  Strided(Op& c, const Shape& shape) : whole_(shape) {
    const Shape strides = c.integers(3);
    if (is_one_of(0, strides)) invalid("a stride is 0");
    const auto mask = [&](std::string_view key, int p) {
      return (c.attr(key).integer() >> p & 1) != 0;
    };
    const auto bounds = [&](int operand, std::string_view unused) {
      Dims known;
      for (int p = 0; p < c[operand].size(); ++p) {
        const bool is_needed = !mask(unused, p) && !mask("shrink_axis_mask", p) &&
                               !mask("ellipsis_mask", p) && !mask("new_axis_mask", p);
        known.push_back(is_needed ? integers_of(element(c[operand], p))[0] : 0);
      }
      return known;
    };
    Tensors starts;
    for (const SliceStep& step :
         strided_slice_steps(c.node, {shape.begin(), shape.end()}, bounds(1, "begin_mask"),
                             bounds(2, "end_mask"), {strides.begin(), strides.end()})) {
      if (step.kind != SliceStep::Kind::kIndex) result_.push_back(step.length.scale);
      if (step.kind == SliceStep::Kind::kNewAxis) continue;
      const auto d = static_cast<int64_t>(starts.size());
      const int64_t length = step.length.scale;
      const int64_t reach = std::max<int64_t>(length - 1, 0) * step.stride;
      if (step.stride < 0) reversed_.push_back(d);
      lengths_.push_back(length);
      strides_.push_back(std::abs(step.stride));
      box_.push_back(length == 0 ? 0 : std::abs(reach) + 1);
      if (step.kind == SliceStep::Kind::kRange) {
        starts.push_back(c.code.integer(length == 0 ? 0 : step.first + std::min<int64_t>(reach, 0),
                                        DataType::kInt64));
        continue;
      }
      const Tensor index = as_index(element(c[1], step.position));
      starts.push_back(select(index < 0, index + shape[d], index));
      c.require_in_range(starts.back(), {shape[d]});
    }
    begin_ = starts.empty() ? c.code.integers({}) : stack(starts);
  }

  Tensor taken(X x) const {
    const Shape origin(x.rank());
    const Tensor box =
        is_inside() ? slice(x, integers_of(begin_), box_) : dynamic_slice(x, begin_, box_);
    return reshape(reverse(slice(box, origin, lengths_, strides_), reversed_), result_);
  }

  Tensor put(X x, X update) const {
    if (product(lengths_) == 0) return x;
    Tensor box = spread(reverse(reshape(broadcast_to(update, result_), lengths_), reversed_));
    if (box_ != lengths_)
      box = select(spread(full(*x.code, lengths_, 1, DataType::kBool)), box,
                   dynamic_slice(x, begin_, box_));
    return dynamic_update(x, box, begin_);
  }

 private:
  bool is_inside() const {
    if (!is_same_for_all(begin_)) return false;
    const Shape begin = integers_of(begin_);
    return std::ranges::all_of(span_of(0, std::ssize(begin)), [&](int64_t d) {
      return begin[d] >= 0 && begin[d] + box_[d] <= whole_[d];
    });
  }

  Tensor spread(X x) const {
    const Shape none(x.rank());
    return pad(x, 0, none, none, mapped(strides_, [](int64_t stride) { return stride - 1; }));
  }

  Shape whole_;
  Tensor begin_;
  Shape box_;
  Shape lengths_;
  Shape strides_;
  Shape reversed_;
  Shape result_;
};

std::pair<Shape, Shape> margins(Op& c) {
  if (c[1].shape != Shape{c[0].rank(), 2}) invalid("it needs two amounts for each dimension");
  const Shape both = integers_of(transpose(c[1], {1, 0}));
  if (std::ranges::any_of(both, [](int64_t amount) { return amount < 0; }))
    invalid("an amount is negative");
  return {part_of(both, 0, c[0].rank()), part_of(both, c[0].rank())};
}

Tensor pad_op(Op& c) {
  const auto [before, after] = margins(c);
  return pad(c[0], c.size() > 2 ? c[2] : 0, before, after);
}

Tensor mirror_pad(Op& c) {
  const auto [before, after] = margins(c);
  const int64_t edge = c.attr("mode").string() == "REFLECT" ? 1 : 0;
  Tensor x = c[0];
  for (int d = 0; d < x.rank(); ++d) {
    if (before[d] + after[d] == 0) continue;
    x = concat({reverse(slice_along(x, d, edge, before[d]), {d}), x,
                reverse(slice_along(x, d, x.shape[d] - edge - after[d], after[d]), {d})},
               d);
  }
  return x;
}

Tensor mirror_pad_gradient(Op& c) {
  const auto [before, after] = margins(c);
  const int64_t edge = c.attr("mode").string() == "REFLECT" ? 1 : 0;
  Tensor x = c[0];
  const Shape none(x.rank());
  for (int d = 0; d < x.rank(); ++d) {
    if (before[d] + after[d] == 0) continue;
    const int64_t size = x.shape[d] - before[d] - after[d];
    const auto folded_in = [&](int64_t from, int64_t length, int64_t to) {
      return pad(reverse(slice_along(x, d, from, length), {d}), 0, with_size(none, d, to),
                 with_size(none, d, size - to - length));
    };
    x = slice_along(x, d, before[d], size) + folded_in(0, before[d], edge) +
        folded_in(before[d] + size, after[d], size - edge - after[d]);
  }
  return x;
}

Tensors pieces_of(X x, int64_t dimension, const Shape& sizes) {
  if (std::reduce(sizes.begin(), sizes.end()) != x.dim(dimension))
    invalid("pieces of {} do not make up {}", shape_text(sizes), x.dim(dimension));
  int64_t end = 0;
  return mapped(
      sizes, [&](int64_t size) { return slice_along(x, dimension, (end += size) - size, size); });
}

Tensors split_evenly(Op& c) {
  const int count = c.node.num_outputs();
  return pieces_of(c[1], c.integer(0), Shape(count, c[1].dim(c.integer(0)) / count));
}

Tensors split_by_sizes(Op& c) {
  Shape sizes = c.integers(1);
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end())
    *open = c[0].dim(c.integer(2)) - std::reduce(sizes.begin(), sizes.end()) - 1;
  return pieces_of(c[0], c.integer(2), sizes);
}

Tensor reverse_flagged(Op& c) {
  const Shape flags = c.integers(1);
  return reverse(c[0],
                 filtered(span_of(0, std::ssize(flags)), [&](int64_t d) { return flags[d] != 0; }));
}

Tensor roll(Op& c) {
  Tensor x = c[0];
  const Shape axes = c.integers(2);
  for (int i = 0; i < std::ssize(axes) && x.size() > 0; ++i) {
    const int d = x.axis(axes[i]);
    const auto size = static_cast<double>(x.shape[d]);
    const Tensor first = (size - as_index(element(flatten(c[1]), i)) % size) % size;
    x = dynamic_slice(concat({x, x}, d), select(equal(iota(c.code, {x.rank()}, 0), d), first, 0),
                      x.shape);
  }
  return x;
}

Tensor reverse_sequence(Op& c) {
  const int batch = c[0].axis(c.attr("batch_dim").integer());
  const int time = c[0].axis(c.attr("seq_dim").integer());
  const Shape order = Shape{batch, time} + other_dimensions(c[0].rank(), {batch, time});
  const Tensor x = transpose(c[0], order);
  c.require_in_range(c[1], {x.shape[1] + 1});
  const Tensor places = iota(c.code, {x.shape[0], x.shape[1], 1}, 1, c[1].type);
  const Tensor lengths = with_trailing(c[1], 3);
  const Tensor turned = gather(x, select(places < lengths, lengths - 1 - places, places), 1, 1);
  return broadcast_in(turned, c[0].shape, order);
}

}  // namespace

Tensor with_strided_slice(Op& c, X x, X update) { return Strided(c, x.shape).put(x, update); }

Translations slicing_translations() {
  return {
      {"Slice", slice_op},
      {"StridedSlice", +[](Op& c) { return Strided(c, c[0].shape).taken(c[0]); }},
      {"StridedSliceGrad",
       +[](Op& c) {
         return with_strided_slice(c, full(c.code, c.integers(0), 0, c.type()), c[4]);
       }},
      {"TensorStridedSliceUpdate", +[](Op& c) { return with_strided_slice(c, c[0], c[4]); }},
      {"XlaDynamicSlice", +[](Op& c) { return dynamic_slice(c[0], c[1], c.integers(2)); }},
      {"XlaDynamicUpdateSlice", +[](Op& c) { return dynamic_update(c[0], c[1], c[2]); }},
      {"Pad PadV2", pad_op},
      {"MirrorPad", mirror_pad},
      {"MirrorPadGrad", mirror_pad_gradient},
      {"Concat", +[](Op& c) { return concat(c.all(1), c.integer(0)); }},
      {"ConcatV2", +[](Op& c) { return concat(c.all(0, 1), c.integer(c.size() - 1)); }},
      {"Split", split_evenly},
      {"SplitV", split_by_sizes},
      {"Reverse", reverse_flagged},
      {"ReverseV2",
       +[](Op& c) {
         return reverse(c[0],
                        mapped(c.integers(1), [&](int64_t d) -> int64_t { return c[0].axis(d); }));
       }},
      {"Roll", roll},
      {"ReverseSequence", reverse_sequence},
  };
}

}  // namespace graphshard::hlo
