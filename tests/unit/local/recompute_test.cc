// The choices of `recompute`, in numbers. tests/python/test_recompute.py runs whole models.
#include <gmock/gmock.h>

#include <random>

#include "local/recompute/blocks.h"
#include "local/recompute/flow_network.h"
#include "local/recompute/ladder.h"

namespace graphshard {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Truly;

TEST(FlowNetwork, NoCutIsCheaperThanTheOneFound) {
  constexpr int kVertices = 8;
  struct Edge {
    int from;
    int to;
    double capacity;
  };
  std::mt19937 random(1);  // NOLINT: the cases are to repeat.
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    FlowNetwork network(kVertices);
    std::vector<Edge> edges(20);
    for (Edge& edge : edges) {
      edge = {below(kVertices), below(kVertices), below(9) / 4.0};
      network.add_edge(edge.from, edge.to, edge.capacity);
    }
    const auto cost = [&](const auto& is_with_sink) {
      double total = 0;
      for (const auto& [from, to, capacity] : edges)
        total += !is_with_sink(from) && is_with_sink(to) ? capacity : 0;
      return total;
    };
    const std::vector<bool> found = network.cut();
    ASSERT_TRUE(found[FlowNetwork::kSink] && !found[FlowNetwork::kSource]);
    for (unsigned side = 2; side < 1U << kVertices; side += 4) {
      ASSERT_LE(cost([&](int vertex) { return found[vertex]; }),
                cost([&](unsigned vertex) { return (side >> vertex & 1U) != 0; }));
    }
  }
}

// Each layer has two wide tensors and then a narrow one.
std::vector<Activation> layers(int count) {
  std::vector<Activation> all;
  for (int node = 0; node < 3 * count; ++node)
    all.push_back({node, node + 1, node % 3 == 2 ? 1.0 : 20.0, true});
  return all;
}

TEST(Blocks, EndAtTheNarrowTensors) {
  std::vector<int> ends = ends_of_blocks(layers(4), 0, 12, 1);
  // The last layer is at the peak whether it is kept or not, so a cut within it costs nothing.
  std::erase_if(ends, [](int end) { return end > 9 && end < 12; });
  EXPECT_THAT(ends, ElementsAre(3, 6, 9, 12));
}

TEST(Blocks, ASkipConnectionMovesNoCut) {
  std::vector<Activation> activations = layers(6);
  activations[2].last_read = 17;
  EXPECT_THAT(ends_of_blocks(activations, 0, 18, 1), ElementsAre(3, 6, 9, 12, 15, 18));
}

TEST(Blocks, AreLongerWithManyMicroBatchesInFlight) {
  const std::vector<int> ends = ends_of_blocks(layers(24), 0, 72, 64);
  EXPECT_LT(ends.size(), ends_of_blocks(layers(24), 0, 72, 1).size() / 2);
  EXPECT_THAT(ends, Each(Truly([](int end) { return end % 3 == 0; })));
}

std::vector<double> kept_bytes(const Budget& budget, double share) {
  return mapped(budget.choose(share), &CutProblem::Answer::kept_bytes);
}

TEST(Budget, TakesTheCheapStepsOfAllBlocksFirst) {
  const Ladder ladder = {{{}, 0, 10}, {{}, 1, 6}, {{}, 100, 1}};
  Budget budget({1});
  for (int block = 0; block < 3; ++block) budget.add_block(0, ladder);
  EXPECT_THAT(kept_bytes(budget, 1), ElementsAre(10, 10, 10));
  EXPECT_THAT(kept_bytes(budget, 0.75), ElementsAre(6, 6, 10));
  EXPECT_THAT(kept_bytes(budget, 0.5), ElementsAre(1, 6, 6));
  EXPECT_THAT(kept_bytes(budget, 0), ElementsAre(1, 1, 1));
}

TEST(Budget, AStageWithFewMicroBatchesInFlightKeepsMore) {
  const Ladder ladder = {{{}, 0, 10}, {{}, 1, 5}, {{}, 100, 1}};
  Budget budget({4, 2, 1});
  for (int stage = 0; stage < 3; ++stage) budget.add_block(stage, ladder);
  EXPECT_THAT(kept_bytes(budget, 0.3), ElementsAre(1, 5, 10));
}

}  // namespace
}  // namespace graphshard
