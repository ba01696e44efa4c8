#include "graph_testing.h"
#include "ir/builder.h"
#include "ir/call_graph.h"
#include "ir/graph_def.h"
#include "ir/traversal.h"
#include "support/wire.h"

namespace graphshard {
namespace {

std::string verify_error(std::string_view text) {
  return error_of([&] { verify_module(*parse_graph(text)); });
}

TEST(Graph, RewiringKeepsEdgesAndUsesInStep) {
  const auto module = parse_graph(R"(
    a = Const value=int32[]{1}
    b = Const value=int32[]{2}
    sum = AddN(a, b, a, ^a, ^b)
    after = NoOp(^a))");
  Graph& graph = module->graph();
  graph.replace_all_uses(graph.find("a"), graph.find("b"));
  graph.remove(graph.find("a"));
  graph.find("b")->rename("sum");
  EXPECT_EQ(graph.find("sum_1")->uses().size(), 5);
  EXPECT_EQ(print_text_form(*module), canonical(R"(
    sum_1 = Const value=int32[]{2}
    sum = AddN(sum_1, sum_1, sum_1, ^sum_1)
    after = NoOp(^sum_1))"));
}

TEST(Graph, UnknownFieldsSurviveAChange) {
  const std::string text = "a = NoOp() extra\"ogYBeA==\"";
  const auto module = parse_graph(text);
  module->graph().find("a")->set_device("/device:CPU:1");
  EXPECT_EQ(print_text_form(*module), canonical(text + " on \"/device:CPU:1\""));
}

TEST(Graph, AttrsFallBackOnDefaultsAndTheLastEntryWins) {
  const auto module = parse_graph("m = MatMul transpose_b=false transpose_b=true");
  const Node& node = *module->graph().find("m");
  EXPECT_TRUE(node.attr("transpose_a").present());
  EXPECT_FALSE(node.has_attr("transpose_a"));
  EXPECT_TRUE(node.attr("transpose_b").boolean());
}

TEST(Graph, AChangeToOneNodeSparesThoseThatAreAlike) {
  const auto module = parse_graph(R"(
    a = Placeholder() dtype=float32 shape=shape[2]
    b = Placeholder() dtype=float32 shape=shape[2]
    c = Placeholder() dtype=float32 shape=shape[2])");
  Graph& graph = module->graph();
  ASSERT_NE(graph.find("a")->shared_operation(), nullptr);
  ASSERT_EQ(graph.find("a")->shared_operation(), graph.find("b")->shared_operation());
  EXPECT_EQ(graph.find("b")->output().type(), DataType::kFloat);
  graph.add_copy(*graph.find("a"), "d")->set_op("PlaceholderV2");
  graph.find("b")->set_attr("dtype", attr::type(DataType::kInt32));
  graph.find("c")->remove_attr("shape");
  EXPECT_EQ(graph.find("a")->output().type(), DataType::kFloat);
  EXPECT_EQ(graph.find("b")->output().type(), DataType::kInt32);
  EXPECT_EQ(print_text_form(*module), canonical(R"(
    a = Placeholder() dtype=float32 shape=shape[2]
    b = Placeholder() dtype=int32 shape=shape[2]
    c = Placeholder() dtype=float32
    d = PlaceholderV2() dtype=float32 shape=shape[2])"));
}

TEST(Graph, AScratchModuleLeavesNothingInItsLender) {
  const auto module = parse_graph("a = Placeholder() dtype=float32 shape=shape[2]");
  Node& a = *module->graph().find("a");
  {
    const std::unique_ptr<Module> scratch = module->scratch_sibling();
    for (int i = 0; i < 3; ++i) scratch->graph().add_copy(a, "copy")->remove_attr("shape");
    EXPECT_EQ(scratch->graph().add_copy(a, "copy")->num_outputs(), 1);
  }
  EXPECT_EQ(a.output().type(), DataType::kFloat);
  a.remove_attr("shape");
  EXPECT_EQ(print_text_form(*module), canonical("a = Placeholder() dtype=float32"));
}

TEST(Graph, NamesThatWereNotListedAreWrittenUnique) {
  Module module;
  Function& function = *module.add_function("f");
  function.body().stop_listing_names();
  const Value x = function.add_arg("x", DataType::kFloat)->output();
  Builder builder(function.body());
  function.add_result("y", builder.op("Neg", {builder.op("Neg", {x})}));
  EXPECT_TRUE(contains(print_text_form(module), "Neg_1 = Neg(Neg)"));
}

TEST(Graph, AFunctionThatIsNamedTwiceHasItsLastName) {
  const std::string signature = WireWriter().bytes(1, "first").bytes(1, "last").take();
  const std::string library = WireWriter().bytes(1, WireWriter().bytes(1, signature).view()).take();
  const std::string graph_def = WireWriter().bytes(2, library).take();
  Module module;
  read_graph_def(graph_def, module);
  EXPECT_NE(module.find_function("last"), nullptr);
}

TEST(Graph, AFunctionWithTwoSignaturesIsRefused) {
  const std::string signature = WireWriter().bytes(1, "f").take();
  const std::string function = WireWriter().bytes(1, signature).bytes(1, signature).take();
  const std::string graph_def =
      WireWriter().bytes(2, WireWriter().bytes(1, function).view()).take();
  Module module;
  read_graph_def(graph_def, module);
  EXPECT_TRUE(contains(error_of([&] { verify_module(module); }), "'f' has two signatures"));
}

TEST(Graph, ALongChainNeedsNoRecursion) {
  Module module;
  Builder builder(module.graph());
  Value value = builder.integer(1);
  for (int i = 0; i < 200000; ++i) value = builder.op("Neg", {value});
  builder.integer(2);
  prune(module.graph(), {value.node});
  EXPECT_EQ(topological_order(module.graph()).size(), 200001);
}

TEST(Function, ABuiltOneIsWrittenWithLegalNamesAndReadsBack) {
  Module module;
  Function* function = module.add_function("f");
  const Value x = function->add_arg("Layer/X", DataType::kFloat)->output();
  Builder builder(function->body());
  Node* top = builder.node("TopKV2", {x, builder.integer(1)});
  function->add_result("Layer/X", top->output(1));
  function->add_control_result(top);
  const std::string bytes = write_graph_def(module);
  EXPECT_TRUE(contains(bytes, "TopKV2:indices:0"));
  Module again;
  read_graph_def(bytes, again);
  verify_module(again);
  EXPECT_TRUE(
      contains(print_text_form(again), "return layer_x_1: int32 = TopKV2:1\n  control TopKV2"));
}

TEST(Function, UntouchedCallersFollowResultsThatAreRenamed) {
  std::string original = write_graph_def(*parse_graph(R"(
    function outer(x: float32) {
      call = middle(x)
      return y: float32 = call
    }
    function middle(x: float32) {
      call = inner(x)
      twice = AddV2(call, call)
      return result: float32 = twice
    }
    function inner(x: float32) {
      minus = Neg(x)
      return result: float32 = minus
    })"));
  for (size_t at = 0; (at = original.find("result")) != std::string::npos;) original[at] = 'R';
  Module module;
  read_graph_def(original, module);
  module.find_function("inner")->body().find("minus")->set_op("Abs");
  const std::string bytes = write_graph_def(module);
  EXPECT_FALSE(contains(bytes, "call:Result:0"));
  Module again;
  read_graph_def(bytes, again);
  verify_module(again);
}

TEST(CallGraph, OrdersCalleesFirstAndRefusesRecursion) {
  const auto module = parse_graph(R"(
    call = outer
    again = endless
    function outer() {
      call = PartitionedCall f=@inner
    }
    function inner() {
    }
    function endless() {
      call = endless
    })");
  Graph& graph = module->graph();
  const std::vector<Function*> order = callees_first(std::vector{graph.find("call")});
  EXPECT_EQ(order, (std::vector{module->find_function("inner"), module->find_function("outer")}));
  EXPECT_TRUE(contains(error_of([&] { callees_first(graph.nodes()); }), "endless"));
  graph.remove(graph.find("again"));
  EXPECT_TRUE(remove_unreachable_functions(*module));
  EXPECT_EQ(module->functions().size(), 2);
}

TEST(Verifier, NamesEachKindOfFault) {
  const std::string x = "x = Placeholder dtype=float32\n";
  EXPECT_TRUE(contains(verify_error(x + "y = Neg(xx)"), "'xx' does not exist; did you mean 'x'"));
  EXPECT_TRUE(contains(verify_error(x + "y = Neg(x:1) T=float32"), "that node has 1 output"));
  EXPECT_TRUE(
      contains(verify_error(x + "y = Neg(x) T=int32"), "is float32, but the op takes int32"));
  EXPECT_TRUE(contains(verify_error(x + "y = Neg(x) as_is"), "the attr 'T' is missing"));
  EXPECT_TRUE(contains(verify_error(x + "y = Mul(x, y)"), "cycle"));
  EXPECT_TRUE(contains(verify_error(x + x), "same name"));
  EXPECT_TRUE(contains(verify_error("y = PartitionedCall f=@f Tout=[]"), "'f'"));
  EXPECT_EQ(verify_error(x + "m = Merge(x, n)\nn = NextIteration(m)"), "(no error)");
}

TEST(Tensor, ShortListsRepeatTheirLastValue) {
  const auto module = parse_graph("c = C a=int32[3]{1, -2} b=int8[2]packed{-1, 5} c=float32[2]{}");
  const Node& node = *module->graph().find("c");
  EXPECT_EQ(node.attr("a").tensor().integers(), (std::vector<int64_t>{1, -2, -2}));
  EXPECT_EQ(node.attr("b").tensor().integers(), (std::vector<int64_t>{-1, 5}));
  EXPECT_EQ(node.attr("c").tensor().reals(), (std::vector<double>{0, 0}));
}

}  // namespace
}  // namespace graphshard
