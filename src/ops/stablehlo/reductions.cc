#include <cmath>

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

Shape reduced_axes(Op& c) {
  Shape axes = mapped(c.integers(1), [&](int64_t d) -> int64_t { return c[0].axis(d); });
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end()) invalid("it lists an axis twice");
  return axes;
}

Tensor reduced(Op& c, std::string_view op, X x) {
  return reduce(op, x, reduced_axes(c), c.flag("keep_dims"));
}

Tensor mean(Op& c) {
  const Tensor wide = is_integer(c.type()) ? convert(c[0], DataType::kInt64) : widened(c[0]);
  const auto count = static_cast<double>(product(sizes_at(wide.shape, reduced_axes(c))));
  return convert(reduced(c, "add", wide) / (is_integer(c.type()) ? std::max(count, 1.0) : count),
                 c.type());
}

Tensor bias_gradient(Op& c) {
  const int channel = c[0].axis(c.attr("data_format").string() == "NCHW" ? 1 : -1);
  return sum(c[0], other_dimensions(c[0].rank(), {channel}));
}

// The first place that has the extreme. NaN never does.
Tensor place_of_extreme(Op& c, std::string_view op) {
  Tensor x = c[0];
  const int d = x.axis(c.integer(1));
  if (x.shape[d] == 0) invalid("the axis is empty");
  if (is_floating(x.type)) x = select(equal(x, x), x, neutral(c.code, op, x.type));
  const Tensor places = iota(c.code, x.shape, d);
  return convert(
      reduce("minimum", select(equal(x, reduce(op, x, {d}, true)), places, INT32_MAX), {d}),
      c.type());
}

Tensors top_k(Op& c, int64_t count) {
  const int last = c[0].axis(-1);
  if (!c.flag("sorted") && count > 1 && count < c[0].shape[last])
    unsupported("with sorted=False its results have the order of TensorFlow's own heap");
  return mapped(sort({c[0], iota(c.code, c[0].shape, last, c.type(1))}, last, true),
                [&](X sorted) { return slice_along(sorted, last, 0, count); });
}

Tensor nth_element(Op& c) {
  const int last = c[0].axis(-1);
  return reshape(slice_along(sort({c[0]}, last, c.flag("reverse"))[0], last, c.integer(1), 1),
                 part_of(c[0].shape, 0, last));
}

Tensor in_top_k(Op& c, X count) {
  const Tensor own = gather(c[0], expand(c[1], 1), 1, 1);
  const Tensor better = sum(convert(c[0] > expand(own, 1), count.type), {1});
  return (c[1] >= 0) & (c[1] < c[0].dim(1)) & reduce("and", unary("is_finite", c[0]), {1}) &
         (better < count);
}

Tensor cumulative(Op& c, std::string_view op) {
  const int d = c[0].axis(c.integer(1));
  const Shape turned = c.flag("reverse") ? Shape{d} : Shape();
  Tensor x = reverse(c[0], turned);
  if (c.flag("exclusive") && x.size() > 0) {
    const Shape none(x.rank());
    x = pad(x, neutral(c.code, op, x.type), with_size(none, d, 1), with_size(none, d, -1));
  }
  return reverse(running(op, x, d), turned);
}

Tensor search_sorted(Op& c, std::string_view direction) {
  return sum(convert(compare(direction, expand(c[0], 1), expand(c[1], 2)), c.type()), {2});
}

}  // namespace

Translations reduction_translations() {
  return {
      {"Sum", +[](Op& c) { return reduced(c, "add", c[0]); }},
      {"Prod", +[](Op& c) { return reduced(c, "multiply", c[0]); }},
      {"Max", +[](Op& c) { return reduced(c, "maximum", c[0]); }},
      {"Min", +[](Op& c) { return reduced(c, "minimum", c[0]); }},
      {"All", +[](Op& c) { return reduced(c, "and", c[0]); }},
      {"Any", +[](Op& c) { return reduced(c, "or", c[0]); }},
      {"Mean", mean},
      {"EuclideanNorm",
       +[](Op& c) {
         const Tensor squares = reduced(c, "add", c[0] * conjugate(c[0]));
         return convert(sqrt(is_integer(c.type()) ? convert(squares, DataType::kDouble) : squares),
                        c.type());
       }},
      {"L2Loss", +[](X x) { return sum(x * x * 0.5, span_of(0, x.rank())); }},
      {"BiasAddGrad", bias_gradient},
      {"ArgMax", +[](Op& c) { return place_of_extreme(c, "maximum"); }},
      {"ArgMin", +[](Op& c) { return place_of_extreme(c, "minimum"); }},
      {"TopK", +[](Op& c) { return top_k(c, c.attr("k").integer()); }},
      {"TopKV2", +[](Op& c) { return top_k(c, c.integer(1)); }},
      {"NthElement", nth_element},
      {"InTopK", +[](Op& c) { return in_top_k(c, c.code.integer(c.attr("k").integer())); }},
      {"InTopKV2", +[](Op& c) { return in_top_k(c, c[2]); }},
      {"Cumsum", +[](Op& c) { return cumulative(c, "add"); }},
      {"Cumprod", +[](Op& c) { return cumulative(c, "multiply"); }},
      {"LowerBound", +[](Op& c) { return search_sorted(c, "LT"); }},
      {"UpperBound", +[](Op& c) { return search_sorted(c, "LE"); }},
  };
}

}  // namespace graphshard::hlo
