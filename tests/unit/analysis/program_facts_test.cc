#include "analysis/program_facts.h"

#include "analysis/static_shapes.h"
#include "graph_testing.h"
#include "ops/notation.h"
#include "passes/tidy.h"

namespace graphshard {
namespace {

// The program of a graph whose inputs are its placeholders and whose result is `y`.
class Inferred {
 public:
  explicit Inferred(std::string_view text) : module_(parse_graph(text)), program_{module_.get()} {
    std::vector<Feed> feeds;
    for (Node* node : module_->graph().nodes()) {
      if (node->is("Placeholder")) feeds.push_back({node->output(), node->attr("shape").shape()});
    }
    const Value y = module_->graph().find_tensor("y");
    entry_ = extract_entry(*module_, "entry", feeds, {&y, 1});
    program_.entries.push_back({"entry", entry_});
    build_regions(program_);
    simplify_program(program_);
    facts_ = std::make_unique<ProgramFacts>(program_);
  }

  Node* node(std::string_view name) const { return entry_->body().find(name); }
  const Dims& sizes(std::string_view name) const { return facts_->of(node(name)->output()).dims; }
  const Rule& rule(std::string_view name) const { return facts_->rule(*node(name)); }
  const Dims& result() const { return facts_->of(entry_->results()[0]->input(0)).dims; }

 private:
  std::unique_ptr<Module> module_;
  Program program_;
  Function* entry_;
  std::unique_ptr<ProgramFacts> facts_;
};

TEST(ProgramFacts, FollowsTheBatchThroughShapeArithmetic) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[?,16,4]
    zero = Const() dtype=int32 value=int32[]{0}
    rest = Const() dtype=int32 value=int32[]{-1}
    sizes = Shape(x)
    batch = GatherV2(sizes, zero, zero)
    wanted = Pack(rest, batch)
    y = Reshape(x, wanted)
  )");
  EXPECT_EQ(inferred.result(), (Dims{64, inferred.sizes("x")[0]}));
}

TEST(ProgramFacts, MakesSizesEqualOnlyWhereAnOpNeedsIt) {
  const std::string inputs = R"(
    a = Placeholder() dtype=float32 shape=shape[?,2]
    b = Placeholder() dtype=float32 shape=shape[?,2]
  )";
  const Inferred added(inputs + "y = AddN(a, b)");
  EXPECT_EQ(added.sizes("a"), added.sizes("b"));
  const Inferred broadcast(inputs + "y = AddV2(a, b)");
  EXPECT_NE(broadcast.sizes("a"), broadcast.sizes("b"));
  EXPECT_NE(broadcast.result(), broadcast.sizes("a"));
}

TEST(ProgramFacts, ALoopKeepsOnlyTheSizesThatItsBodyKeeps) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[?,2]
    y = While(x) cond=@go_on body=@widen
    function go_on(h: float32) {
      yes = Const() dtype=bool value=bool[]{true}
      return result: bool = yes
    }
    function widen(h: float32) {
      one = Const() dtype=int32 value=int32[]{1}
      wider = ConcatV2(h, h, one)
      return result: float32 = wider
    }
  )");
  EXPECT_EQ(inferred.result()[0], inferred.sizes("x")[0]);
  EXPECT_FALSE(inferred.result()[1].is_static());
}

TEST(ProgramFacts, AnErrorGivesTheChainOfCalls) {
  const std::string message = error_of([] {
    Inferred(R"(
      x = Placeholder() dtype=float32 shape=shape[3,2]
      y = PartitionedCall(x) f=@outer Tout=[float32]
      function outer(a: float32) {
        layer = PartitionedCall(a) f=@inner Tout=[float32]
        return result: float32 = layer
      }
      function inner(b: float32) {
        product = MatMul(b, b)
        return result: float32 = product
      }
    )");
  });
  EXPECT_TRUE(contains(message, "node 'product' (MatMul) in function 'inner'"));
  EXPECT_TRUE(
      contains(message, "called by node 'layer' in function 'outer'\n  called by node 'y'"));
}

