#include "graph_testing.h"
#include "ir/graph_def.h"

namespace graphshard {
namespace {

std::string parse_error(std::string_view text) {
  return error_of([&] { parse_graph(text); });
}

TEST(TextForm, PrintsWhatItRead) {
  const std::string text = R"(graphshard 1
versions producer=1000 min_consumer=12
x = Placeholder() dtype=float32 shape=shape[?,2] on "/device:CPU:1"
"odd name" = Custom(x:0, ^x) a=-3 b=1.0 c=true d="q\"\n" e=shape[*] f=@g(T=$U) g=[] h=[0.5, inf]
lists = Custom() a=[1, 2] b=["x"] c=[int32, bool] d=[shape[], shape[0]] e=[@f, @g] f=[false]
tensors = Custom() a=float32[2,3]{0.1} b=int64[2]packed{-1, 2} c=string[]{"s"} d=float16[1]{1.5}
more = Custom() a=bool[2]{true, false} b=float64[1]packed{0.1} c=int32[0]{} d=raw"" extra"MgA="
untyped = Neg(x) as_is

function f(a: float32 _user="u", b: $T) stateful _noinline=true {
  parts = Unpack(a) T=float32 num=2
  other = Custom(parts:1)
  return first: float32 = parts
  return second: int32 = other:values:0
  control done = other
}
)";
  EXPECT_EQ(canonical(text), text);
}

TEST(TextForm, FillsInWhatFollowsFromInputsAndFunctions) {
  const auto module = parse_graph(R"(
    call = PartitionedCall(sum) f=@outer   # Used before it is defined.
    sum = AddN(c, c, c)
    c = Const value=int64[]{2}
    function outer(x: int64) {
      y = inner(x)
      return y, x
    }
    function inner(x: int64) {
      y = Cast(x) DstT=float32
      return y
    })");
  verify_module(*module);
  const std::string text = print_text_form(*module);
  EXPECT_TRUE(contains(text, "call = PartitionedCall(sum) Tin=[int64] Tout=[float32, int64]"));
  EXPECT_TRUE(contains(text, "sum = AddN(c, c, c) N=3 T=int64"));
  EXPECT_TRUE(contains(write_graph_def(*module), "y:result0:0"));
}

TEST(TextForm, ErrorsGiveTheLine) {
  EXPECT_TRUE(contains(parse_error("a = NoOp\nb = Neg(a"), "line 2: expected ')'"));
  EXPECT_TRUE(contains(parse_error("graphshard 2"), "line 1: the text form's version is '2'"));
  EXPECT_TRUE(
      contains(parse_error("a = C v=int32[1]{1, 2}"), "line 1: a tensor of shape [1] has 2"));
  EXPECT_TRUE(contains(parse_error("a = C v=[1, 2.0]"), "mixes"));
  EXPECT_TRUE(contains(parse_error("a = C v=" + std::string(100000, '[')), "nested too deeply"));
  EXPECT_TRUE(contains(parse_error("function f() {"), "has no '}'"));
}

TEST(TextForm, EncodedFieldsCannotOverruleTheText) {
  for (const char* text : {R"(a = NoOp extra"CgFi")", "function f() signature\"CgFi\" {\n}",
                           "function f(x: int32) extra\"CgMKAWY=\" {\nreturn x\n}"}) {
    EXPECT_TRUE(contains(parse_error(text), "line 1: the encoded bytes hold field 1"));
  }
  EXPECT_TRUE(contains(parse_error(R"(a = NoOp extra"Mgk=")"), "line 1: encoded bytes are not"));
}

TEST(TextForm, RefusesWhatWouldBeWrittenAsAnotherGraph) {
  EXPECT_TRUE(
      contains(parse_error("a = C\n\"a:1\" = C\nb = C(a:1:0)"), "name is that of a tensor"));
  EXPECT_TRUE(contains(parse_error("function f() {\na = C\nreturn a\n}"), "must name an output"));
  for (const std::string op : {"_Arg", "_Retval", "_ControlRetval"})
    EXPECT_TRUE(contains(parse_error("function f() {\na = " + op + "\n}"), "only a function's"));
  EXPECT_TRUE(contains(parse_error({"a = NoOp\0(b)", 12}), "line 1: it holds a zero byte"));
}

TEST(TextForm, AnyTypeReadsBack) {
  for (const int number : {INT32_MIN, -3, 100, 101, 250, INT32_MAX})
    EXPECT_EQ(parse_type(type_name(DataType{number})), DataType{number});
}

TEST(TextForm, ACallKeepsItsOutputWhenResultsGetLegalNames) {
  const auto module = parse_graph(R"(
    function caller(x: int32) {
      call = callee(x)
      return call
    }
    function callee(x: int32) {
      return R = x, r = x
    })");
  const auto output_taken = [](Module& read) {
    return read.find_function("caller")->results()[0]->input(0).index;
  };
  EXPECT_EQ(output_taken(*module), 0);
  for (Function* function : module->functions()) function->set_stateful(true);
  module->find_function("caller")->body().find("call")->set_device("/device:CPU:0");
  const std::string written = write_graph_def(*module);
  Module again;
  read_graph_def(written, again);
  EXPECT_EQ(output_taken(again), 0);
}

}  // namespace
}  // namespace graphshard
