// Ops that always run on whole tensors. They are described for their results' shapes, which let
// what follows them be split again.
#include "ir/module.h"
#include "ops/families.h"

namespace graphshard {
namespace {

void with_shapes(OpContext& c, const std::vector<StaticShape>& shapes) {
  for (int i = 0; i < c.num_results() && i < std::ssize(shapes); ++i) {
    c.result_facts(i) = Facts::of(shapes[i]);
  }
}

void shape_in_attr(OpContext& c) {
  const StaticShape shape = c.attr("shape").shape();
  // Early graphs wrote an unknown rank as a scalar's shape.
  constexpr int kFirstWithScalarShapes = 22;
  const bool is_legacy =
      c.node().is("Variable") ||
      (c.node().is("Placeholder") && c.node().module().producer() < kFirstWithScalarShapes);
  if (!is_legacy || shape != StaticShape::of({})) with_shapes(c, {shape});
}

void shapes_in_attr(OpContext& c) {
  with_shapes(c, c.attr(c.node().has_attr("shapes") ? "shapes" : "output_shapes").shapes());
}

void parse_example(OpContext& c) {
  const Axes batch = OpContext::whole(c.dims(0));
  const std::vector<StaticShape> dense = c.attr("dense_shapes").shapes();
  const int sparse = static_cast<int>(c.attr("sparse_types").types().size());
  const Axis any = OpContext::whole(Dim::unknown());
  const Axis rank = OpContext::whole(c.rank(0) + 1);
  for (int i = 0; i < sparse; ++i) {
    c.result(i, {any, rank});
    c.result(sparse + i, {any});
    c.result(2 * sparse + i, {rank});
  }
  for (int i = 0; i < std::ssize(dense); ++i) {
    if (!dense[i].dims) continue;
    c.result(3 * sparse + i, joined(batch, OpContext::whole(Facts::of(dense[i]).dims)));
  }
}

void sample_candidates(OpContext& c) {
  const Axes sampled = {OpContext::whole(c.attr("num_sampled").integer())};
  c.result(0, sampled);
  c.result(1, OpContext::whole(c.dims(0)));
  c.result(2, sampled);
}

void to_bool(OpContext& c) {
  c.result(0, {});
  c.always_lower_with("to_bool");
}

void lookup(OpContext& c) {
  c.result(0,
           OpContext::whole(c.rank(2) == 0 ? c.dims(1) : throw NoRule{"its values are vectors"}));
}

}  // namespace

OpFamily unsplit_ops() {
  return {"",
          {
              {"Placeholder PlaceholderV2 PlaceholderWithDefault Variable VariableV2 InfeedDequeue",
               shape_in_attr, "", Effect::kRunsOnce},
              {"InfeedDequeueTuple IteratorGetNext IteratorGetNextSync", shapes_in_attr, "",
               Effect::kRunsOnce},
              {"ParseExample ParseExampleV2 ParseSingleExample", parse_example, ""},
              {"LookupTableFind LookupTableFindV2", lookup, "", Effect::kRunsOnce},
              {"AllCandidateSampler FixedUnigramCandidateSampler LearnedUnigramCandidateSampler "
               "LogUniformCandidateSampler ThreadUnsafeUnigramCandidateSampler "
               "UniformCandidateSampler",
               sample_candidates, "", Effect::kDrawsOnce},
              {"Multinomial", "n _, size s -> n s; whole n s", Effect::kDrawsOnce},
              {"RandomShuffle", "... -> ...; whole ...", Effect::kDrawsOnce},
              {"BroadcastArgs BroadcastGradientArgs", "-, - -> _"},
              {"ConcatOffset", "-, n -> n; whole n"},
              {"InvertPermutation", "n -> n; whole n"},
              {"Unique UniqueWithCounts", "n -> _, n, _; whole n"},
              {"ToBool", to_bool, ""},
              {"StatelessRandomGetKeyCounter", "- -> 1, 2"},
          }};
}

}  // namespace graphshard