TEST(StaticShapes, RestoresThatAreAlikeTakeTheShapesOfTheirOwnVariables) {
  const auto module = parse_graph(R"(
    path = Const() value=string[]{"model"}
    keys = Const() value=string[1]{"key"}
    v = VarHandleOp() dtype=float32 shape=shape[2]
    w = VarHandleOp() dtype=float32 shape=shape[3]
    a = RestoreV2(path, keys, keys) dtypes=[float32]
    b = RestoreV2(path, keys, keys) dtypes=[float32]
    to_v = AssignVariableOp(v, a)
    to_w = AssignVariableOp(w, b)
  )");
  const StaticShapes shapes(module->graph());
  EXPECT_EQ(shapes.of(module->graph().find_tensor("a")).to_string(), "[2]");
  EXPECT_EQ(shapes.of(module->graph().find_tensor("b")).to_string(), "[3]");
}

TEST(Tidy, AFunctionThatIsPassedOnceMayBeCalledTwice) {
  const auto module = parse_graph(R"(
    x = Const() value=float32[]{1}
    y = PartitionedCall(x) f=@twice(g=@negate) Tout=[float32]
    function twice(a: float32) {
      b = PartitionedCall(a) f=$g Tout=[float32]
      c = PartitionedCall(b) f=$g Tout=[float32]
      return r: float32 = c
    }
    function negate(a: float32) {
      minus = Neg(a)
      return r: float32 = minus
    }
  )");
  const Value y = module->graph().find_tensor("y");
  Program program{module.get(), {{"entry", extract_entry(*module, "entry", {}, {&y, 1})}}};
  build_regions(program);
  for (const char* name : {"y/b/minus", "y/c/minus"})
    EXPECT_NE(program.entries[0].function->body().find(name), nullptr) << name;
}

TEST(Tidy, NumbersVariablesWhateverTheFileSays) {
  const Inferred inferred(R"(
    v = VarHandleOp() dtype=float32 shape=shape[2] shared_name="v" _variable=70000
    y = ReadVariableOp(v) dtype=float32
  )");
  EXPECT_EQ(inferred.result(), Dims{2});
}

TEST(Notation, RefusesPatternsThatCannotBeMatched) {
  for (const char* text : {"... i ... -> i", "i -> * i k -> * i", "i * -> i"})
    EXPECT_TRUE(contains(error_of([&] { Notation{text}; }), "may have one ..."));
  EXPECT_TRUE(contains(error_of([] { Notation{"(i j) -> _ j)"}; }), "stray )"));
}

TEST(ProgramFacts, NodesShareARuleOnlyIfTheirOperandsAreAlike) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[4,6]
    rows = Const() dtype=int32 value=int32[]{0}
    columns = Const() dtype=int32 value=int32[]{1}
    negated = Neg(x)
    a = Sum(x, rows)
    b = Sum(negated, rows)
    c = Sum(x, columns)
    y = ConcatV2(a, b, c, rows)
  )");
  EXPECT_EQ(&inferred.rule("a"), &inferred.rule("b"));
  EXPECT_NE(&inferred.rule("a"), &inferred.rule("c"));
  EXPECT_EQ(inferred.result(), Dims{16});
}

TEST(ProgramFacts, NodesThatAreAlikeEachGetTheirOwnUnknownSize) {
  const Inferred inferred(R"(
    p = Placeholder() dtype=bool shape=shape[5]
    q = Placeholder() dtype=bool shape=shape[5]
    axis = Const() dtype=int32 value=int32[]{0}
    a = Where(p)
    b = Where(q)
    y = ConcatV2(a, b, axis)
  )");
  EXPECT_NE(inferred.sizes("a")[0], inferred.sizes("b")[0]);
}

