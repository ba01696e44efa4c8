// Ops that always run replicated. They are described for their results' shapes, which let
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
  // The first op for variables wrote an unknown rank as a scalar's shape.
  if (c.is("Variable") && shape == StaticShape::of({})) return;
  with_shapes(c, {c.is("Placeholder") ? c.node().module().meant_shape(shape) : shape});
}

void shapes_in_attr(OpContext& c) {
  with_shapes(c, c.attr(c.node().has_attr("shapes") ? "shapes" : "output_shapes").shapes());
}

void sample_candidates(OpContext& c) {
  const Axes sampled = {OpContext::whole(c.attr("num_sampled").integer())};
  c.result(0, sampled);
  c.result(1, OpContext::whole(c.dims(0)));
  c.result(2, sampled);
}

void to_bool(OpContext& c) {
  c.result(0, {});
  c.always_use_handler("to_bool");
}

void lookup(OpContext& c) {
  if (c.rank(2) > 0) throw NoRule{"its values are vectors"};
  // Only such a table can have vectors for keys, as its empty key then is.
  const Node& table = *c.node().input(0).node;
  if (table.op().find("DenseHashTable") != std::string_view::npos) {
    const Node& key = *table.input(0).node;
    if (!key.is("Const") || key.attr("value").tensor().shape() != StaticShape::of({}))
      throw NoRule{"its keys may be vectors"};
  }
  c.result(0, OpContext::whole(c.dims(1)));
}

// An attr that gives a size only if it is positive.
Axis size_in_attr(OpContext& c, std::string_view key) {
  const int64_t size = c.attr(key).integer();
  return OpContext::whole(size > 0 ? Dim(size) : Dim::unknown());
}

void decode_wav(OpContext& c) {
  c.result(0, {size_in_attr(c, "desired_samples"), size_in_attr(c, "desired_channels")});
  c.result(1, {});
}

void decode_image(OpContext& c) {
  if (!c.attr("expand_animations").boolean())
    c.result(0, {kAnyLength, kAnyLength, size_in_attr(c, "channels")});
}

void unique_along_axis(OpContext& c) {
  const std::vector<int64_t> listed = c.integers(1);
  Axes axes = OpContext::whole(c.dims(0));
  Axis& along = axes[c.axis(listed.empty() ? 0 : listed[0], axes.size())];
  c.result(1, {along});
  along.size = Dim::unknown();
  c.result(0, axes);
  c.result(2, {along});
}

void samples_of_each(OpContext& c) {
  c.result(0, joined(OpContext::whole(c.elements(0)), OpContext::whole(c.dims(1))));
}

void diagonal_tensor(OpContext& c) {
  c.result(0, joined(OpContext::whole(c.dims(0)), OpContext::whole(c.dims(0))));
}

void reduce_sparse(OpContext& c) {
  const Dims sizes = c.elements(2);
  const std::vector<bool> is_reduced = c.axis_flags(c.integers(3), sizes.size());
  Dims kept;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (!is_reduced[d] || c.attr("keep_dims").boolean())
      kept.push_back(is_reduced[d] ? 1 : sizes[d]);
  }
  c.result(0, OpContext::whole(kept));
}

// Each partition but a first size adds a dimension to the values.
void ragged_to_dense(OpContext& c) {
  const std::vector<std::string_view> kinds = c.attr("row_partition_types").strings();
  const size_t ragged = kinds.size() - std::ranges::count(kinds, "FIRST_DIM_SIZE");
  Dims sizes = c.dims(1);
  if (sizes.empty()) throw NoRule{"its values are a scalar"};
  sizes[0] = Dim::unknown();
  sizes.insert(sizes.begin(), ragged, Dim::unknown());
  const Facts& wanted = c.facts(0);
  for (size_t d = 0; d < sizes.size() && wanted.contents.size() == sizes.size(); ++d) {
    if (!wanted.contents[d].is(-1)) sizes[d] = wanted.contents[d];
  }
  c.result(0, OpContext::whole(sizes));
}

