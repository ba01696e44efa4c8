#include <limits>

#include "spmd/handlers.h"

namespace graphshard {
namespace {

// Sums each shard, and then over the devices, unless the result is to stay partial.
Value summed(OpPartitioner& n, Value shard) {
  const Value terms = n.builder().op("Sum", {shard, n.operands[1]},
                                     {{"keep_dims", attr::copy(n.node().attr("keep_dims"))}});
  const Layout& result = n.layout(n.result_tensor());
  const uint32_t axes = n.layout(0).split_axes() & ~result.split_axes() & ~result.partial_axes();
  return n.builder().all_reduce(terms, AxisList::of_mask(axes), Reduction::kAdd,
                                n.bytes(n.result_tensor()));
}

void mean(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  std::vector<bool> is_reduced(n.rank(0));
  for (size_t i = 0; i < n.facts(1).contents.size(); ++i)
    is_reduced[n.dimension_in(1, 0, i)] = true;
  Size count = 1;
  for (int d = 0; d < n.rank(0); ++d) {
    if (is_reduced[d]) count = b.multiply(count, b.global_size(n.sizes(0)[d]));
  }
  const DataType type = n.operands[0].type();
  if (is_complex(type)) count = b.maximum(count, 1);  // Only a real mean of nothing is NaN.
  const bool is_widened = is_integer(type) && type != DataType::kUint64;
  const DataType wide = is_widened ? DataType::kInt64 : accumulation_type(type);
  Value sum = summed(n, b.cast(n.operands[0], wide));
  sum = is_integer(type) ? b.op("TruncateDiv", {sum, b.scalar(b.maximum(count, 1), wide)})
                         : b.op("RealDiv", {sum, b.scalar(count, wide)});
  n.results = {b.cast(sum, type)};
}

void euclidean_norm(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const DataType type = n.operands[0].type();
  // The kernel lets the squares of integers wrap around.
  const Value x = b.cast(n.operands[0], is_integer(type) ? type : accumulation_type(type));
  const Value squares = b.op("Mul", {x, is_complex(type) ? b.op("Conj", {x}) : x});
  const Value sum = summed(n, squares);
  n.results = {
      b.cast(b.op("Sqrt", {is_integer(type) ? b.cast(sum, DataType::kDouble) : sum}), type)};
}

// Sums a dimension if, at run time, the broadcast operand was 1 long in it.
Value sum_if_stretched(OpPartitioner& n, Value gradient, int d) {
  LocalBuilder& b = n.builder();
  const int result = n.result_tensor();
  const Value is_one = b.equal(b.global_size(n.sizes(result)[d]), 1);
  const auto rows = [&](Value tensor, Size if_one, Size otherwise) {
    return b.slice(tensor, n.rank(0), d, 0, b.select(is_one, if_one, otherwise));
  };
  const Value total = b.all_reduce(b.reduce("Sum", rows(gradient, -1, 0), {d}, true),
                                   n.split(0, d).axes, Reduction::kAdd, n.bytes_across(0, d));
  return b.concat({rows(total, n.extent(result, d), 0), rows(gradient, 0, -1)}, d);
}

void broadcast_gradient(OpPartitioner& n) {
  std::vector<int64_t> certain;
  std::vector<int> possible;
  for (const GradientAxis& listed : *n.facts(1).gradient_axes) {
    const auto d = static_cast<int>(listed.axis < 0 ? listed.axis + n.rank(0) : listed.axis);
    if (listed.size.is(1)) {
      certain.push_back(d);
    } else if (n.sizes(0)[d] != n.sizes(n.result_tensor())[d]) {
      possible.push_back(d);
    }
  }
  Value gradient =
      certain.empty() ? n.operands[0] : n.builder().reduce("Sum", n.operands[0], certain, true);
  for (const int d : possible) gradient = sum_if_stretched(n, gradient, d);
  n.results = {gradient};
}

// Of the shards that hold the best value, the first wins, as the first element does in the kernel.
void arg_extremum(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const bool wants_max = n.node().is("ArgMax");
  const int d = n.dimension_in(1, 0);
  const AxisList axes = n.split(0, d).axes;
  const double bytes = n.bytes_across(0, d);
  if (const Dim size = n.sizes(0)[d]; !size.is_static() || size.is(0)) {
    n.require(b.op("Greater", {b.scalar(b.global_size(size)), b.scalar(0)}),
              fmt::format("reduction axis {} is empty", d));
  }
  Value x = n.operands[0];
  if (x.type() == DataType::kBool) x = b.cast(x, DataType::kInt32);
  if (is_floating(x.type())) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    x = b.op("SelectV2",
             {b.op("IsNan", {x}), b.number(wants_max ? -kInfinity : kInfinity, x.type()), x});
  }
  const Value own_best = b.reduce(wants_max ? "Max" : "Min", x, {d}, false);
  const Value best =
      b.all_reduce(own_best, axes, wants_max ? Reduction::kMax : Reduction::kMin, bytes);
  const Size length = n.extent(0, d);
  const Value padded = b.pad(x, n.rank(0), d, 0, b.maximum(b.subtract(1, length), 0));
  const Value place =
      b.op("AddV2", {b.op(n.node().op(), {padded, b.integer(d)}), b.scalar(n.begin(0, d))});
  const Value holds = b.op("LogicalAnd", {b.op("Equal", {own_best, best}),
                                          b.op("Greater", {b.scalar(length), b.scalar(0)})});
  const Value offer =
      b.op("SelectV2", {holds, place, b.scalar(std::numeric_limits<int64_t>::max())});
  n.results = {b.cast(b.all_reduce(offer, axes, Reduction::kMin, bytes), n.node().output().type())};
}

void top_k(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int last = n.rank(0) - 1;
  const int64_t k = n.sizes(n.result_tensor())[last].scale;
  const AxisList axes = n.split(0, last).axes;
  const double bytes = n.bytes(n.result_tensor());
  Node* own = b.node("TopKV2",
                     {n.operands[0], b.scalar(b.minimum(k, n.extent(0, last)), DataType::kInt32)});
  const Value own_places =
      b.op("AddV2", {own->output(1), b.scalar(n.begin(0, last), DataType::kInt32)});
  const Value places = b.all_gather(own_places, axes, last, bytes);
  Node* best = b.node("TopKV2", {b.all_gather(own->output(0), axes, last, bytes), b.integer(k)});
  const Value picked = b.op("GatherV2", {places, best->output(1), b.integer(last)},
                            {{"batch_dims", attr::integer(last)}});
  n.results = {best->output(0), picked};
  if (is_floating(n.operands[0].type()) && !has_static_shapes(n)) {
    // As a batch of one tensor with a NaN, or of none.
    const auto as_batch = [&](Value tensor) { return b.op("ExpandDims", {tensor, b.integer(0)}); };
    const Value shards =
        rows_if(b, has_nan(b, n.operands[0], axes), true, as_batch(n.operands[0]), last + 2);
    Node* exact = b.node("TopKV2", {b.all_gather(shards, axes, last + 1, 0), b.integer(k)});
    for (const int r : {0, 1}) {
      const Value both = b.concat({exact->output(r), as_batch(n.results[r])}, 0);
      n.results[r] = b.op("GatherV2", {both, b.integer(0), b.integer(0)});
    }
  }
  n.results[1] = b.cast(n.results[1], n.node().output(1).type());
}

// Each shard's scan starts from the total of those before it.
void cumulative(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int rank = n.rank(0);
  const int d = n.dimension_in(1, 0);
  const AxisList axes = n.split(0, d).axes;
  const bool reverse = n.node().attr("reverse").boolean();
  const auto scan_before = [&](Value x, bool backwards) {
    return b.op(n.node().op(), {x, b.integer(d)},
                {{"exclusive", attr::boolean(true)}, {"reverse", attr::boolean(backwards)}});
  };
  const Value x = n.operands[0];
  const Value total = b.slice(scan_before(b.pad(x, rank, d, 1, 0), true), rank, d, 0, 1);
  const Value starts = scan_before(b.all_gather(total, axes, d, n.bytes_across(0, d)), reverse);
  const Value start = b.slice(starts, rank, d, b.shard_index(axes), 1);
  n.operands[0] = b.concat(reverse ? std::vector{x, start} : std::vector{start, x}, d);
  n.run_kernel();
  n.results[0] = b.slice(n.results[0], rank, d, reverse ? 0 : 1, n.extent(0, d));
}

// The op has no kernel: TensorFlow rewrites it, but not inside a function.
void accumulate(OpPartitioner& n) { n.results = {n.builder().op("AddN", n.operands)}; }

}  // namespace

HandlerTable reduction_handlers() {
  return {{"mean", mean},
          {"accumulate", accumulate},
          {"euclidean_norm", euclidean_norm},
          {"broadcast_gradient", broadcast_gradient},
          {"arg_extremum", arg_extremum},
          {"top_k", top_k},
          {"cumulative", cumulative}};
}

}  // namespace graphshard
