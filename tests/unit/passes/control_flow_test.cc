// What running the output cannot show; tests/python/test_control_flow_passes.py runs it.
#include <gmock/gmock.h>

#include "analysis/frames.h"
#include "graph_testing.h"
#include "ir/call_graph.h"
#include "passes/functionalize.h"
#include "passes/inline.h"
#include "passes/lower_control_flow.h"
#include "passes/node_lists.h"
#include "passes/reference_variables.h"

namespace graphshard {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;
using testing::UnorderedElementsAre;

std::vector<Node*> nodes_with_op(const Graph& graph, std::string_view op) {
  return nodes_where(graph, [&](const Node& node) { return node.is(op); });
}

// Pruning has left `sum` without an Exit.
constexpr std::string_view kCountingLoop = R"(
  zero = Const value=int32[]{0}
  first = NoOp
  enter = Enter(zero, ^first) frame_name="count" parallel_iterations=3
  enter_sum = Enter(zero) frame_name="count" parallel_iterations=3
  limit = Enter(n) frame_name="count" is_constant=true parallel_iterations=3
  handle = Enter(v) frame_name="count" is_constant=true parallel_iterations=3
  i = Merge(enter, next) T=int32 N=2
  sum = Merge(enter_sum, next_sum) T=int32 N=2
  less = Less(i, limit) T=int32
  go = LoopCond(less) _tpu_replicate="c"
  fork = Switch(i, go) T=int32
  fork_sum = Switch(sum, go) T=int32
  more = AddV2(fork:1, fork_sum:1) T=int32
  write = AssignVariableOp(handle, more) dtype=int32
  next = NextIteration(more, ^write) T=int32
  next_sum = NextIteration(more) T=int32
  out = Exit(fork) T=int32
)";

std::string counting_function() {
  return fmt::format("function f(n: int32, v: resource) {{\n{}\nreturn out\n}}", kCountingLoop);
}

TEST(LoopFrames, FindsVariablesAndInvariants) {
  const auto module = parse_graph(counting_function());
  Graph& body = module->find_function("f")->body();
  const LoopFrames frames(body);
  ASSERT_THAT(frames.all(), SizeIs(1));
  const LoopFrame& frame = frames.all()[0];
  EXPECT_EQ(frame.name, "count");
  EXPECT_EQ(frame.loop_cond, body.find("go"));
  EXPECT_THAT(frame.invariants, UnorderedElementsAre(body.find("limit"), body.find("handle")));
  ASSERT_THAT(frame.variables, SizeIs(2));
  EXPECT_EQ(frame.variables[0].switch_node, body.find("fork"));
  EXPECT_THAT(frame.variables[0].exits, ElementsAre(body.find("out")));
  EXPECT_THAT(frame.variables[1].exits, IsEmpty());
  EXPECT_EQ(frames.frame_of(*body.find("out")), &frame);
  EXPECT_EQ(frames.frame_of(*body.find("zero")), nullptr);
}

TEST(LoopFrames, RefusesInputsFromTwoFrames) {
  const auto module = parse_graph(R"(
    x = Placeholder dtype=float32
    inside = Enter(x) frame_name="loop"
    sum = AddV2(inside, x))");
  EXPECT_TRUE(contains(error_of([&] { LoopFrames frames(module->graph()); }),
                       "'inside' is in the loop 'loop', but its input 'x' is in no loop"));
}

TEST(Functionalize, LoopKeepsEffectsControlEdgesAttrsAndOrigins) {
  const auto module = after_pass(functionalize_module, counting_function());
  Graph& body = module->find_function("f")->body();
  Node& loop = *body.find("out")->input(0).node;
  ASSERT_TRUE(loop.is("While"));
  EXPECT_THAT(loop.controls(), ElementsAre(body.find("first")));
  EXPECT_EQ(loop.attr("_tpu_replicate").string(), "c");
  EXPECT_EQ(loop.attr("parallel_iterations").integer(), 3);
  const std::vector<Node*> effects = function_in_attr(loop, "body").control_results();
  ASSERT_THAT(effects, SizeIs(1));
  EXPECT_EQ(effects[0]->controls()[0]->origin().node, "write");
  EXPECT_EQ(effects[0]->controls()[0]->origin().function, "f");
}

