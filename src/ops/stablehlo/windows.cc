// Convolutions and pooling. They are written with the channels last; XLA picks the layouts anyway.
#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

// For each spatial dimension.
struct Sliding {
  Shape extents;
  Shape strides;
  Shape dilations;
  std::vector<Shape> padding;
  Shape outputs;
};

class Format {
 public:
  explicit Format(Op& c)
      : c_(c), has_channels_first_(c.attr("data_format").string().starts_with("NC")) {}

  Shape in(const Shape& listed) const {
    if (listed.size() < 3) invalid("{} has no spatial dimension", shape_text(listed));
    return has_channels_first_ ? Shape{listed[0]} + part_of(listed, 2) + Shape{listed[1]} : listed;
  }
  Tensor in(X x) const { return has_channels_first_ ? move_dimension(x, 1, -1) : x; }
  Tensor out(X x) const { return has_channels_first_ ? move_dimension(x, -1, 1) : x; }
  Shape spatial(const Shape& listed) const {
    const Shape all = in(listed);
    if (all.front() != 1 || all.back() != 1)
      unsupported("its window moves along the batch or the channels");
    return part_of(all, 1, all.size() - 1);
  }

  // `image` has its channels last.
  Sliding sliding(const Shape& image, Shape extents, const Shape& strides) const {
    const Shape rates = c_.attr(c_.attr("rates").present() ? "rates" : "dilations").integers();
    Sliding s{std::move(extents),
              spatial(strides),
              rates.empty() ? Shape(image.size() - 2, 1) : spatial(rates),
              {},
              {}};
    if (s.extents.size() + 2 != image.size() || s.strides.size() != s.extents.size() ||
        product(s.strides) < 1)
      invalid("its window does not fit {}", shape_text(image));
    const Shape given = c_.attr("explicit_paddings").integers();
    for (size_t d = 0; d < s.extents.size(); ++d) {
      const int64_t size = image[d + 1];
      const int64_t reach = (s.extents[d] - 1) * s.dilations[d] + 1;
      const int64_t needed = std::max<int64_t>(
          ((size + s.strides[d] - 1) / s.strides[d] - 1) * s.strides[d] + reach - size, 0);
      const size_t at = 2 * (d + (has_channels_first_ ? 2 : 1));
      const Shape& margins = s.padding.emplace_back(
          c_.attr("padding").string() == "SAME" ? Shape{needed / 2, needed - needed / 2}
          : at + 2 <= given.size()              ? part_of(given, at, at + 2)
                                                : Shape{0, 0});
      s.outputs.push_back((size + margins[0] + margins[1] - reach + s.strides[d]) / s.strides[d]);
    }
    return s;
  }

 private:
  Op& c_;
  bool has_channels_first_;
};

// The padding under which windows over the spread-out results meet each element of the image.
std::vector<Shape> padding_backward(const Sliding& s, const Shape& image) {
  return mapped(span_of(0, std::ssize(s.extents)), [&](int64_t d) {
    const int64_t reach = (s.extents[d] - 1) * s.dilations[d];
    return Shape{reach - s.padding[d][0],
                 image[d + 1] + s.padding[d][0] - (s.outputs[d] - 1) * s.strides[d] - 1};
  });
}

// `roles` names the first and last dimensions of the image, the last two or outer ones of the
// filter, and the result's.
Tensor convolve(X x, X filter, const Shape& shape, std::string_view roles, const Shape& strides,
                const std::vector<Shape>& padding, const Shape& spread, const Shape& dilations,
                int64_t feature_groups, int64_t batch_groups) {
  if (x.size() == 0 || filter.size() == 0 || product(shape) == 0)
    return full(*x.code, shape, 0, x.type);
  return x.code->add(
      "convolution", {x, filter}, x.type, shape,
      fmt::format("dimension_numbers = #stablehlo.conv<{}>, window_strides = {}, padding = {}, "
                  "lhs_dilation = {}, "
                  "rhs_dilation = {}, feature_group_count = {} : i64, batch_group_count = {} : i64",
                  fmt::format(fmt::runtime(roles), list_text(span_of(0, std::ssize(strides)))),
                  array_text(strides), matrix_text(padding), array_text(spread),
                  array_text(dilations), feature_groups, batch_groups));
}

// A depthwise filter is one with a group for each channel.
class Convolution {
 public:
  Convolution(Op& c, const Shape& image, Shape filter)
      : format_(c), image_(format_.in(image)), given_(filter), filter_(std::move(filter)) {
    if (filter_.size() != image_.size()) invalid("the filter's rank is not the image's");
    if (c.node.op().starts_with("Depthwise")) filter_.back() *= std::exchange(filter_.end()[-2], 1);
    s_ = format_.sliding(image_, part_of(filter_, 0, filter_.size() - 2),
                         c.attr("strides").integers());
    groups_ = std::max<int64_t>(image_.back() / std::max<int64_t>(filter_.end()[-2], 1), 1);
    const bool has_no_channels = image_.back() == 0 && given_.end()[-2] == 0;
    if (!has_no_channels &&
        (groups_ * filter_.end()[-2] != image_.back() || filter_.back() % groups_ != 0))
      invalid("the filter {} does not fit {} channels", shape_text(given_), image_.back());
  }

