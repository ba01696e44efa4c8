// Quantisation is element by element once the range is given, for the tensor or for each channel.
#include "ops/families.h"
#include "ops/window_geometry.h"

namespace graphshard {
namespace {

// Binds the operands `first` and `first + 1`, which give the range, and returns their axes.
Axes bind_range(OpContext& c, const Axes& axes, int first) {
  const bool is_uniform = c.node().op().starts_with("Uniform");
  const int64_t along = c.attr(is_uniform ? "quantization_axis" : "axis").integer();
  if (along == -1) return {};
  Axes channel = {axes[c.axis(along, axes.size())]};
  for (const int operand : {first, first + 1}) c.bind(operand, channel);
  return channel;
}

void with_given_range(OpContext& c) {
  const Axes axes = c.operand(0);
  const Axes channel = bind_range(c, axes, 1);
  c.result(0, axes);
  // The ranges that it reports follow from those given, and are the same on each shard.
  for (int r = 1; r < c.num_results() && channel.empty(); ++r) c.result(r, {});
  // For one channel, which a shard may have, it reports scalars.
  if (c.num_results() > 1 && !channel.empty()) {
    c.keep_whole(channel[0]);
    for (int r = 1; r < c.num_results() && channel[0].size.scale > 1; ++r) c.result(r, channel);
  }
  for (const Axis& axis : axes) {
    c.needs_code(axis);
    // oneDNN's kernels end the process on an empty tensor.
    if (c.is("Dequantize") || c.is("QuantizeV2")) c.needs_at_least(axis, 1);
  }
  c.use_handler("kernel");
}

void quantize_and_dequantize(OpContext& c) {
  if (c.attr("range_given").boolean()) return with_given_range(c);
  const Axes axes = c.operand(0);
  const int64_t along = c.attr("axis").integer();
  for (int64_t d = 0; d < std::ssize(axes); ++d) {
    // The kernel ignores the ranges, but TensorFlow checks their sizes.
    const Dims channel = {axes[d].size};
    if (d == along && c.facts(1).dims == channel && c.facts(2).dims == channel) {
      bind_range(c, axes, 1);
    } else {
      c.keep_whole(axes[d]);
    }
  }
  c.result(0, axes);
}

void quantize_and_dequantize_grad(OpContext& c) {
  const Axes axes = c.operand(0);
  c.bind(1, axes);
  const Axes channel = bind_range(c, axes, 2);
  for (const Axis& axis : axes) c.reduce(axis, Reduction::kAdd);
  c.result(0, axes);
  c.result(1, channel);
  c.result(2, channel);
}

// What follows is for ops on eight-bit tensors. After the result they give its range, which follows
// from their operands' ranges and is the same on each shard.
void with_range(OpContext& c, const Axes& result) {
  c.result(0, result);
  for (const int r : {1, 2}) c.result(r, {});
  for (const Axis& axis : result) {
    c.needs_code(axis);
    c.needs_at_least(axis, 1);
  }
  c.use_handler("kernel");
}

void quantized_window(OpContext& c) {
  const bool is_convolution = c.is("QuantizedConv2D");
  c.require_rank(0, 4, 4);
  if (is_convolution) c.require_rank(1, 4, 4);
  const Dims filter = is_convolution ? c.dims(1) : Dims();
  Axes axes = OpContext::whole(c.dims(0));
  axes[0] = c.free(axes[0].size);
  if (!is_convolution) axes[3] = c.free(axes[3].size);
  c.bind(0, axes);
  for (const Window& window : windows_of(c.node(), c.dims(0), filter, {}, {}))
    axes[window.dimension].size = window.output_size;
  if (is_convolution) c.bind_trailing(1, {axes[3] = c.free(filter.back())});
  with_range(c, axes);
}

void quantized_bias_add(OpContext& c) {
  c.require_rank(0, 2, INT32_MAX);
  const Axes axes = c.operand(0);
  c.bind(1, {axes.back()});
  with_range(c, axes);
}

// The kernels know only some ways to broadcast, and tell them apart by the operands' sizes.
void quantized_binary(OpContext& c) {
  const int larger = c.rank(0) < c.rank(1) ? 1 : 0;
  const Dims& other = c.dims(1 - larger);
  Axes axes = c.operand(larger);
  if (other == c.dims(larger)) {
    c.bind(1 - larger, axes);
  } else if (other.size() == 1 && other[0] == axes.back().size) {
    c.keep_whole(axes.back());
  } else if (!other.empty()) {
    throw NoRule{"it broadcasts in an unusual way"};
  }
  with_range(c, axes);
}

void quantized_concat(OpContext& c) {
  const int count = (c.num_operands() - 1) / 3;
  Axes axes = c.free(c.dims(1));
  const int along = c.axis(c.integer(0), axes.size());
  Dim total = 0;
  for (int i = 1; i <= count; ++i) {
    c.require_rank(i, c.rank(1), c.rank(1));
    axes[along] = OpContext::whole(c.dims(i)[along]);
    c.bind(i, axes);
    total = sum_of(total, axes[along].size);
  }
  axes[along].size = total;
  with_range(c, axes);
}

void requantization_range(OpContext& c) {
  for (const Axis& axis : c.operand(0)) c.needs_code(axis);
  for (const int r : {0, 1}) c.result(r, {});
  c.use_handler("requantization_range");
}

}  // namespace

OpFamily quantization_ops() {
  constexpr std::string_view kAll = "all dimensions";
  return {
      "Quantisation",
      {
          {"Dequantize QuantizeV2 UniformDequantize UniformQuantize", with_given_range, kAll},
          {"QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4",
           quantize_and_dequantize, "all dimensions if the range is given, else the channels"},
          {"QuantizeAndDequantizeV4Grad", quantize_and_dequantize_grad, kAll},
          {"QuantizedRelu QuantizedRelu6 Requantize", "..., - -> ..., ; code kernel ..."},
          {"QuantizedAvgPool QuantizedConv2D QuantizedMaxPool", quantized_window,
           "the batch, and the result's channels"},
          {"QuantizedBiasAdd", quantized_bias_add, kAll},
          {"QuantizedAdd QuantizedMul", quantized_binary,
           "all dimensions but a broadcast vector's"},
          {"QuantizedConcat", quantized_concat, "all but the joined dimension"},
          {"RequantizationRange", requantization_range, "all dimensions; the ranges are combined"},
          {"QuantizedMatMul",
           "i k, k j, - -> i j, ; whole k; nonempty i j; code kernel i j; swap 0 transpose_a; "
           "swap 1 transpose_b"},
      }};
}

}  // namespace graphshard