TEST(Functionalize, RefusesToLoseAKeptNodeInALoop) {
  const std::string text = fmt::format(
      "n = Placeholder dtype=int32\nv = VarHandleOp dtype=int32 shape=shape[]\n{}", kCountingLoop);
  PassOptions options;
  options.kept_nodes = {"more"};
  EXPECT_TRUE(contains(error_of([&] { after_pass(functionalize_module, text, options); }),
                       "it must be kept, but it is inside the loop 'count'"));
}

TEST(Functionalize, ForwardValueReachesTheBackwardIfButAConstantIsCopied) {
  const auto module = after_pass(functionalize_module, R"(
    x = Placeholder dtype=float32
    p = Placeholder dtype=bool
    fork = Switch(x, p)
    pivot = Identity(fork:1)
    two = Const(^pivot) value=float32[]{2}
    twice = Mul(fork:1, two)
    y = Merge(fork, twice)
    loss = Square(y)
    same_p = Identity(p)
    back = Switch(loss, same_p)
    slope = AddN(back:1, twice, two)
    dx = Merge(back, slope))");
  Node& forward = *module->graph().find("y")->input(0).node;
  Node& backward = *module->graph().find("dx")->input(0).node;
  EXPECT_THAT(nodes_with_op(module->graph(), "StatelessIf"), ElementsAre(&forward, &backward));
  EXPECT_EQ(forward.input(0), backward.input(0));
  EXPECT_EQ(forward.num_outputs(), 2);
  EXPECT_THAT(nodes_with_op(function_in_attr(forward, "else_branch").body(), "FakeParam"),
              SizeIs(1));
  EXPECT_THAT(nodes_with_op(function_in_attr(backward, "then_branch").body(), "Const"), SizeIs(1));
}

TEST(Functionalize, ControlResultInABranchWithoutMergeStillRuns) {
  const auto module = after_pass(functionalize_module, R"(
    function f(x: float32, p: bool, v: resource) stateful {
      fork = Switch(x, p)
      write = AssignVariableOp(v, fork:1)
      control write
    })");
  const std::vector<Node*> effects = module->find_function("f")->control_results();
  ASSERT_THAT(effects, SizeIs(1));
  const Node& cond = *effects[0]->controls()[0];
  ASSERT_TRUE(cond.is("If"));
  EXPECT_THAT(function_in_attr(cond, "then_branch").control_results(), SizeIs(1));
  EXPECT_THAT(function_in_attr(cond, "else_branch").control_results(), IsEmpty());
}

TEST(Functionalize, RefusesTheReferenceOfAnUnknownOp) {
  const auto module = parse_graph(R"(
    queue = MyQueue
    p = Placeholder dtype=bool
    fork = RefSwitch(queue, p) T=string
    close = QueueClose(fork:1))");
  EXPECT_TRUE(contains(error_of([&] { functionalize(module->graph()); }),
                       "it needs the reference from 'queue'"));
}

TEST(ResourceVariables, ReadsWaitOnlyIfTheVariableIsWritten) {
  const auto module = after_pass(use_resource_variables, R"(
    function f(x: float32) {
      w = VariableV2 dtype=float32 shape=shape[2]
      frozen = VariableV2 dtype=float32 shape=shape[2] shared_name="other"
      read = Identity(w) T=float32
      minus = Neg(x)
      y = AddN(read, frozen, minus) T=float32 N=3
      step = AssignAdd(w, y) T=float32
      return y, step
    })");
  Function& function = *module->find_function("f");
  const Graph& body = function.body();
  EXPECT_EQ(body.find("w")->attr("shared_name").string(), "w");
  EXPECT_EQ(body.find("frozen")->attr("shared_name").string(), "other");
  EXPECT_THAT(body.find("y")->input(0).node->controls(), ElementsAre(body.find("minus")));
  EXPECT_THAT(body.find("y")->input(1).node->controls(), IsEmpty());
  EXPECT_TRUE(body.find("step")->is("AssignAddVariableOp"));
  EXPECT_THAT(function.results()[1]->input(0).node->controls(), ElementsAre(body.find("step")));
}

