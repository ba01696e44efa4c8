// An index that is out of range for the whole tensor stays so for a shard, and fails as it did.
#include "spmd/lowerings.h"

namespace graphshard {
namespace {

struct LocalIndices {
  Value offsets;       // From the shard's first row.
  Value is_elsewhere;  // In range, but of another shard.
  Value is_here;
};

LocalIndices localize(NodeLowering& n, Value indices, int tensor, int dimension) {
  LocalBuilder& b = n.builder();
  const DataType type = indices.type() == DataType::kInt64 ? DataType::kInt64 : DataType::kInt32;
  indices = b.cast(indices, type);
  const auto is_below = [&](Value index, Size end) {
    return b.op("LogicalAnd", {b.op("GreaterEqual", {index, b.integer(0, type)}),
                               b.op("Less", {index, b.scalar(end, type)})});
  };
  const Value offsets = b.op("Sub", {indices, b.scalar(n.begin(tensor, dimension), type)});
  const Value is_here = is_below(offsets, n.extent(tensor, dimension));
  const Value in_range = is_below(indices, b.global_size(n.sizes(tensor)[dimension]));
  return {offsets, b.op("LogicalAnd", {in_range, b.op("LogicalNot", {is_here})}), is_here};
}

void gather(NodeLowering& n) {
  LocalBuilder& b = n.builder();
  const int along = n.node().num_inputs() > 2 ? n.dimension_in(2, 0) : 0;
  auto batch_dims = static_cast<int>(n.node().attr("batch_dims").integer());
  if (batch_dims < 0) batch_dims += n.rank(1);
  const LocalIndices local = localize(n, n.operands[1], 0, along);
  const DataType index_type = local.offsets.type();
  const Value missing =
      b.op("SelectV2", {local.is_elsewhere, b.integer(0, index_type), b.integer(-1, index_type)});
  const Value indices = b.op("SelectV2", {local.is_here, local.offsets, missing});
  Value rows;
  if (b.may_be_shorter(n.sizes(0)[along], n.split(0, along), 1)) {
    Value source = n.operands[0];
    if (n.node().is("ResourceGather")) {
      source = n.in_order(b.node("ReadVariableOp", {source},
                                 {{"dtype", attr::copy(n.node().attr("dtype"))}}))
                   ->output();
    }
    source = b.pad(source, n.rank(0), along, 0, b.maximum(b.subtract(1, n.extent(0, along)), 0));
    rows = b.op("GatherV2", {source, indices, b.integer(along)},
                {{"batch_dims", attr::integer(batch_dims)}});
  } else {
    n.operands[1] = indices;
    infer_attrs_from_inputs(*n.run_kernel());
    rows = n.results[0];
  }
  Value mask = local.is_here;
  for (int d = batch_dims; d < n.rank(0); ++d) {
    if (d != along) mask = b.op("ExpandDims", {mask, b.integer(d < along ? batch_dims : -1)});
  }
  n.results = {b.op("SelectV2", {mask, rows, b.number(0, rows.type())})};
}

// The kernel drops the rows of a negative segment.
void unsorted_segments(NodeLowering& n) {
  LocalBuilder& b = n.builder();
  const LocalIndices local = localize(n, n.operands[1], n.result_tensor(), 0);
  n.operands[1] =
      b.op("SelectV2", {local.is_elsewhere, b.integer(-1, local.offsets.type()), local.offsets});
  infer_attrs_from_inputs(*n.run_kernel());
}

void update_rows(NodeLowering& n) {
  LocalBuilder& b = n.builder();
  int indices = 1;
  while (n.node().signature()->inputs[indices].name != "indices") ++indices;
  const LocalIndices local = localize(n, n.operands[indices], 0, 0);
  const Value kept = b.op("Where", {b.op("LogicalNot", {local.is_elsewhere})});
  n.operands[indices] = local.offsets;
  for (int i = 1; i < n.node().num_inputs(); ++i) {
    if (i == indices || (!n.facts(i).is_handle() && n.rank(i) > 0)) {
      n.operands[i] = b.op("GatherNd", {n.operands[i], kept});
    }
  }
  infer_attrs_from_inputs(*n.run_kernel());
}

void where(NodeLowering& n) {
  LocalBuilder& b = n.builder();
  std::vector<Size> corner(n.rank(0), 0);
  corner[0] = n.begin(0, 0);
  n.run_kernel();
  n.results[0] = b.all_gather(b.op("AddV2", {n.results[0], b.vector(corner)}), n.split(0, 0).axes,
                              0, n.bytes(0));
}

}  // namespace

LoweringTable indexing_lowerings() {
  return {{"gather", gather},
          {"unsorted_segments", unsorted_segments},
          {"update_rows", update_rows},
          {"where", where}};
}

}  // namespace graphshard
