#include "ops/families.h"

namespace graphshard {
namespace {

// Lists and optionals can be added and zeroed; the result is like its operands.
bool describe_like_handles(OpContext& c) {
  if (!c.facts(0).is_handle()) return false;
  const int container = c.container(0);
  for (int i = 1; i < c.num_operands(); ++i) c.containers().merge(container, c.container(i));
  c.containers().forget_contents(container);
  c.result_handle(0, container);
  return true;
}

void add_n(OpContext& c) {
  if (describe_like_handles(c)) return;
  const Axes axes = c.operand(0);
  for (int i = 1; i < c.num_operands(); ++i) c.bind(i, axes);
  c.result(0, axes);
  c.set_linearity(Linearity::kSum);
  if (c.is("AccumulateNV2")) c.always_use_handler("accumulate");
}

void zeros_like(OpContext& c) {
  if (!describe_like_handles(c)) c.result(0, c.operand(0));
}

void identity(OpContext& c) {
  if (c.facts(0).is_handle()) return c.result_handle(0, c.container(0));
  c.result(0, c.operand(0));
  c.set_linearity(Linearity::kInFirst);
}

void ensure_shape(OpContext& c) {
  const Facts promised = Facts::of(c.attr("shape").shape());
  if (!c.facts(0).has_rank && promised.has_rank)
    return c.result(0, OpContext::whole(promised.dims));
  Axes axes = c.operand(0);
  for (int d = 0; d < promised.rank() && promised.dims.size() == axes.size(); ++d) {
    if (!promised.dims[d].is_static()) continue;
    // Only an unsplit dimension can be held against a size that it is not known to have.
    if (axes[d].size != promised.dims[d]) c.keep_whole(axes[d]);
    c.needs_code(axes[d]);
    axes[d].size = promised.dims[d];
  }
  c.result(0, axes);
  c.use_handler("ensure_shape");
}

// The condition is a scalar, one flag for each row, or one for each element.
void select_rows(OpContext& c) {
  const Axes axes = c.operand(1);
  c.bind(2, axes);
  c.bind(0, part(axes, 0, c.rank(0)));
  c.result(0, axes);
}

// Each operand is a scalar or has the result's shape.
void scalar_or_same(OpContext& c) {
  Axes axes;
  for (int i = 0; i < c.num_operands(); ++i) {
    if (c.rank(i) == 0) continue;
    if (axes.empty()) axes = c.free(c.dims(i));
    c.bind(i, axes);
  }
  c.result(0, axes);
}

void compare_equal(OpContext& c) {
  if (!c.attr("incompatible_shape_error").boolean()) {
    if (c.dims(0) != c.dims(1) && c.rank(0) > 0 && c.rank(1) > 0) {
      throw NoRule{"its operands' shapes need not fit"};
    }
  }
  c.result(0, c.broadcast(std::array{0, 1}));
}

// A wider type takes the last dimension up; a narrower one adds a dimension.
void bitcast(OpContext& c) {
  const int from = byte_size(c.attr("T").type());
  const int to = byte_size(c.attr("type").type());
  Axes axes = c.operand(0);
  if (from > to && to > 0) axes.push_back(OpContext::whole(from / to));
  if (from < to && !axes.empty()) axes.pop_back();
  c.result(0, axes);
}

}  // namespace

OpFamily elementwise_ops() {
  return {
      "Element by element",
      {
          {"Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil ComplexAbs Cos Cosh Floor Inv Invert "
           "IsFinite IsInf IsNan LeakyRelu Lgamma LogicalNot OnesLike Reciprocal Relu Relu6 Rint "
           "Round Rsqrt Sign Sin Sinh Softsign Sqrt Square Tan",
           "... -> ...", kElementwise, Fails::kNever},
          {"Angle BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e "
           "BesselK1 BesselK1e BesselY0 BesselY1 Bucketize DataFormatDimMap Dawsn Digamma Erfinv "
           "Expint FakeQuantWithMinMaxArgs FresnelCos FresnelSin Ndtri PopulationCount Spence",
           "... -> ...", kElementwise},
          {"CheckNumerics CheckNumericsV2", "... -> ...", kElementwise, kAsserts},
          {"Erfc", "... -> ...", kElementwise, Fails::kNever, CpuCost{500}},
          {"Elu Erf Exp Expm1 Log Log1p Selu Sigmoid Softplus Tanh", "... -> ...", kElementwise,
           Fails::kNever, CpuCost{60}},
          {"Conj Imag Neg Real", "... -> ...; linear", kElementwise, Fails::kNever},
          {"DeepCopy", "... -> ...; linear", kElementwise},
          {"Snapshot", "... -> ...; linear", kElementwise, kForwards, Fails::kNever},
          {"Identity", identity, "... -> ...; linear", kElementwise, kForwards, kAliasesOperand,
           Fails::kNever, Work::kNone},
          {"PreventGradient", identity, "... -> ...; linear", kElementwise, kForwards},
          {"StopGradient", identity, "... -> ...; linear", kElementwise, kForwards, Fails::kNever},
          {"EnsureShape", ensure_shape, "... -> ...", kInPlace, kAliasesOperand, Work::kNone},
          {"ZerosLike", zeros_like, "... -> ...", kElementwise, Fails::kNever},
          {"Bitcast", bitcast, "all dimensions but the one that holds a value's parts", kInPlace,
           kAliasesOperand, Fails::kIfSizesAreWrong, Work::kNone},
          {"Add AddV2 Sub", "*, * -> *; additive", kElementwise, Fails::kIfShapesDiffer},
          {"AddN", add_n, "..., ... -> ...; additive", kElementwise, Fails::kIfShapesDiffer},
          {"AccumulateNV2", add_n, "..., ... -> ...; additive", kElementwise},
          {"Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex DivNoNan Greater GreaterEqual LeftShift "
           "Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan RightShift SelectV2 "
           "SquaredDifference Xdivy Xlog1py Xlogy",
           "*, * -> *", kElementwise, Fails::kIfShapesDiffer},
          {"Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod", "*, * -> *", kElementwise,
           Fails::kIfDivisorIsZero},
          {"Igamma IgammaGradA Igammac NextAfter Polygamma RandomGammaGrad Zeta", "*, * -> *",
           kElementwise},
          {"Pow", "*, * -> *", kElementwise, Fails::kIfDivisorIsZero, CpuCost{1200}},
          {"Equal NotEqual", compare_equal, "*, * -> *", kElementwise, Fails::kIfShapesDiffer},
          {"ApproximateEqual FakeQuantWithMinMaxArgsGradient InvGrad SoftsignGrad",
           "..., ... -> ...", kElementwise},
          {"EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad "
           "SoftplusGrad SqrtGrad TanhGrad",
           "..., ... -> ...", kElementwise, Fails::kIfShapesDiffer},
          {"Select", select_rows, "all dimensions; the condition may pick rows", kElementwise,
           Fails::kIfShapesDiffer},
          {"Betainc StringJoin", scalar_or_same, "all dimensions; operands may be scalars",
           kInPlace},
          {"ClipByValue", scalar_or_same, "all dimensions; operands may be scalars", kElementwise,
           Fails::kIfShapesDiffer},
          {"BiasAdd", "n ... c, c -> n ... c; channels", kInPlace, Fails::kIfShapesDiffer},
          {"BiasAddV1", "... c, c -> ... c", kInPlace},
          {"FakeQuantWithMinMaxVars", "..., - -> ...", kInPlace},
          {"FakeQuantWithMinMaxVarsPerChannel", "... c, c -> ... c", kInPlace},
          {"AsString DecodeBase64 DecodeCompressed DecodeJSONExample EncodeBase64 "
           "StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip "
           "StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber "
           "StringUpper UnicodeScript UnicodeTranscode",
           "... -> ...", kElementwise},
          {"RegexFullMatch RegexReplace", "..., - -> ...", kInPlace},
      }};
}

}  // namespace graphshard