void gather_ragged(OpContext& c) {
  for (int r = 0; r + 1 < c.num_results(); ++r) c.result(r, {kAnyLength});
  const Axes values = OpContext::whole(c.dims(c.num_operands() - 2));
  c.result(c.num_results() - 1, joined({kAnyLength}, tail(values, 1)));
}

void ragged_to_sparse(OpContext& c) {
  const Axis rank = OpContext::whole(c.num_operands() - 1 + c.rank(c.num_operands() - 1));
  c.result(0, {kAnyLength, rank});
  c.result(1, {kAnyLength});
  c.result(2, {rank});
}

}  // namespace

OpFamily unsplit_ops() {
  return {
      "",
      {
          {"Placeholder PlaceholderV2", shape_in_attr, "", kPlaceholder, Effect::kRunsOnce},
          {"PlaceholderWithDefault", shape_in_attr, "", kForwards, kPlaceholder, kAliasesOperand,
           Effect::kRunsOnce},
          {"Variable VariableV2 InfeedDequeue", shape_in_attr, "", Effect::kRunsOnce},
          {"InfeedDequeueTuple IteratorGetNext IteratorGetNextSync", shapes_in_attr, "",
           Effect::kRunsOnce},
          {"LookupTableFind LookupTableFindV2", lookup, "", kLookupTable, kReadsTable,
           Effect::kRunsOnce},
          {"AllCandidateSampler FixedUnigramCandidateSampler LearnedUnigramCandidateSampler "
           "LogUniformCandidateSampler ThreadUnsafeUnigramCandidateSampler UniformCandidateSampler",
           sample_candidates, "", Effect::kDrawsOnce},
          {"Multinomial", "n _, size s -> n s; unsplit", Effect::kDrawsOnce},
          {"RandomShuffle", "... -> ...; unsplit", Effect::kDrawsOnce},
          {"BroadcastArgs", "-, - -> _"},
          {"BroadcastGradientArgs", "-, - -> _", Work::kNone},
          {"ConcatOffset", "-, n -> n; unsplit"},
          {"InvertPermutation", "n -> n; unsplit"},
          {"Unique UniqueWithCounts", "n -> _, n, _; unsplit", kDataDependentSize},
          {"ToBool", to_bool, "", Fails::kNever},
          {"StatelessRandomGetKeyCounter", "- -> 1, 2"},
          {"StatelessRandomGetKeyCounterAlg", "- -> 1, 2, "},
          {"RngReadAndSkip", "_, - -> 3", Effect::kWritesVariables},
          {"ResourceCountUpTo", " -> ", Effect::kWritesVariables},
          {"RandomGamma RandomPoisson RandomPoissonV2", samples_of_each, "", Effect::kDrawsOnce},
          {"ParameterizedTruncatedNormal", "shape ..., - -> ...; unsplit", Effect::kDrawsOnce},
          {"StatelessParameterizedTruncatedNormal StatelessRandomBinomial StatelessRandomGammaV2 "
           "StatelessRandomGammaV3 StatelessRandomPoisson",
           "shape ..., - -> ...; unsplit"},
          {"StatelessShuffle", "..., - -> ...; unsplit"},
          {"LinSpace", "-, -, size n -> n; unsplit"},
          {"Diag", diagonal_tensor, ""},
          {"UniqueV2 UniqueWithCountsV2", unique_along_axis, "", kDataDependentSize},
          {"ComputeAccidentalHits ListDiff RaggedRange SparseAddGrad SparseSliceGrad StringNGrams "
           "UnicodeDecode UnicodeDecodeWithOffsets UnicodeEncode",
           "- -> _"},
          {"NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 "
           "NonMaxSuppressionWithOverlaps",
           "- -> _", kDataDependentSize},
          {"NonMaxSuppressionV4", "- -> _, ", kDataDependentSize},
          {"SparseFillEmptyRowsGrad", "- -> _, "},
          {"NonMaxSuppressionV5", "- -> _, _, ", kDataDependentSize},
          {"SparseFillEmptyRows", "z r, z, shape n ..., - -> _ r, _, n, z; unsplit"},
          {"SparseReorder", "z r, z, - -> z r, z; unsplit"},
          {"SparseSoftmax", "-, z, - -> z; unsplit"},
          {"SparseAdd SparseConcat SparseSlice SparseSparseMaximum SparseSparseMinimum",
           "_ r, - -> _ r, _, r; unsplit"},
          {"SparseCross SparseCrossHashed SparseCrossV2", "- -> _ 2, _, 2"},
          {"DenseToDenseSetOperation DenseToSparseSetOperation DeserializeManySparse "
           "DeserializeSparse SparseReduceMaxSparse SparseReduceSumSparse "
           "SparseToSparseSetOperation",
           "- -> _ _, _, _"},
          {"SparseReduceMax SparseReduceSum", reduce_sparse, ""},
          {"SparseTensorDenseAdd", "-, -, -, ... -> ...; unsplit"},
          {"RaggedTensorToTensor", ragged_to_dense, ""},
          {"RaggedGather", gather_ragged, ""},
          {"RaggedTensorToSparse", ragged_to_sparse, ""},
          {"DecodeRaw", "... -> ... _; unsplit"},
          {"DecodeWav", decode_wav, ""},
          {"DecodeAndCropJpeg DecodeBmp DecodeImage DecodeJpeg DecodePng", decode_image, ""},
          {"DecodeGif", "- -> _ _ _ 3"},
          {"EncodeJpeg EncodeWav HistogramSummary MergeSummary ScalarSummary SerializeTensor "
           "ShardedFilename",
           "- -> "},
          {"StringFormat", "- -> ", Fails::kNever},
      }};
}

