#include "ops/failures.h"

#include <absl/container/flat_hash_map.h>

#include "support/text.h"

namespace graphshard {
namespace {

struct FailureRow {
  std::string_view ops;
  Failure failure;
  bool is_light = true;
};

constexpr FailureRow kFailureRows[] = {
    {"Const DisableCopyOnRead FakeParam Identity IdentityN NoOp Print PrintV2 Rank ReadVariableOp "
     "Shape ShapeN "
     "Size Snapshot StopGradient StringFormat Timestamp ToBool VarHandleOp VarIsInitializedOp "
     "VariableShape",
     Failure::kNever},
    {"Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil ComplexAbs Conj Cos Cosh Elu Erf Erfc Exp "
     "Expm1 Floor Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Neg "
     "OnesLike Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus "
     "Softsign Sqrt Square Tan Tanh ZerosLike",
     Failure::kNever},
    {"L2Loss", Failure::kNever, false},
    {"Add AddN AddV2 Atan2 BiasAdd BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex DivNoNan "
     "EluGrad Equal Greater GreaterEqual LeakyReluGrad LeftShift Less LessEqual LogicalAnd "
     "LogicalOr Maximum Minimum Mul MulNoNan NotEqual ReciprocalGrad Relu6Grad ReluGrad RightShift "
     "RsqrtGrad Select SelectV2 SeluGrad SigmoidGrad SoftplusGrad SqrtGrad SquaredDifference Sub "
     "TanhGrad Xdivy Xlog1py Xlogy",
     Failure::kIfShapesDiffer},
    {"All Any BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAddGrad Einsum EuclideanNorm LogSoftmax "
     "MatMul Max Mean Min Prod Softmax Sum",
     Failure::kIfShapesDiffer, false},
    {"Bitcast BroadcastTo ConcatV2 ExpandDims Fill Pack Pad Reshape Slice Split SplitV Squeeze "
     "StridedSlice Tile Transpose Unpack",
     Failure::kIfSizesAreWrong},
    {"Div FloorDiv FloorMod Mod Pow RealDiv TruncateDiv TruncateMod", Failure::kIfDivisorIsZero},
};

const FailureRow* failure_row(const Node& node) {
  static const auto kRows = [] {
    absl::flat_hash_map<std::string_view, const FailureRow*> rows;
    for (const FailureRow& row : kFailureRows) {
      for (const std::string_view op : split(row.ops, ' ')) rows[op] = &row;
    }
    return rows;
  }();
  const auto found = kRows.find(node.op());
  return found == kRows.end() ? nullptr : found->second;
}

}  // namespace

Failure failure_of(const Node& node) {
  const FailureRow* row = failure_row(node);
  return row == nullptr ? Failure::kByValues : row->failure;
}

bool is_light(const Node& node) {
  const FailureRow* row = failure_row(node);
  return row == nullptr || row->is_light;
}

}  // namespace graphshard
