#include "backend/tensorflow/size_builder.h"

#include "backend/tensorflow/replica_group.h"

namespace graphshard {

bool Sizes::are_all(int64_t number) const {
  return is_known() && std::ranges::count(known, number) == std::ssize(known);
}

Sizes SizeBuilder::apply(std::string_view op, const Sizes& a, const Sizes& b,
                         const std::function<int64_t(int64_t, int64_t)>& fold) {
  if (!a.is_known() || !b.is_known()) return Sizes(host_.op(op, {as_int64(a), as_int64(b)}));
  std::vector<int64_t> results(std::max(a.known.size(), b.known.size()));
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = fold(a.known[i % a.known.size()], b.known[i % b.known.size()]);
  return Sizes(std::move(results));
}

Sizes SizeBuilder::reduce(std::string_view op, const Sizes& sizes) {
  return Sizes(
      host_.op(op, {as_int64(sizes), host_.integer(0)}, {{"keep_dims", attr::boolean(true)}}));
}

Sizes SizeBuilder::largest(const Sizes& sizes) {
  return sizes.is_known() ? Sizes{std::ranges::max(sizes.known)} : reduce("Max", sizes);
}

Sizes SizeBuilder::product(const Sizes& sizes) {
  if (!sizes.is_known()) return reduce("Prod", sizes);
  return {std::reduce(sizes.known.begin(), sizes.known.end(), int64_t{1}, std::multiplies())};
}

Sizes SizeBuilder::part(const Sizes& sizes, int64_t begin, int64_t count, int64_t stride) {
  const int64_t end = begin + count * stride;
  if (count == 0) return {};
  if (!sizes.is_known()) {
    return Sizes(host_.op("StridedSlice", {as_int64(sizes), host_.integers({begin}),
                                           host_.integers({end}), host_.integers({stride})}));
  }
  Sizes picked;
  for (int64_t i = begin; i < std::min(end, std::ssize(sizes.known)); i += stride)
    picked.known.push_back(sizes.known[i]);
  return picked;
}

Sizes SizeBuilder::with(const Sizes& sizes, int64_t index, const Sizes& replacement) {
  constexpr int64_t kHighestRank = 254;
  return join({part(sizes, 0, index), replacement, part(sizes, index + 1, kHighestRank)});
}

Sizes SizeBuilder::join(const std::vector<Sizes>& parts) {
  if (!std::ranges::all_of(parts, &Sizes::is_known))
    return Sizes(concatenate(host_, mapped(parts, [&](const Sizes& p) { return as_int64(p); }), 0));
  Sizes all;
  for (const Sizes& each : parts)
    all.known.insert(all.known.end(), each.known.begin(), each.known.end());
  return all;
}

Sizes SizeBuilder::interleave(const Sizes& a, const Sizes& b) {
  if (!a.is_known() || !b.is_known()) {
    const Value pairs = host_.op("Pack", {as_int64(a), as_int64(b)}, {{"axis", attr::integer(1)}});
    return Sizes(host_.op("Reshape", {pairs, host_.integers({-1})}));
  }
  Sizes all;
  for (size_t i = 0; i < a.known.size(); ++i)
    all.known.insert(all.known.end(), {a.known[i], b.known[i]});
  return all;
}

Value SizeBuilder::as_int64(const Sizes& sizes) {
  return sizes.is_known() ? host_.integers(sizes.known, DataType::kInt64)
                          : host_.cast(sizes.computed, DataType::kInt64);
}

// A GPU keeps int32 constants in its host's memory.
Value SizeBuilder::as_int32(const Sizes& sizes) {
  if (!sizes.is_known()) return host_.cast(sizes.computed, DataType::kInt32);
  Value& constant = constants_[sizes.known];
  if (!constant) constant = device_.integers(sizes.known);
  return constant;
}

Value SizeBuilder::as_operand(const Sizes& sizes) {
  if (!sizes.is_known()) return sizes.computed;
  const auto is_large = [](int64_t size) { return size > INT32_MAX; };
  return std::ranges::any_of(sizes.known, is_large) ? as_int64(sizes) : as_int32(sizes);
}

Sizes SizeBuilder::length_of(Value tensor) {
  const Value length = device_.op("Size", {tensor}, {{"out_type", attr::type(DataType::kInt64)}});
  return Sizes(host_.op("Pack", {length}));
}

Value SizeBuilder::reshape(Value tensor, const Sizes& shape) {
  return device_.op("Reshape", {tensor, as_operand(shape)});
}

// On GPUs, Fill takes only an int32 shape.
Value SizeBuilder::zeros(const Sizes& shape, DataType type) {
  return device_.op("Fill", {as_int32(shape), device_.number(0, type)});
}

std::vector<Value> SizeBuilder::split(Value tensor, int64_t dimension, const Sizes& sizes,
                                      size_t count) {
  if (tensor.type() != DataType::kInt64)
    return cut(device_, tensor, as_operand(sizes), dimension, count);
  // GPUs split no int64s, but doubles of the same bits.
  const auto bitcast = [&](Value value, DataType type) { return device_.bitcast(value, type); };
  return mapped(split(bitcast(tensor, DataType::kDouble), dimension, sizes, count),
                [&](Value piece) { return bitcast(piece, DataType::kInt64); });
}

}  // namespace graphshard
