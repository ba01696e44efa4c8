// The order of a CPU's work, and the fences that hold it.
#include "local/waves.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "local/text.h"
#include "opt_testing.h"

namespace graphshard {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// The argument `x` is a square of that side.
std::unique_ptr<Module> ordered(int side, std::string_view body, std::string_view rest = "") {
  return after("schedule,order-for-memory", parse_graph(fmt::format(R"(
    program = _LocalProgram mesh="a=2" devices="cpu" entries=[@main]
    function main(x: float32 _shapes=[shape[{0},{0}]]) {{
      both = Const dtype=int32 value=int32[2]{{0,1}}
      {1}
    }}
    {2})",
                                                                    side, body, rest)));
}

// Of the first step, each as "awaited < waiting".
std::vector<std::string> fences_of(Module& module) {
  const LocalProgram program = read_annotations(module).program;
  Function& main = *program.entries[0].function;
  if (!runs_in_waves(main)) return {};
  const auto names = [](const std::vector<Node*>& nodes) {
    return join(mapped(nodes, &Node::name), " ");
  };
  std::vector<std::string> texts;
  for (const Fence& fence :
       find_fences(program.schedules.at(&main)[0].nodes, ValueSizes(program, main))) {
    if (!fence.waiting.empty())
      texts.push_back(names(fence.awaited) + " < " + names(fence.waiting));
  }
  return texts;
}

int64_t number_of(Module& module, std::string_view name, std::string_view attr) {
  return module.find_function("main")->body().find(name)->attr(attr).integer();
}

constexpr std::string_view kTwoChains = R"(
  a = Exp(x)
  b = Sin(x)
  sum_a = Sum(a, both)
  sum_b = Sum(b, both)
  y = AddV2(sum_a, sum_b)
  return y)";

TEST(Waves, LargeBranchesTakeTurnsAndSmallOnesOverlap) {
  EXPECT_THAT(fences_of(*ordered(1024, kTwoChains)), ElementsAre("sum_a < b"));
  EXPECT_THAT(fences_of(*ordered(64, kTwoChains)), IsEmpty());
}

TEST(Waves, BranchesOverlapWhereThePeakIsElsewhere) {
  const auto module = ordered(1024, R"(
    a = Exp(x)
    b = Sin(x)
    sum_a = Sum(a, both)
    sum_b = Sum(b, both)
    sum = AddV2(sum_a, sum_b)
    scaled = Mul(x, sum)
    y = Pack(scaled, scaled, scaled) axis=0
    return y)");
  EXPECT_THAT(fences_of(*module), ElementsAre(testing::EndsWith("< y")));
}

TEST(Waves, ADerivativeWaitsPastACollectiveIfItsOperandIsKeptNearlyAsLong) {
  const auto module = ordered(1024, R"(
    h = Exp(x)
    square = Square(h)
    derivative = Cos(square)
    part = Sum(h, both)
    mean = _AllReduce(part) T=float32 axes=[0] reduction=1 _bytes=4
    g = Mul(h, mean)
    other_part = Sum(g, both)
    sum = _AllReduce(other_part) T=float32 axes=[0] reduction=1 _bytes=4
    y = Mul(derivative, sum)
    return y)");
  EXPECT_EQ(number_of(*module, "square", "_step"), number_of(*module, "y", "_step"));
  EXPECT_EQ(number_of(*module, "h", "_step"), 0);
}

TEST(Waves, LoopsThatDoNotNeedEachOtherBeginTogether) {
  const auto module = ordered(1024, R"(
    yes = Const dtype=bool value=bool[]{true}
    a = Exp(x)
    loop_a = _Loop(yes, a) T=[bool,float32] Tin=[] body=@once_a as_is _shapes=[shape[],shape[1024,1024]]
    sum_a = Sum(loop_a:1, both)
    b = Sin(x)
    loop_b = _Loop(yes, b) T=[bool,float32] Tin=[] body=@once_b as_is _shapes=[shape[],shape[1024,1024]]
    sum_b = Sum(loop_b:1, both)
    y = AddV2(sum_a, sum_b)
    return y)",
                              R"(
    function once_a(go: bool, h: float32) {
      stop = LogicalNot(go)
      return stop, h
    }
    function once_b(go: bool, h: float32) {
      stop = LogicalNot(go)
      return stop, h
    })");
  EXPECT_LT(number_of(*module, "b", "_turn"), number_of(*module, "sum_a", "_turn"));
}

}  // namespace
}  // namespace graphshard
