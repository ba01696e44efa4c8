#include <gmock/gmock.h>

#include <algorithm>

#include "graph_testing.h"
#include "ir/device_name.h"
#include "ops/kernels.h"
#include "passes/isolate_calls.h"
#include "passes/merge_variables.h"
#include "passes/place.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kTwoVariables = R"(
  u = VarHandleOp dtype=float32 shape=shape[] shared_name="u" on "/device:CPU:0"
  v = VarHandleOp dtype=float32 shape=shape[] shared_name="v" on "/device:CPU:1"
)";
constexpr std::string_view kSwap = R"(
  function swap(a: resource, b: resource) {
    return b, a
  })";

PassOptions on_devices(std::vector<std::string> devices, bool soft = false) {
  PassOptions options;
  options.devices = std::move(devices);
  options.soft_placement = soft;
  return options;
}

std::string error_of_placing(const std::string& text) {
  return error_of([&] { after_pass(place, text, on_devices({"/cpu:0", "/cpu:1"})); });
}

TEST(DeviceName, ReadsOldAndPartialSpellings) {
  EXPECT_EQ(DeviceName::parse("/gpu:1/job:ps")->to_string(), "/job:ps/device:GPU:1");
  EXPECT_EQ(DeviceName::parse("/task:2/device:CPU")->to_string(), "/task:2/device:CPU:*");
  for (const char* malformed : {"cpu:0", "/cpu:x", "/job:", "/device:CPU:-1", "/tpu:0"}) {
    EXPECT_FALSE(DeviceName::parse(malformed)) << malformed;
  }
}

TEST(Kernels, DependOnDeviceAndType) {
  const auto module = parse_graph(R"(
    x = Placeholder dtype=float32
    s = Placeholder dtype=string
    numbers = Add(x, x)
    texts = Add(s, s)
    nothing = NoOp
    custom = MyOp(x))");
  const Graph& graph = module->graph();
  EXPECT_TRUE(has_kernel(*graph.find("numbers"), "GPU"));
  EXPECT_TRUE(has_kernel(*graph.find("texts"), "CPU"));
  EXPECT_FALSE(has_kernel(*graph.find("texts"), "GPU"));
  EXPECT_TRUE(has_kernel(*graph.find("nothing"), "GPU"));
  EXPECT_TRUE(has_kernel(*graph.find("custom"), "GPU"));
}

TEST(Place, PrefersTheGpuWhereThereIsAKernel) {
  const auto module = after_pass(place, R"(
    x = Const value=float32[]{1}
    y = Neg(x)
    text = AsString(y)
    next = IteratorV2 shared_name="" container="" output_types=[float32] output_shapes=[shape[]])",
                                 on_devices({"/cpu:0", "/gpu:0"}));
  const Graph& graph = module->graph();
  EXPECT_EQ(graph.find("x")->device(), "/gpu:0");
  EXPECT_EQ(graph.find("y")->device(), "/gpu:0");
  EXPECT_EQ(graph.find("text")->device(), "/cpu:0");
  EXPECT_EQ(graph.find("next")->device(), "/cpu:0");
}

TEST(Place, MovesARequestOnlyWithSoftPlacement) {
  const std::string text = R"(x = Const value=float32[]{1} on "/device:GPU:0")";
  EXPECT_TRUE(contains(error_of_placing(text), "--soft-placement"));
  EXPECT_EQ(after_pass(place, text, on_devices({"/cpu:0"}, true))->graph().find("x")->device(),
            "/cpu:0");
}

TEST(Place, ConflictNamesBothNodesAndTheChain) {
  const std::string error = error_of_placing(fmt::format(R"({}
    call = PartitionedCall(u, v) f=@swap
    read = ReadVariableOp(call) dtype=float32 _class=["loc:@u"]
    {})",
                                                         kTwoVariables, kSwap));
  EXPECT_TRUE(contains(error, "node 'v' (VarHandleOp) is on /device:CPU:1"));
  EXPECT_TRUE(contains(error, "node 'u' (VarHandleOp) is on /device:CPU:0"));
  EXPECT_TRUE(contains(error,
                       "'v' is tied to 'call' by the function that is called\n"
                       "  'call' is tied to 'read' by a resource or reference edge\n"
                       "  'read' is tied to 'u' by a colocation attr"));
}

TEST(Place, RecursionGivesTheCallStack) {
  const std::string error = error_of_placing(fmt::format(R"({}
    outer = PartitionedCall(u) f=@again
    function again(a: resource) {{
      inner = PartitionedCall(a) f=@again Tout=[resource]
      return result: resource = inner
    }})",
                                                         kTwoVariables));
  EXPECT_TRUE(contains(error, "'outer' (PartitionedCall) calls 'again'"));
  EXPECT_TRUE(contains(error, "'inner' (PartitionedCall) in function 'again' calls 'again'"));
}