TEST(ProgramFacts, OneOfTwoLikeVariablesMayChangeItsShape) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[3]
    v = VarHandleOp() dtype=float32 shape=shape[2] shared_name="v"
    w = VarHandleOp() dtype=float32 shape=shape[2] shared_name="w"
    grow = AssignVariableOp(w, x)
    a = ReadVariableOp(v) dtype=float32
    b = ReadVariableOp(w, ^grow) dtype=float32
    axis = Const() dtype=int32 value=int32[]{0}
    y = ConcatV2(a, b, axis)
  )");
  EXPECT_EQ(inferred.sizes("a"), Dims{2});
  EXPECT_FALSE(inferred.sizes("b")[0].is_static());
}

TEST(Tidy, AFunctionThatIsReachedTwiceStaysWholeForItsSecondCall) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[3]
    first = PartitionedCall(x) f=@outer Tout=[float32]
    y = PartitionedCall(first) f=@outer Tout=[float32]
    function outer(x: float32) {
      call = PartitionedCall(x) f=@inner Tout=[float32]
      return y: float32 = call
    }
    function inner(x: float32) {
      negated = Neg(x)
      return y: float32 = negated
    }
  )");
  EXPECT_EQ(inferred.node("y/call/negated")->input(0).node, inferred.node("first/call/negated"));
}

TEST(Tidy, MergesOnlyTheConstantsThatNoLayoutSplits) {
  const Inferred inferred(R"(
    one = Const() dtype=float32 value=float32[]{1}
    also_one = Const() dtype=float32 value=float32[]{1}
    row = Const() dtype=float32 value=float32[2]{1, 2}
    same_row = Const() dtype=float32 value=float32[2]{1, 2}
    a = Mul(row, one)
    b = Mul(same_row, also_one)
    y = AddV2(a, b)
  )");
  EXPECT_EQ(inferred.node("a")->input(1), inferred.node("b")->input(1));
  EXPECT_NE(inferred.node("a")->input(0), inferred.node("b")->input(0));
}

TEST(Tidy, AFunctionThatIsNamedOnceIsInlinedWithEachCopyOfItsCaller) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[]
    first = twice(x)
    second = twice(first)
    y = While(second) cond=@test body=@step
    function twice(a: float32) {
      call = once(a)
      return b: float32 = call
    }
    function once(a: float32) {
      minus = Neg(a)
      return b: float32 = minus
    }
    function step(a: float32) {
      less = Floor(a)
      return b: float32 = less
    }
    function test(a: float32) {
      call = in_test(a)
      return b: float32 = call
    }
    function in_test(a: float32) {
      sign = Sign(a)
      return b: float32 = sign
    }
  )");
  EXPECT_EQ(inferred.node("second/call/minus")->input(0).node, inferred.node("first/call/minus"));
  EXPECT_NE(inferred.node("y/cond/call/sign"), nullptr);
  EXPECT_NE(regions_of(*inferred.node("y"))[0]->body().find("y/cond/call/sign"), nullptr);
}

TEST(Tidy, InliningKeepsTheOrderOfSideEffects) {
  const Inferred inferred(R"(
    x = Placeholder() dtype=float32 shape=shape[]
    v = VarHandleOp() dtype=float32 shape=shape[] shared_name="v"
    before = ReadVariableOp(v) dtype=float32
    call = StatefulPartitionedCall(v, x) f=@bump Tout=[]
    after = ReadVariableOp(v, ^call) dtype=float32
    y = Sub(after, before)
    function bump(handle: resource, by: float32) stateful {
      add = AssignAddVariableOp(handle, by)
      control add = add
    }
  )");
  const Node* write = inferred.node("call/add");
  ASSERT_EQ(write->controls().size(), 1);
  EXPECT_EQ(write->controls()[0], inferred.node("before"));
  ASSERT_EQ(inferred.node("after")->controls().size(), 1);
  EXPECT_EQ(inferred.node("after")->controls()[0], write);
}

}  // namespace
}  // namespace graphshard
