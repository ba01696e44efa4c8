#include "ops/families.h"
#include "ops/window_geometry.h"

namespace graphshard {
namespace {

// The kernel would take its statistics from one shard, and gives NaN for an empty one.
Axis bind_batch_norm(OpContext& c, int operand, const Axes& image) {
  c.require_rank(operand, 4, 5);
  for (const Axis& axis : image) c.needs_code(axis);
  c.result(0, image);
  return image[channel_dimension(c.node(), image.size())];
}

// Vectors that the op has no use for may be empty.
void bind_per_channel(OpContext& c, int operand, Axis channel) {
  if (!c.facts(operand).has_rank) return c.keep_whole(channel);
  if (c.rank(operand) == 1 && !c.dims(operand)[0].is(0)) c.bind(operand, {channel});
}

void batch_norm(OpContext& c) {
  const Axes image = c.operand(0);
  const Axis channel = bind_batch_norm(c, 0, image);
  const bool ignores_moving_statistics =
      c.attr("is_training").boolean() && c.attr("exponential_avg_factor").real() == 1;
  for (int i = 1; i < 5; ++i) {
    if (i < 3 || !ignores_moving_statistics) bind_per_channel(c, i, channel);
    if (i < c.num_results()) c.result(i, {channel});
  }
  c.always_use_handler("batch_norm");
}

void batch_norm_grad(OpContext& c) {
  // Wherever the forward op has a rule, so must this: the two agree on what is reserved.
  const int known = c.facts(0).has_rank ? 0 : 1;
  const Axes image = c.operand(known);
  known == 0 ? c.bind(1, image) : c.keep_whole(image);
  const Axis channel = bind_batch_norm(c, known, image);
  for (int i = 2; i < 5; ++i) bind_per_channel(c, i, channel);
  c.result(1, {channel});
  c.result(2, {channel});
  c.always_use_handler("batch_norm_grad");
}

void cross_entropy(OpContext& c) {
  const Axes axes = c.broadcast(std::array{0, 1});
  if (axes.size() != 2) fail_at(c.node(), "its logits must have 2 dimensions");
  c.needs_code(axes[1]);
  c.result(0, {axes[0]});
  c.result(1, axes);
  c.use_handler("cross_entropy");
}

}  // namespace

OpFamily normalization_ops() {
  constexpr std::string_view kWholeBatch = "all dimensions, with the statistics of the whole batch";
  return {"Normalisation and losses",
          {
              {"Softmax LogSoftmax", "... c -> ... c; code softmax c", kReduces, kInPlace,
               Fails::kIfShapesDiffer, CpuCost{100}},
              {"SparseSoftmaxCrossEntropyWithLogits",
               "n c, n -> n, n c; code sparse_cross_entropy c", kInPlace, CpuCost{450}},
              {"SoftmaxCrossEntropyWithLogits", cross_entropy, "n c, n c -> n, n c", kInPlace,
               CpuCost{100}},
              {"FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm, kWholeBatch,
               kInPlace, CpuCost{100}},
              {"FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", batch_norm_grad,
               kWholeBatch, CpuCost{100}},
              {"BatchNormWithGlobalNormalization", "n h w c, c -> n h w c; nonempty c"},
              {"LRN LRNGrad", "n h w c -> n h w c; whole c"},
          }};
}

}  // namespace graphshard