// The names of nodes and of their inputs.
std::vector<std::string> wiring_of(const Graph& graph) {
  std::vector<std::string> lines;
  for (const Node* node : graph.nodes()) {
    std::string& line = lines.emplace_back(node->name());
    for (const Value input : node->inputs()) line += " " + input.name();
  }
  std::sort(lines.begin(), lines.end());
  return lines;
}

TEST(IsolateCallsAndMergeVariables, NamesDoNotDependOnTheOrderOfNodes) {
  std::vector<std::string_view> lines = split(R"(
    u = VarHandleOp dtype=float32 shape=shape[] shared_name="u"
    v = VarHandleOp dtype=float32 shape=shape[] shared_name="v"
    a = PartitionedCall(u, u) f=@swap
    b = PartitionedCall(a, a:1) f=@swap
    a_b = ReadVariableOp(b) dtype=float32
    read_u = ReadVariableOp(u) dtype=float32
    read_v = ReadVariableOp(v) dtype=float32)",
                                              '\n');
  const auto rewritten = [&] {
    const auto module = after_pass(isolate_calls, join(lines, "\n") + std::string(kSwap));
    merge_variables(*module, {});
    return wiring_of(module->graph());
  };
  const std::vector<std::string> forwards = rewritten();
  std::reverse(lines.begin(), lines.end());
  EXPECT_EQ(rewritten(), forwards);
  EXPECT_THAT(forwards, testing::IsSupersetOf({"a_b_0 a:0", "a_b_1 a:1", "b_0 b:1"}));
}

// With a cost of calls times nodes, or with recursion on depth, this would not end.
TEST(IsolateCallsAndPlace, TakeALongChainOfCalls) {
  constexpr int kCalls = 20'000;
  std::string text = fmt::format("{}c0 = PartitionedCall(u, v) f=@swap\n", kTwoVariables);
  for (int i = 1; i < kCalls; ++i) {
    text += fmt::format("c{0} = PartitionedCall(c{1}, c{1}:1) f=@swap\n", i, i - 1);
  }
  text += fmt::format("last = ReadVariableOp(c{}:1) dtype=float32{}", kCalls - 1, kSwap);
  const auto module = after_pass(isolate_calls, text);
  place(*module, on_devices({"/cpu:0", "/cpu:1"}));
  EXPECT_EQ(module->graph().size(), 5 * kCalls + 3);
  EXPECT_EQ(module->graph().find("last")->device(), "/cpu:1");
}

TEST(MergeVariables, AReadMayWaitForAMergedRead) {
  const auto module = after_pass(merge_variables, R"(
    u = VarHandleOp dtype=float32 shape=shape[] shared_name="u"
    v = VarHandleOp dtype=float32 shape=shape[] shared_name="v"
    first_u = ReadVariableOp(u) dtype=float32
    first_v = ReadVariableOp(v) dtype=float32
    later_u = ReadVariableOp(u, ^first_u) dtype=float32
    later_v = ReadVariableOp(v, ^first_u) dtype=float32
    y = AddN(first_v, later_v) _class=["loc:@v"])");
  const Node& y = *module->graph().find("y");
  EXPECT_EQ(module->graph().size(), 4);
  EXPECT_THAT(y.input(1).node->controls(), testing::ElementsAre(y.input(0).node));
  EXPECT_EQ(y.attr("_class").strings()[0].substr(5), y.input(0).node->input(0).node->name());
}

TEST(MergeVariables, KeptNodesStay) {
  PassOptions options;
  options.kept_nodes = {"c", "u"};
  const auto module = after_pass(merge_variables, R"(
    u = VarHandleOp dtype=float32 shape=shape[] shared_name="u"
    v = VarHandleOp dtype=float32 shape=shape[] shared_name="v"
    a = ReadVariableOp(u) dtype=float32
    b = ReadVariableOp(u) dtype=float32
    c = ReadVariableOp(u) dtype=float32)",
                                 options);
  EXPECT_EQ(module->graph().find("a"), nullptr);
  EXPECT_EQ(module->graph().find("c")->input(0).node->name(), "u");
}

TEST(MergeVariables, MergesTheReadsOfAFunctionsArguments) {
  const auto module = parse_graph(R"(
    function f(u: resource, v: resource) {
      a = ReadVariableOp(u) dtype=float32
      b = ReadVariableOp(v) dtype=int32
      return b, a
    })");
  Function& function = *module->find_function("f");
  merge_variable_reads(function.body());
  verify_module(*module);
  Node* merged = function.results()[1]->input(0).node;
  EXPECT_EQ(function.results()[0]->input(0), merged->output(1));
  EXPECT_EQ(merged->input(1).node, function.args()[1]);
}

}  // namespace
}  // namespace graphshard