TEST(ResourceVariables, DoubtfulShapesBecomeUnknown) {
  const auto module = after_pass(use_resource_variables, R"(
    legacy = Variable dtype=float32 shape=shape[]
    scalar = VariableV2 dtype=float32 shape=shape[]
    same = VariableV2 dtype=float32 shape=shape[2]
    grown = VariableV2 dtype=float32 shape=shape[1]
    pair = Const value=float32[2]{0}
    a = Assign(same, pair) T=float32 validate_shape=false
    b = Assign(grown, pair) T=float32 validate_shape=false)");
  const auto shape_of = [&](std::string_view name) {
    return module->graph().find(name)->attr("shape").shape().to_string();
  };
  EXPECT_EQ(shape_of("legacy"), "[*]");
  EXPECT_EQ(shape_of("scalar"), "[]");
  EXPECT_EQ(shape_of("same"), "[2]");
  EXPECT_EQ(shape_of("grown"), "[*]");
}

TEST(ResourceVariables, RefusesAnOpWithoutATwin) {
  const std::string error = error_of([] {
    after_pass(use_resource_variables, R"(
      v = VariableV2 dtype=float32 shape=shape[]
      i = Const value=int32[]{0}
      pick = RefSelect(i, v, v) T=float32 N=2)");
  });
  EXPECT_TRUE(contains(error, "'pick' (RefSelect)"));
  EXPECT_TRUE(contains(error, "no op does the same to a resource"));
}

TEST(LowerControlFlow, LeavesWhatATpuCompilesAndRefusesRecursion) {
  constexpr std::string_view kRecursive = R"(
    p = Placeholder dtype=bool
    y = If(p, p) Tout=[bool] then_branch=@again else_branch=@again {}
    function again(p: bool) {{
      y = If(p, p) Tout=[bool] then_branch=@again else_branch=@again
      return result: bool = y
    }})";
  const std::string on_tpu = fmt::format(kRecursive, "_tpu_replicate=\"c\"");
  EXPECT_EQ(print_text_form(*after_pass(lower_control_flow, on_tpu)), canonical(on_tpu));
  EXPECT_TRUE(
      contains(error_of([&] { after_pass(lower_control_flow, fmt::format(kRecursive, "")); }),
               "it is recursive"));
}

TEST(LowerControlFlow, RefusesACycleOfIdentities) {
  const auto module = parse_graph(R"(
    v = Placeholder dtype=resource
    loop = While(v) cond=@round body=@round
    function round(v: resource) {
      a = Identity(b) T=resource
      b = Identity(a) T=resource
      return result: resource = a
    })");
  EXPECT_TRUE(contains(error_of([&] { lower_control_flow(*module, {}); }), "cycle"));
}

TEST(Inline, WhatFollowsAStatefulCallWaitsThroughNoIdentityN) {
  const auto module = after_pass(inline_functions, R"(
    v = VarHandleOp dtype=float32 shape=shape[]
    x = Placeholder dtype=float32
    call = store(v, x)
    y = Neg(call:1)
    read = ReadVariableOp(v, ^call) dtype=float32
    function store(handle: resource, a: float32) stateful {
      write = AssignVariableOp(handle, a)
      return first: float32 = a
      return second: float32 = a
      control write = write
    })");
  const Graph& graph = module->graph();
  EXPECT_THAT(graph.find("call")->uses(), IsEmpty());
  Node* done = graph.find("read")->controls()[0];
  EXPECT_THAT(done->controls(), testing::Contains(graph.find("call/write")));
  EXPECT_THAT(graph.find("y")->input(0).node->controls(), ElementsAre(done));
}

}  // namespace
}  // namespace graphshard