// Ops that have traits and no rule. Where they reach the partitioner, they run replicated.
std::vector<OpRow> opaque_ops() {
  return {
      {"Assert", "", kAsserts},
      {"Case _Arg _Loop _Retval", "", Work::kNone},
      {"DebugGradientIdentity GuaranteeConst", "", kForwards},
      {"EagerPyFunc PyFunc PyFuncStateless", "", kCallsPython},
      {"FakeParam NoOp", "", Fails::kNever, Work::kNone},
      {"IdentityN", "", kForwards, kAliasesOperand, Fails::kNever, Work::kNone},
      {"InitializeTable InitializeTableFromDataset InitializeTableFromTextFile "
       "InitializeTableFromTextFileV2 InitializeTableV2 MakeIterator MultiDeviceIteratorInit",
       "", kInitializes},
      {"LookupTableExport LookupTableExportV2 LookupTableInsert LookupTableInsertV2 "
       "LookupTableRemoveV2",
       "", kLookupTable},
      {"LookupTableImport LookupTableImportV2", "", kLookupTable, kInitializes},
      {"LookupTableSize LookupTableSizeV2", "", kLookupTable, kReadsTable},
      {"Print PrintV2 Timestamp", "", Fails::kNever},
      {"Stack StackClose StackPop StackPush TensorArray TensorArrayClose TensorArrayCloseV2 "
       "TensorArrayConcat TensorArrayConcatV2 TensorArrayConcatV3 TensorArrayGather "
       "TensorArrayGatherV2 TensorArrayGrad TensorArrayGradV2 TensorArrayGradWithShape "
       "TensorArrayPack TensorArrayRead TensorArrayReadV2 TensorArrayScatter TensorArrayScatterV2 "
       "TensorArraySize TensorArraySizeV2 TensorArraySplit TensorArraySplitV2 TensorArraySplitV3 "
       "TensorArrayUnpack TensorArrayV2 TensorArrayWrite TensorArrayWriteV2",
       "", kStepResource},
      {"TensorListConcat TensorListConcatLists TensorListConcatV2 TensorListPushBackBatch "
       "TensorListSplit",
       "", kTensorList},
      {"TRTEngineOp XlaCallModule", "", kHoldsModel},
      {"XlaSetDynamicDimensionSize", "", kDataDependentSize},
  };
}

}  // namespace graphshard
