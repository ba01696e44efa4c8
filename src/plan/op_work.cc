#include "plan/op_work.h"

#include "ops/window_geometry.h"
#include "sharding/propagation.h"
#include "sharding/shard_size.h"
#include "support/text.h"

namespace graphshard {
namespace {

enum class WorkKind : uint8_t {
  kStreams,      // It reads its operands and writes its results.
  kView,         // It touches no element.
  kPicks,        // It reads as much as it writes, however large its operands.
  kUpdatesRows,  // It touches a variable only where its other operands say.
  kProduct,
  kConvolution,
};

struct OpPrice {
  WorkKind kind = WorkKind::kStreams;
  double cpu_operations = 0;  // For each element of its largest tensor.
};

using PriceTable = absl::flat_hash_map<std::string_view, OpPrice>;

// Measured in TensorFlow 2.19, on a core with AVX2.
void add_slow_cpu_kernels(PriceTable& table) {
  const auto add = [&](double operations, std::string_view ops) {
    for (const std::string_view op : split(ops, ' ')) table[op].cpu_operations = operations;
  };
  add(60, "Elu Erf Erfc Exp Expm1 Log Log1p Selu Sigmoid Softplus Tanh");
  add(100,
      "FusedBatchNorm FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 "
      "FusedBatchNormV2 FusedBatchNormV3 LogSoftmax Softmax SoftmaxCrossEntropyWithLogits "
      "SparseSoftmaxCrossEntropyWithLogits");
  add(400,
      "MaxPoolGrad MaxPoolGradV2 RandomUniform StatelessRandomUniform StatelessRandomUniformV2");
  add(1200,
      "Pow RandomStandardNormal StatelessRandomNormal StatelessRandomNormalV2 "
      "StatelessTruncatedNormal StatelessTruncatedNormalV2 TruncatedNormal");
}

PriceTable price_table() {
  PriceTable table;
  const auto add = [&](WorkKind kind, std::string_view ops) {
    for (const std::string_view op : split(ops, ' ')) table[op].kind = kind;
  };
  add(WorkKind::kView,
      "AssignVariableOp Bitcast BroadcastGradientArgs Case Const DisableCopyOnRead "
      "EmptyTensorList EnsureShape ExpandDims FakeParam Identity IdentityN NoOp "
      "OptionalFromValue OptionalGetValue Rank ReadVariableOp Reshape Shape ShapeN Size Squeeze "
      "StackPopV2 StackPushV2 StackV2 TensorArrayReadV3 TensorArraySizeV3 TensorArrayV3 "
      "TensorArrayWriteV3 TensorListElementShape TensorListGetItem TensorListLength "
      "TensorListPopBack TensorListPushBack TensorListReserve TensorListSetItem VarHandleOp "
      "VarIsInitializedOp VariableShape _Arg _Loop _Retval");
  add(WorkKind::kPicks,
      "Gather GatherNd GatherV2 ResourceGather ResourceGatherNd Slice StridedSlice");
  add(WorkKind::kUpdatesRows,
      "ResourceScatterAdd ResourceScatterDiv ResourceScatterMax ResourceScatterMin "
      "ResourceScatterMul ResourceScatterNdAdd ResourceScatterNdMax ResourceScatterNdMin "
      "ResourceScatterNdSub ResourceScatterNdUpdate ResourceScatterSub ResourceScatterUpdate "
      "ResourceSparseApplyAdadelta ResourceSparseApplyAdagrad ResourceSparseApplyAdagradDA "
      "ResourceSparseApplyAdagradV2 ResourceSparseApplyCenteredRMSProp ResourceSparseApplyFtrl "
      "ResourceSparseApplyFtrlV2 ResourceSparseApplyKerasMomentum ResourceSparseApplyMomentum "
      "ResourceSparseApplyProximalAdagrad ResourceSparseApplyProximalGradientDescent "
      "ResourceSparseApplyRMSProp ResourceStridedSliceAssign");
  add(WorkKind::kProduct, "BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul SparseMatMul");
  add(WorkKind::kConvolution,
      "Conv2D Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv2DBackpropInput "
      "Conv2DBackpropInputV2 Conv3D Conv3DBackpropFilter Conv3DBackpropFilterV2 "
      "Conv3DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNative "
      "DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput");
  add_slow_cpu_kernels(table);
  return table;
}

OpPrice price_of(std::string_view op) {
  static const PriceTable kPrices = price_table();
  const auto found = kPrices.find(op);
  return found == kPrices.end() ? OpPrice() : found->second;
}

class WorkCounter {
 public:
  WorkCounter(ProgramFacts& facts, Node& node, const Assignment& assignment, const Mesh& mesh)
      : facts_(facts), node_(node), rule_(facts.rule(node)), shares_(rule_.factors.size(), 1) {
    for (size_t f = 0; f < assignment.size(); ++f) {
      if (assignment[f].is_whole()) continue;
      shares_[f] = largest_share(size(rule_.factors[f].size), size(assignment[f].unit),
                                 mesh.num_shards(assignment[f].axes));
    }
  }

