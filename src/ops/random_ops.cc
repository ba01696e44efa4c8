// Random ops give the numbers of the unsharded model. Philox numbers follow from their place in
// the tensor, so a shard can draw just its own.
#include "ops/families.h"

namespace graphshard {
namespace {

void drawn_in_shards(OpContext& c) {
  const Axes axes = c.free(c.elements(0));
  const auto* first = std::ranges::find_if(axes, [](Axis a) { return !a.size.is(1); });
  // A shard of a later dimension is drawn run by run. To start on one takes as long as to draw this
  // many numbers, so shorter ones are sooner drawn together and cut.
  constexpr double kShortestRun = 1 << 14;
  for (size_t d = first - axes.begin() + 1; d < axes.size(); ++d) {
    if (c.symbols().estimate_elements(sizes_of(tail(axes, d))) < kShortestRun)
      c.keep_whole(axes[d]);
  }
  c.shape_operand(0, axes);
  c.result(0, axes);
  c.always_use_handler("random");
}

}  // namespace

OpFamily random_ops() {
  constexpr std::string_view kOwn =
      "the first dimension, and later ones with runs of 16,384 numbers; a shard draws only its own";
  return {
      "Random numbers",
      {
          {"RandomStandardNormal TruncatedNormal", drawn_in_shards, kOwn, Effect::kDrawsNumbers,
           CpuCost{1200}},
          {"RandomUniform", drawn_in_shards, kOwn, Effect::kDrawsNumbers, CpuCost{400}},
          {"RandomUniformInt", drawn_in_shards, kOwn, Effect::kDrawsNumbers},
          {"StatelessRandomNormal StatelessRandomNormalV2 StatelessTruncatedNormal "
           "StatelessTruncatedNormalV2",
           drawn_in_shards, kOwn, CpuCost{1200}},
          {"StatelessRandomUniform StatelessRandomUniformV2", drawn_in_shards, kOwn, CpuCost{400}},
          {"StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 "
           "StatelessRandomUniformInt StatelessRandomUniformIntV2",
           drawn_in_shards, kOwn},
          {"StatelessMultinomial", "n _, size s, - -> n s; whole s; code sample n"},
      }};
}

}  // namespace graphshard