  Tensor forward(X x, X filter) const {
    return format_.out(convolve(format_.in(x), reshape(filter, filter_), features(), kForward,
                                s_.strides, s_.padding, ones(), s_.dilations, groups_, 1));
  }

  Tensor to_image(X filter, X gradient) const {
    const int64_t each = filter_.back() / groups_;
    const Tensor grouped = reshape(filter, s_.extents + Shape{filter_.end()[-2], groups_, each});
    const Tensor turned =
        reshape(move_dimension(grouped, -2, -3), s_.extents + Shape{image_.back(), each});
    return format_.out(
        convolve(checked(gradient), reverse(turned, span_of(0, std::ssize(s_.extents))), image_,
                 "[b, {0}, f]x[{0}, o, i]->[b, {0}, f]", ones(), padding_backward(s_, image_),
                 s_.strides, s_.dilations, groups_, 1));
  }

  Tensor to_filter(X x, X gradient) const {
    std::vector<Shape> padding = s_.padding;
    for (size_t d = 0; d < padding.size(); ++d) {
      padding[d][1] = (s_.outputs[d] - 1) * s_.strides[d] + (s_.extents[d] - 1) * s_.dilations[d] +
                      1 - image_[d + 1] - padding[d][0];
    }
    return reshape(
        convolve(format_.in(x), checked(gradient), filter_, "[f, {0}, b]x[i, {0}, o]->[{0}, b, f]",
                 s_.dilations, padding, ones(), s_.strides, 1, groups_),
        given_);
  }

 private:
  static constexpr std::string_view kForward = "[b, {0}, f]x[{0}, i, o]->[b, {0}, f]";

  Shape ones() const { return Shape(s_.extents.size(), 1); }
  Shape features() const { return Shape{image_[0]} + s_.outputs + Shape{filter_.back()}; }
  Tensor checked(X gradient) const {
    if (format_.in(gradient.shape) != features())
      invalid("the gradient's shape is not the result's");
    return format_.in(gradient);
  }

  Format format_;
  Shape image_;
  Shape given_;
  Shape filter_;
  Sliding s_;
  int64_t groups_;
};

Tensor image_gradient(Op& c) {
  Shape image = c.place_of("input_sizes") == 0 ? c.integers(0) : c[0].shape;
  if (image.size() == 2) {
    const bool has_channels_first = c.attr("data_format").string() == "NCHW";
    image.insert(has_channels_first ? image.begin() : image.end(), c[1].dim(-2));
    image.insert(image.begin(), c[2].dim(0));
  }
  return Convolution(c, image, c[1].shape).to_image(c[1], c[2]);
}

Tensor filter_gradient(Op& c) {
  return Convolution(c, c[0].shape, c.place_of("filter_sizes") == 1 ? c.integers(1) : c[1].shape)
      .to_filter(c[0], c[2]);
}

Shape with_ones(const Shape& spatial) { return Shape{1} + spatial + Shape{1}; }

std::string window_attrs(const Shape& extents, const Shape& strides, std::vector<Shape> padding) {
  padding.insert(padding.begin(), {0, 0});
  padding.push_back({0, 0});
  return fmt::format("window_dimensions = {}, window_strides = {}, padding = {}",
                     array_text(with_ones(extents)), array_text(with_ones(strides)),
                     matrix_text(padding));
}

Tensor reduce_windows(std::string_view op, X x, const Sliding& s) {
  const Shape shape = Shape{x.shape[0]} + s.outputs + Shape{x.dim(-1)};
  if (x.size() == 0 || product(shape) == 0)
    return broadcast_to(neutral(*x.code, op, x.type), shape);
  return x.code->add("reduce_window", {x, neutral(*x.code, op, x.type)}, x.type, shape,
                     window_attrs(s.extents, s.strides, s.padding),
                     {combiner(*x.code, op, x.type)});
}

class Pooling {
 public:
  Pooling(Op& c, const Shape& image) : code_(c.code), format_(c), image_(format_.in(image)) {
    const auto given = [&](std::string_view key) {
      return c.place_of(key) < 0 ? c.attr(key).integers() : c.integers(c.place_of(key));
    };
    s_ = format_.sliding(image_, format_.spatial(given("ksize")), given("strides"));
  }

  Tensor largest(X x) const { return format_.out(reduce_windows("maximum", format_.in(x), s_)); }

  Tensor average(X x) const {
    const Tensor sums = reduce_windows("add", widened(format_.in(x)), s_);
    return convert(format_.out(sums / counts(sums.type)), x.type);
  }

