#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

Tensor shifted(X x) { return widened(x) - widened(reduce("maximum", x, {x.axis(-1)}, true)); }
Tensor row_sums(X x) { return sum(x, {x.axis(-1)}, true); }

Tensor softmax(X x) {
  const Tensor powers = exp(shifted(x));
  return convert(powers / row_sums(powers), x.type);
}

Tensor log_softmax(X x) { return convert(shifted(x) - log(row_sums(exp(shifted(x)))), x.type); }

Tensors cross_entropy(Op& c) {
  const Tensor logits = broadcast_to(c[0], broadcast_shape(c[0].shape, c[1].shape));
  return {sum(c[1] * -log_softmax(logits), {1}), softmax(logits) - c[1]};
}

Tensors sparse_cross_entropy(Op& c) {
  if (c[1].shape != Shape{c[0].dim(0)}) invalid("it needs a label for each row");
  c.require_in_range(c[1], {c[0].dim(1)});
  const Tensor is_label = equal(iota(c.code, c[0].shape, 1, c[1].type), expand(c[1], 1));
  return {sum(select(is_label, -log_softmax(c[0]), 0), {1}),
          softmax(c[0]) - convert(is_label, c.type())};
}

// Of an operand of batch normalization.
class Channels {
 public:
  explicit Channels(Op& c)
      : shape_(c[0].shape),
        channel_(c[0].axis(c.attr("data_format").string().starts_with("NC") ? 1 : -1)),
        others_(other_dimensions(c[0].rank(), {channel_})) {}

  double count() const { return static_cast<double>(product(sizes_at(shape_, others_))); }
  Tensor spread(X x) const { return broadcast_in(x, shape_, {channel_}); }
  Tensor total(X x) const { return sum(x, others_); }

 private:
  Shape shape_;
  int channel_;
  Shape others_;
};

// As on a CPU, the gradient gets the mean and the variance without Bessel's correction.
Tensors batch_norm(Op& c) {
  const Channels channels(c);
  const bool is_training = c.flag("is_training");
  const double count = channels.count();
  const Tensor x = convert(c[0], c[1].type);
  const Tensor mean = is_training ? channels.total(x) / count : c[3];
  const Tensor centred = x - channels.spread(mean);
  const Tensor variance = is_training ? channels.total(centred * centred) / count : c[4];
  const Tensor y = centred * channels.spread(rsqrt(variance + c.attr("epsilon").real()) * c[1]) +
                   channels.spread(c[2]);
  const double share = c.attr("exponential_avg_factor").real();
  const auto averaged = [&](X earlier, X now) {
    return !is_training ? earlier : share == 1 ? now : (1 - share) * earlier + share * now;
  };
  Tensors results = {convert(y, c.type()),
                     averaged(c[3], mean),
                     averaged(c[4], variance * (count / std::max(count - 1, 1.0))),
                     mean,
                     variance,
                     c.code.number(0, x.type)};
  results.resize(c.node.num_outputs());
  return results;
}

Tensors batch_norm_gradient(Op& c) {
  const Channels channels(c);
  Tensor dy = convert(c[0], c[2].type);
  const Tensor scaling = rsqrt(c[4] + c.attr("epsilon").real());
  const Tensor normal = (convert(c[1], dy.type) - channels.spread(c[3])) * channels.spread(scaling);
  const Tensor of_scale = channels.total(dy * normal);
  const Tensor of_offset = channels.total(dy);
  if (c.flag("is_training"))
    dy = dy - (channels.spread(of_offset) + normal * channels.spread(of_scale)) / channels.count();
  const Tensor nothing = full(c.code, {0}, 0, dy.type);
  return {convert(dy * channels.spread(c[2] * scaling), c.type()), of_scale, of_offset, nothing,
          nothing};
}

Tensor global_normalization(Op& c) {
  const Tensor scaled = (c[0] - c[1]) * rsqrt(c[2] + c.attr("variance_epsilon").real());
  return (c.flag("scale_after_normalization") ? scaled * c[4] : scaled) + c[3];
}

Tensor neighbours_summed(Op& c, X x) {
  const int64_t radius = std::min(c.attr("depth_radius").integer(), x.dim(-1));
  const Shape margin = with_size(Shape(x.rank()), x.axis(-1), radius);
  const Tensor padded = pad(x, 0, margin, margin);
  Tensor total = like(x, 0);
  for (int64_t first = 0; first <= 2 * radius; ++first)
    total = total + slice_along(padded, -1, first, x.dim(-1));
  return total;
}

Tensor response(Op& c, X x) {
  return c.attr("bias").real() + c.attr("alpha").real() * neighbours_summed(c, x * x);
}

Tensor local_response_gradient(Op& c) {
  const double beta = c.attr("beta").real();
  const Tensor norm = response(c, c[1]);
  return c[0] * power(norm, -beta) -
         2 * c.attr("alpha").real() * beta * c[1] * neighbours_summed(c, c[0] * c[2] / norm);
}

}  // namespace

Translations normalization_translations() {
  return {
      {"Softmax", softmax},
      {"LogSoftmax", log_softmax},
      {"SoftmaxCrossEntropyWithLogits", cross_entropy},
      {"SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy},
      {"FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm},
      {"FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", batch_norm_gradient},
      {"BatchNormWithGlobalNormalization", global_normalization},
      {"LRN", +[](Op& c) { return c[0] * power(response(c, c[0]), -c.attr("beta").real()); }},
      {"LRNGrad", local_response_gradient},
  };
}

}  // namespace graphshard::hlo
