// The passes that make loops of micro-batches, and pipelines of those.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <set>

#include "local/devices.h"
#include "local/effects.h"
#include "opt_testing.h"

namespace graphshard {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

// The micro-batches are axis 1.
std::unique_ptr<Module> in_time(std::string_view body) {
  return parse_graph(fmt::format(R"(
    program = _LocalProgram mesh="data=2,micro-batch=4" devices="cpu" entries=[@main]
    function main(all: float32 _shapes=[shape[8,2]]) {{
      row = _ShardIndex() T=int64 axes=[1,0]
      zero = Const() dtype=int32 value=int32[]{{0}}
      x = GatherV2(all, row, zero) _shapes=[shape[2]]
      {}
    }})",
                                 body));
}

std::vector<Node*> loops_in(Module& module) { return nodes_of(module, "main", kLoopOp); }

int count_within(Node* owner, std::string_view op) {
  int count = 0;
  any_within({owner}, [&](const Node& node) {
    count += node.is(op) ? 1 : 0;
    return false;
  });
  return count;
}

TEST(MicroBatches, AreSummedBeforeTheDevicesAre) {
  const auto module = after("separate-time,loop-micro-batches", in_time(R"(
      y = Square(x)
      sum = _AllReduce(y) T=float32 axes=[0,1] reduction=1 _bytes=8
      return result: float32 = sum)"));
  const std::vector<Node*> loops = loops_in(*module);
  ASSERT_EQ(loops.size(), 1);
  EXPECT_EQ(count_within(loops[0], "Square"), 1);
  EXPECT_EQ(count_within(loops[0], kAllReduceOp), 0);
  const std::vector<Node*> sums = nodes_of(*module, "main", kAllReduceOp);
  ASSERT_EQ(sums.size(), 1);
  EXPECT_THAT(sums[0]->attr("axes").integers(), ElementsAre(0));
  EXPECT_EQ(sums[0]->input(0).node, loops[0]);
}

TEST(MicroBatches, WaitForACountRatherThanCrossItsBarrier) {
  const auto module = after("separate-time,loop-micro-batches", in_time(R"(
      count = _AllReduce(x) T=float32 axes=[0,1] reduction=1 _bytes=8
      forward = Tanh(x)
      backward = RealDiv(forward, count)
      sum = _AllReduce(backward) T=float32 axes=[0,1] reduction=1 _bytes=8
      return result: float32 = sum)"));
  const std::vector<Node*> loops = loops_in(*module);
  ASSERT_EQ(loops.size(), 2);
  EXPECT_EQ(count_within(loops[0], "Tanh"), 0);
  EXPECT_EQ(count_within(loops[1], "Tanh"), 1);
}

// A chain of products, and their gradients, on one device a stage.
std::unique_ptr<Module> layers(int count, int stages, std::string_view header = "") {
  std::string variables;
  std::string forward;
  std::string backward;
  for (int i = 0; i < count; ++i) {
    variables += fmt::format(
        "w{0} = _Variable name=\"w{0}\" dtype=float32 shape=shape[4,4] layout=\"_\"\n", i);
    forward += fmt::format(R"(
      h{0} = VarHandleOp() dtype=float32 shape=shape[4,4] shared_name="w{0}" _variable={0}
      w{0} = ReadVariableOp(h{0}) dtype=float32 _shapes=[shape[4,4]]
      x{1} = MatMul(x{0}, w{0}) _shapes=[shape[2,4]] _work=[1e6,0.0,0.0,0.0,0.0])",
                           i, i + 1);
    backward.insert(0, fmt::format(R"(
      d{0} = MatMul(d{1}, w{0}) transpose_b=true _shapes=[shape[2,4]]
      part{0} = MatMul(x{0}, d{1}) transpose_a=true _shapes=[shape[4,4]]
      g{0} = _AllReduce(part{0}) T=float32 axes=[1] reduction=1 _bytes=64)",
                                   i, i + 1));
  }
  std::string sums = "g0";
  for (int i = 1; i < count; ++i) sums += fmt::format(", g{}", i);
  return parse_graph(fmt::format(R"(
    program = _LocalProgram mesh="stage=1,micro-batch=8" devices="cpu" entries=[@main] pipeline="stage" stages={} {}
    {}
    function main(all: float32 _shapes=[shape[8,2,4]]) {{
      row = _ShardIndex() T=int64 axes=[1]
      zero = Const() dtype=int32 value=int32[]{{0}}
      x0 = GatherV2(all, row, zero) _shapes=[shape[2,4]]
      {}
      d{} = Neg(x{}) _shapes=[shape[2,4]]
      {}
      sum = AddN({})
      return result: float32 = sum
    }})",
                                 stages, header, variables, forward, count, count, backward, sums));
}

std::vector<int64_t> stages_of_variables(Module& module) {
  const std::vector<Node*> top = module.graph().nodes();
  return mapped(std::span(top).subspan(1),
                [](const Node* node) { return node->attr("stage").integer(); });
}

// Each task's stage and lag.
std::set<std::pair<int, int64_t>> tasks_after_all_passes(std::unique_ptr<Module> program) {
  const auto module =
      after("assign-stages,loop-micro-batches,pipeline-loops,insert-transfers,schedule",
            std::move(program));
  std::set<std::pair<int, int64_t>> tasks;
  for (const Node* node : regions_of(*loops_in(*module).at(0))[0]->body().nodes()) {
    if (node->has_attr(kLagAttr))
      tasks.emplace(devices_of(*node).place, node->attr(kLagAttr).integer());
  }
  return tasks;
}

TEST(Stages, GetEqualRunsOfLayers) {
  EXPECT_THAT(stages_of_variables(*after("assign-stages", layers(6, 3))),
              ElementsAre(0, 0, 1, 1, 2, 2));
}

TEST(Stages, TakeTurnsWhenInterleaved) {
  EXPECT_THAT(stages_of_variables(*after("assign-stages", layers(4, 2, "interleaving=2"))),
              ElementsAre(0, 1, 0, 1));
}

TEST(Stages, AreBalancedAroundAPin) {
  auto program = layers(6, 2);
  program->graph().find("w1")->set_attr("stage", attr::integer(1));
  EXPECT_THAT(stages_of_variables(*after("assign-stages", std::move(program))),
              ElementsAre(0, 1, 1, 1, 1, 1));
}

TEST(Stages, AreNoMoreThanTheLayers) {
  EXPECT_THAT([] { after("assign-stages", layers(2, 3)); },
              testing::ThrowsMessage<Error>(HasSubstr("only 2 layer(s)")));
}

TEST(Pipeline, PutsOffWeightGradientsUntilTheFirstStagesLag) {
  EXPECT_THAT(tasks_after_all_passes(layers(3, 3)),
              ElementsAre(Pair(0, 0), Pair(0, 2), Pair(1, 0), Pair(1, 1), Pair(1, 2), Pair(2, 0),
                          Pair(2, 2)));
}

TEST(Pipeline, IsPlain1F1BWithRecomputation) {
  EXPECT_THAT(tasks_after_all_passes(layers(3, 3, "kept_share=0.0")),
              ElementsAre(Pair(0, 0), Pair(0, 2), Pair(1, 0), Pair(1, 1), Pair(2, 0)));
}

}  // namespace
}  // namespace graphshard