  OpWork count(OpPrice price) const {
    OpWork work{.bytes = bytes_moved(price.kind)};
    if (price.kind == WorkKind::kProduct) count_product(work);
    if (price.kind == WorkKind::kConvolution) count_convolution(work);
    if (price.cpu_operations > 0)
      work.cpu_operations =
          price.cpu_operations * std::max(elements(0), elements(node_.num_inputs()));
    work.is_half = work.operations > 0 && byte_size(node_.output().type()) == 2;
    return work;
  }

 private:
  double size(Dim dim) const {
    return dim.is_static() ? static_cast<double>(dim.scale) : facts_.symbols().estimate(dim);
  }

  double elements(int tensor, std::span<const Dim> sizes) const {
    const bool has_factors = tensor < std::ssize(rule_.tensors);
    double count = 1;
    for (int d = 0; d < std::ssize(sizes); ++d) {
      const int factor = has_factors ? rule_.factor_of(tensor, d) : kWhole;
      count *= size(sizes[d]) * (factor == kWhole ? 1 : shares_[factor]);
    }
    return count;
  }

  double elements(int tensor) const {
    return elements(tensor, facts_.of(tensor_of(node_, tensor)).dims);
  }

  double bytes_moved(WorkKind kind) const {
    constexpr double kTypicalElement = 4;
    const int operands = node_.num_inputs();
    double bytes = 0;
    for (int t = kind == WorkKind::kPicks ? operands : 0; t < operands + node_.num_outputs(); ++t) {
      const Value tensor = tensor_of(node_, t);
      const Facts& known = facts_.of(tensor);
      if (!known.is_handle()) {
        bytes += elements(t, known.dims) * element_bytes(tensor.type());
      } else if (kind == WorkKind::kStreams && rule_.holds_elements(t)) {
        bytes += 2 * kTypicalElement * elements(t, facts_.laid_out_sizes(tensor));
      }
    }
    return bytes * (kind == WorkKind::kPicks ? 2 : kind == WorkKind::kUpdatesRows ? 3 : 1);
  }

  void count_product(OpWork& work) const {
    // A CPU's kernel first copies its operands into blocks, which is what makes thin products slow.
    constexpr double kToPackAnElement = 60;
    for (int i = 0; i < node_.num_inputs(); ++i)
      work.cpu_operations += kToPackAnElement * elements(i);
    work.operations = 2 * elements(node_.num_inputs());
    for (size_t f = 0; f < shares_.size(); ++f) {
      if (rule_.factors[f].reduction != Reduction::kNone)
        work.operations *= size(rule_.factors[f].size) * shares_[f];
    }
  }

  // Each feature is a sum over the filter's taps and the channels that it reads.
  void count_convolution(OpWork& work) const {
    const WindowRoles roles = window_roles(node_.op());
    const std::span<const Dim> filter = facts_.of(tensor_of(node_, roles.filter)).dims;
    const size_t feature_dimensions = roles.is_depthwise ? 2 : 1;
    if (filter.size() < feature_dimensions) return;
    const double features = elements(roles.features[0]);
    const double terms = elements(roles.filter, filter.first(filter.size() - feature_dimensions));
    work.operations = 2 * features * terms;
    if (!node_.op().starts_with("Conv") || node_.op().find("Backprop") == std::string_view::npos)
      return;
    // The gradients lay out the patches of as many images at a time as fit in this.
    constexpr double kMostScratch = 30 << 20;
    const double places = features * terms / std::max(elements(roles.filter), 1.0);
    const double patch_bytes = places * terms * element_bytes(node_.output().type());
    work.cpu_scratch_bytes = std::min(patch_bytes, kMostScratch);
  }

  ProgramFacts& facts_;
  Node& node_;
  const Rule& rule_;
  absl::InlinedVector<double, 8> shares_;  // By factor.
};

}  // namespace

OpWork work_of(ProgramFacts& facts, Node& node, const Assignment& assignment, const Mesh& mesh) {
  const OpPrice price = price_of(node.op());
  if (price.kind == WorkKind::kView) return {};
  return WorkCounter(facts, node, assignment, mesh).count(price);
}

OpWork streaming_work(std::string_view op, double bytes, double elements) {
  const OpPrice price = price_of(op);
  if (price.kind == WorkKind::kView) return {};
  return {.bytes = bytes, .cpu_operations = price.cpu_operations * elements};
}

}  // namespace graphshard
