#include "spmd/local_builder.h"

#include "ops/kernels.h"

namespace graphshard {
namespace {

// These have no kernel for Fill or PadV2.
bool is_float8(DataType type) {
  constexpr DataType kFloat8E5m2{24};
  constexpr DataType kFloat8E4m3fn{25};
  return type == kFloat8E5m2 || type == kFloat8E4m3fn;
}

}  // namespace

void LocalBuilder::work_for(const Node& node) {
  set_scope(node.name());
  set_origin(node.origin());
}

void LocalBuilder::state_shape(Value local, const Dims& sizes, const Layout& layout) {
  constexpr double kLargestSize = 1e18;
  const auto [entry, is_new] = program_.shapes.try_emplace(local);
  for (int d = 0; is_new && d < std::ssize(sizes); ++d) {
    const Split split = layout.at(d);
    double size = symbols_.estimate(sizes[d]);
    if (!split.is_replicated())
      size *= largest_share(size, symbols_.estimate(split.unit), mesh().num_shards(split.axes));
    entry->second.push_back(std::llround(std::min(size, kLargestSize)));
  }
}

Size LocalBuilder::add(Size a, Size b) {
  if (a.is_static() && b.is_static()) return a.number + b.number;
  return a.is(0) ? b : b.is(0) ? a : arithmetic("AddV2", a, b);
}

Size LocalBuilder::subtract(Size a, Size b) {
  if (a.is_static() && b.is_static()) return a.number - b.number;
  return b.is(0) ? a : arithmetic("Sub", a, b);
}

Size LocalBuilder::multiply(Size a, Size b) {
  if (a.is_static() && b.is_static()) return a.number * b.number;
  return a.is(1) ? b : b.is(1) ? a : arithmetic("Mul", a, b);
}

Size LocalBuilder::floor_divide(Size a, Size b) {
  if (a.is_static() && b.is_static()) return a.number / b.number;
  return b.is(1) ? a : arithmetic("FloorDiv", a, b);
}

Size LocalBuilder::maximum(Size a, Size b) {
  return a.is_static() && b.is_static() ? std::max(a.number, b.number)
                                        : arithmetic("Maximum", a, b);
}

Size LocalBuilder::minimum(Size a, Size b) {
  return a.is_static() && b.is_static() ? std::min(a.number, b.number)
                                        : arithmetic("Minimum", a, b);
}

Size LocalBuilder::select(Value condition, Size if_true, Size if_false) {
  return Size(op("SelectV2", {condition, scalar(if_true), scalar(if_false)}));
}

Value LocalBuilder::scalar(Size size, DataType type) {
  if (size.is_static()) {
    return is_integer(type) ? integer(size.number, type)
                            : number(static_cast<double>(size.number), type);
  }
  if (size.value.type() == type) return size.value;
  Value& converted = casts_[{size.value, type}];
  if (!converted) converted = cast(size.value, type);
  return converted;
}

Value LocalBuilder::vector(const std::vector<Size>& sizes, DataType type) {
  if (std::ranges::all_of(sizes, &Size::is_static))
    return integers(mapped(sizes, &Size::number), type);
  return op("Pack", mapped(sizes, [&](Size size) { return scalar(size, type); }));
}

Size LocalBuilder::element(Value vector, int position) {
  return Size(cast(op("GatherV2", {vector, integer(position), integer(0)}), DataType::kInt64));
}

Size LocalBuilder::shard_index(AxisList axes) {
  if (axes.empty()) return 0;
  Value& index = indices_[axes.key()];
  if (!index) {
    index = op(kShardIndexOp, {},
               {{"axes", attr::integers(axes.to_vector())}, {"T", attr::type(DataType::kInt64)}});
  }
  return Size(index);
}

Size LocalBuilder::per_shard(AxisList axes, const std::vector<int64_t>& values) {
  if (std::ranges::count(values, values[0]) == std::ssize(values)) return values[0];
  return Size(
      op("GatherV2", {integers(values, DataType::kInt64), shard_index(axes).value, integer(0)}));
}

Size LocalBuilder::global_size(Dim size) {
  if (size.is_static()) return size.scale;
  if (const auto known = sizes_.find(size); known != sizes_.end()) return known->second;
  Size product = size.scale;
  for (const uint32_t symbol : Symbols::Product(symbols_.symbols_in(size))) {
    product = multiply(product, Size(source_(symbol)));
  }
  return sizes_[size] = product;
}

Size LocalBuilder::bound(Size size, Split split, Size shard) {
  const int shards = mesh().num_shards(split.axes.after(split.is_owned() ? 1 : 0));
  if (split.is_owned())
    shard = minimum(maximum(subtract(shard, int64_t{split.owner} * shards), 0), shards);
  const Size unit = global_size(split.unit);
  const Size units = floor_divide(size, split.unit.is_static() ? unit : maximum(unit, 1));
  return multiply(floor_divide(add(multiply(units, shard), shards - 1), shards), unit);
}

Size LocalBuilder::begin(Dim size, Split split) {
  if (split.is_replicated()) return 0;
  const std::tuple key(size, split.axes.key(), split.unit, split.owner, false);
  if (const auto known = bounds_.find(key); known != bounds_.end()) return known->second;
  const Size index = shard_index(split.axes);
  const Size length = size.is_static() ? extent(size, split) : index;
  const Size first =
      length.is_static() ? multiply(index, length) : bound(global_size(size), split, index);
  return bounds_[key] = first;
}

Size LocalBuilder::extent(Dim size, Split split) {
  if (split.is_replicated()) return global_size(size);
  const int shards = mesh().num_shards(split.axes);
  if (size.is_static() && split.unit.is(1) && size.scale % shards == 0) return size.scale / shards;
  const std::tuple key(size, split.axes.key(), split.unit, split.owner, true);
  if (const auto known = bounds_.find(key); known != bounds_.end()) return known->second;
  const Size length = extent_of(global_size(size), split);
  return bounds_[key] = length;
}

Size LocalBuilder::extent_of(Size size, Split split) {
  const Size index = shard_index(split.axes);
  const Size end = bound(size, split, add(index, 1));
  return subtract(end, bound(size, split, index));
}

Value LocalBuilder::piece_sizes(Dim size, Split fine, int coarse_axes) {
  const int count = mesh().num_shards(fine.axes.after(coarse_axes));
  const int shards = mesh().num_shards(fine.axes);
  if (size.is_static() && fine.unit.is(1) && size.scale % shards == 0) {
    return integers(std::vector<int64_t>(count, size.scale / shards), DataType::kInt64);
  }
  const Size first = multiply(shard_index(fine.axes.first(coarse_axes)), count);
  const Size places(op("Range", {scalar(first), scalar(add(first, count)), scalar(1)}));
  const Size total = global_size(size);
  const Size ends = bound(total, fine, add(places, 1));
  return subtract(ends, bound(total, fine, places)).value;
}

Value LocalBuilder::shape_of(Value tensor, DataType type) {
  return op("Shape", {tensor}, {{"out_type", attr::type(type)}});
}

Value LocalBuilder::ensure_shape(Value tensor, const Dims& sizes) {
  return op("EnsureShape", {tensor}, {{"shape", attr::shape(Facts::of(sizes).static_shape())}});
}

Value LocalBuilder::slice(Value tensor, int rank, int dimension, Size begin, Size length) {
  if (begin.is(0) && length.is(-1)) return tensor;
  std::vector<Size> begins(rank, 0);
  std::vector<Size> lengths(rank, -1);
  begins[dimension] = begin;
  lengths[dimension] = length;
  return slice(tensor, begins, lengths);
}

Value LocalBuilder::slice(Value tensor, const std::vector<Size>& begins,
                          const std::vector<Size>& lengths) {
  if (std::ssize(begins) <= kHighestSlicedRank)
    return op("Slice", {tensor, vector(begins), vector(lengths)});
  // GatherV2 takes any rank.
  for (int d = 0; d < std::ssize(begins); ++d) {
    if (begins[d].is(0) && lengths[d].is(-1)) continue;
    Size end = lengths[d].is(-1) ? local_size(tensor, d) : add(begins[d], lengths[d]);
    if (!lengths[d].is_static()) end = select(equal(lengths[d], -1), local_size(tensor, d), end);
    const Value places = op("Range", {scalar(begins[d]), scalar(end), scalar(1)});
    tensor = op("GatherV2", {tensor, places, integer(d)});
  }
  return tensor;
}

Value LocalBuilder::pad(Value tensor, int rank, int dimension, Size before, Size after) {
  if (before.is(0) && after.is(0)) return tensor;
  if (rank > kHighestSlicedRank || is_float8(tensor.type())) {
    const Value shape = shape_of(tensor);
    const Value is_padded =
        op("Equal", {op("Range", {integer(0), integer(rank), integer(1)}), integer(dimension)});
    const auto margin = [&](Size length) {
      return zeros(op("SelectV2", {is_padded, scalar(length), shape}), tensor.type());
    };
    return concat({margin(before), tensor, margin(after)}, dimension);
  }
  std::vector<Size> amounts(2 * static_cast<size_t>(rank), 0);
  amounts[2 * static_cast<size_t>(dimension)] = before;
  amounts[2 * static_cast<size_t>(dimension) + 1] = after;
  const Value paddings = op("Reshape", {vector(amounts, DataType::kInt32), integers({rank, 2})});
  // With oneDNN, TensorFlow merges any Pad into a Conv2D after it, as if it padded the image's
  // space.
  return op("PadV2", {tensor, paddings, constant(encode_reals(tensor.type(), {}, {}))});
}

Value LocalBuilder::with_trailing(Value tensor, int count) {
  for (int i = 0; i < count; ++i) tensor = op("ExpandDims", {tensor, integer(-1)});
  return tensor;
}

Value LocalBuilder::zeros(Value shape, DataType type) {
  if (is_float8(type)) return cast(zeros(shape, DataType::kFloat), type);
  return op("Fill", {shape, constant(encode_reals(type, {}, {}))});
}

Value LocalBuilder::concat(std::vector<Value> tensors, int dimension) {
  if (tensors.size() == 1) return tensors[0];
  tensors.push_back(integer(dimension));
  return op("ConcatV2", tensors);
}

Value LocalBuilder::reduce(std::string_view name, Value tensor,
                           const std::vector<int64_t>& dimensions, bool keep_dims) {
  return op(name, {tensor, integers(dimensions)}, {{"keep_dims", attr::boolean(keep_dims)}});
}

Value LocalBuilder::select_elements(Value condition, Value if_true, Value if_false, int rank) {
  constexpr int kHighestSelectedRank = 8;
  std::vector<Value> operands = {condition, if_true, if_false};
  if (rank <= kHighestSelectedRank) return op("SelectV2", operands);
  Value shape = integers({}, DataType::kInt64);
  for (const Value operand : operands) shape = op("BroadcastArgs", {shape, shape_of(operand)});
  for (Value& operand : operands) operand = flatten(op("BroadcastTo", {operand, shape}));
  return op("Reshape", {op("SelectV2", operands), shape});
}

Value LocalBuilder::hide_shape(Value tensor) {
  return op("PlaceholderWithDefault", {tensor}, {{"shape", attr::shape({})}});
}

// Assert prints its operands one after the other, so the message is cut where the numbers go.
Node* LocalBuilder::require(Value holds, std::string_view message,
                            const std::vector<Size>& numbers) {
  std::vector<Value> operands = {holds};
  for (const Size& number : numbers) {
    const size_t place = std::min(message.find(" %s"), message.size());
    operands.insert(operands.end(), {string(message.substr(0, place)), scalar(number)});
    message.remove_prefix(std::min(place + std::size(" %s"), message.size()));
  }
  if (!message.empty()) operands.push_back(string(message));
  return node("Assert", operands);
}

Value LocalBuilder::checked(Value tensor, std::span<Node* const> checks) {
  if (checks.empty()) return tensor;
  const Value same = op("Identity", {tensor});
  for (Node* check : checks) same.node->add_control(check);
  return same;
}

Value LocalBuilder::collective(std::string_view name, const std::vector<Value>& inputs,
                               AxisList axes, double bytes, NewAttrs attrs) {
  constexpr double kLargestAttr = 1e18;
  attrs.push_back({"axes", attr::integers(axes.to_vector())});
  attrs.push_back({kBytesAttr, attr::integer(static_cast<int64_t>(std::min(bytes, kLargestAttr)))});
  return op(name, inputs, attrs);
}

Value LocalBuilder::all_reduce(Value tensor, AxisList axes, Reduction reduction, double bytes) {
  if (axes.empty()) return tensor;
  return collective(kAllReduceOp, {tensor}, AxisList::of_mask(axes.mask()), bytes,
                    {{"reduction", attr::integer(static_cast<int>(reduction))}});
}

Value LocalBuilder::all_gather(Value tensor, AxisList axes, int dimension, double bytes) {
  return collective(kAllGatherOp, {tensor}, axes, bytes, {{"dimension", attr::integer(dimension)}});
}

Value LocalBuilder::once(std::string_view name, const std::vector<Value>& inputs,
                         const NewAttrs& attrs) {
  return once(op(name, inputs, attrs));
}

Value LocalBuilder::once(Value made) {
  made.node->set_attr(kOnceAttr, attr::boolean(true));
  return made;
}

}  // namespace graphshard