  Tensor average_gradient(X gradient) const {
    const Tensor wide = widened(format_.in(gradient));
    const Shape none(image_.size());
    const Shape gaps = mapped(with_ones(s_.strides), [](int64_t stride) { return stride - 1; });
    const Sliding back{s_.extents, s_.dilations, s_.dilations, padding_backward(s_, image_),
                       part_of(image_, 1, image_.size() - 1)};
    const Tensor shares = pad(wide / counts(wide.type), 0, none, none, gaps);
    return convert(format_.out(reduce_windows("add", shares, back)), gradient.type);
  }

  // The first of a window's largest elements gets it.
  Tensor largest_gradient(X x, X gradient) const {
    if (gradient.size() == 0) return like(x, 0);
    const Region prefers = code_.lambda(
        {x.type, x.type}, [](const Tensors& both) -> Tensors { return {both[0] >= both[1]}; });
    return format_.out(code_.add("select_and_scatter",
                                 {format_.in(x), format_.in(gradient), code_.number(0, x.type)},
                                 x.type, image_, window_attrs(s_.extents, s_.strides, s_.padding),
                                 {prefers, combiner(code_, "add", x.type)}));
  }

 private:
  // Padding does not count.
  Tensor counts(DataType type) const {
    Tensor all = code_.number(1, type);
    for (size_t d = 0; d < s_.extents.size(); ++d) {
      const Tensor first = iota(code_, {s_.outputs[d]}, 0, type) * s_.strides[d] - s_.padding[d][0];
      const Tensor own = minimum(first + s_.extents[d], image_[d + 1]) - maximum(first, 0);
      all = all * with_trailing(own, static_cast<int>(image_.size() - d - 1));
    }
    return all;
  }

  Code& code_;
  Format format_;
  Shape image_;
  Sliding s_;
};

Tensor patches(Op& c) {
  const Format format(c);
  const Tensor x = c[0];
  const Sliding s = format.sliding(x.shape, format.spatial(c.attr("ksizes").integers()),
                                   c.attr("strides").integers());
  const auto side = [&](int which) {
    return Shape{0} + mapped(s.padding, [&](const Shape& both) { return both[which]; }) + Shape{0};
  };
  const Tensor padded = pad(x, 0, side(0), side(1));
  const Shape sizes = Shape{x.shape[0]} + s.outputs + Shape{x.dim(-1)};
  if (product(s.outputs) == 0)
    return full(c.code, with_size(sizes, x.rank() - 1, x.dim(-1) * product(s.extents)), 0, x.type);
  return concat(mapped(span_of(0, product(s.extents)),
                       [&](int64_t place) {
                         Shape begin(x.rank());
                         for (size_t d = 0; d < s.extents.size(); ++d)
                           begin[d + 1] = place / product(part_of(s.extents, d + 1)) %
                                          s.extents[d] * s.dilations[d];
                         return slice(padded, begin, sizes, with_ones(s.strides));
                       }),
                -1);
}

}  // namespace

Tensor running(std::string_view op, X x, int dimension) {
  const int64_t length = x.shape[dimension];
  const Tensor rows = reshape(x, {product(part_of(x.shape, 0, dimension)), length,
                                  product(part_of(x.shape, dimension + 1))});
  // A few known numbers stay known this way.
  if (rows.known && length > 0 && length <= 64) {
    Tensors totals = {slice_along(rows, 1, 0, 1)};
    for (int64_t i = 1; i < length; ++i)
      totals.push_back(binary(op, totals.back(), slice_along(rows, 1, i, 1)));
    return reshape(concat(totals, 1), x.shape);
  }
  return reshape(reduce_windows(op, rows, {{length}, {1}, {1}, {{length - 1, 0}}, {length}}),
                 x.shape);
}

Translations window_translations() {
  return {
      {"Conv2D Conv3D DepthwiseConv2dNative",
       +[](Op& c) { return Convolution(c, c[0].shape, c[1].shape).forward(c[0], c[1]); }},
      {"Conv2DBackpropInput Conv2DBackpropInputV2 Conv3DBackpropInput Conv3DBackpropInputV2 "
       "DepthwiseConv2dNativeBackpropInput",
       image_gradient},
      {"Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv3DBackpropFilter Conv3DBackpropFilterV2 "
       "DepthwiseConv2dNativeBackpropFilter",
       filter_gradient},
      {"MaxPool MaxPoolV2 MaxPool3D", +[](Op& c) { return Pooling(c, c[0].shape).largest(c[0]); }},
      {"MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad",
       +[](Op& c) { return Pooling(c, c[0].shape).largest_gradient(c[0], c[2]); }},
      {"AvgPool AvgPool3D", +[](Op& c) { return Pooling(c, c[0].shape).average(c[0]); }},
      {"AvgPoolGrad AvgPool3DGrad",
       +[](Op& c) { return Pooling(c, c.integers(0)).average_gradient(c[1]); }},
      {"ExtractImagePatches ExtractVolumePatches", patches},
  };
}

}  // namespace graphshard::hlo
