#include "ops/op_context.h"

#include "ops/kernels.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr size_t kMostFactors = 64;

}  // namespace

OpContext::OpContext(const NodeQuery& query)
    : node_(query.node),
      operands_(query.operands),
      results_(query.results),
      symbols_(query.symbols),
      containers_(query.containers) {
  rule_.tensors.resize(operands_.size() + results_.size());
}

const Facts& OpContext::facts(int operand) const {
  if (operand < 0 || operand >= num_operands()) fail_at(node_, "input {} is missing", operand);
  return *operands_[operand];
}

const Dims& OpContext::dims(int operand) const {
  if (!facts(operand).has_rank) throw NoRule{"an operand's rank is unknown"};
  return facts(operand).dims;
}

std::vector<int64_t> OpContext::integers(int operand) const {
  std::optional<std::vector<int64_t>> values = facts(operand).constant();
  if (!values) throw NoRule{"an axis or a size is known only at run time"};
  return std::move(*values);
}

int64_t OpContext::integer(int operand) const {
  const std::vector<int64_t> values = integers(operand);
  if (values.size() != 1) fail_at(node_, "input {} must be one number", operand);
  return values[0];
}

Dims OpContext::elements(int operand) const {
  const Facts& vector = facts(operand);
  if (vector.has_contents) return vector.elements();
  const Dims& sizes = dims(operand);
  if (sizes.size() != 1 || !sizes[0].is_static() || sizes[0].scale > int64_t{kMostFactors}) {
    throw NoRule{"the result's rank is known only at run time"};
  }
  return vector.elements();
}

Dim OpContext::scalar(int operand) const {
  const Facts& value = facts(operand);
  return value.has_contents && value.contents.size() == 1 ? value.contents[0] : Dim::unknown();
}

int OpContext::axis(int64_t index, size_t rank) const {
  const auto count = static_cast<int64_t>(rank);
  if (index < -count || index >= count) {
    fail_at(node_, "axis {} is out of range for {} dimension(s)", index, rank);
  }
  return static_cast<int>(index < 0 ? index + count : index);
}

std::vector<bool> OpContext::axis_flags(const std::vector<int64_t>& listed, size_t rank) const {
  std::vector<bool> flags(rank);
  for (const int64_t index : listed) flags[axis(index, rank)] = true;
  return flags;
}

void OpContext::require_rank(int operand, int least, int most) const {
  if (rank(operand) < least || rank(operand) > most) fail_on_shapes();
}

void OpContext::fail_on_shapes() const {
  std::vector<std::string> shapes;
  for (int i = 0; i < num_operands(); ++i) {
    shapes.push_back(fmt::format("'{}' is {}", node_.input(i).node->origin().node,
                                 operands_[i]->static_shape().to_string()));
  }
  fail_at(node_, "the shapes of its inputs do not fit: {}", join(shapes, ", "));
}

Axis OpContext::free(Dim size) {
  if (size.scale < 0) size = Dim::unknown();
  if (size.is(1) || rule_.factors.size() == kMostFactors) return whole(size);
  rule_.factors.push_back({size});
  return {static_cast<int>(rule_.factors.size()) - 1, size};
}

Axes OpContext::free(const Dims& sizes) {
  Axes axes;
  for (const Dim size : sizes) axes.push_back(free(size));
  return axes;
}

Axes OpContext::whole(const Dims& sizes) {
  Axes axes;
  for (const Dim size : sizes) axes.push_back(whole(size));
  return axes;
}

Axis OpContext::resized(Axis axis, Dim size) {
  factor(axis).resizes = true;
  needs_code(axis);
  return {axis.factor, size};
}

Axis OpContext::times(Axis axis, Dim minor) const {
  const Dim size = symbols_.multiply(axis.size, minor);
  if (size.is_unknown() || minor.is(0)) return whole(size);
  return {axis.factor, size, symbols_.multiply(axis.minor, minor)};
}

void OpContext::keep_whole(Axis axis) {
  if (axis.factor != kWhole) kept_whole_ |= uint64_t{1} << axis.factor;
}

void OpContext::keep_whole(const Axes& axes) {
  for (const Axis& axis : axes) keep_whole(axis);
}

void OpContext::set_factor(int tensor, int dimension, Axis axis) {
  if (axis.factor == kWhole) return;
  Rule::DimFactors& factors = rule_.tensors[tensor];
  // One mesh axis cannot split two dimensions of a tensor, as a diagonal would need.
  if (rule_.dimension_of(tensor, axis.factor) >= 0) keep_whole(axis);
  if (factors.size() <= static_cast<size_t>(dimension)) factors.resize(dimension + 1, kWhole);
  factors[dimension] = static_cast<int8_t>(axis.factor);
  if (!axis.minor.is(1)) rule_.details.push_back({tensor, dimension, axis.minor});
}

void OpContext::set_factors(int tensor, const Axes& axes) {
  for (int d = 0; d < std::ssize(axes); ++d) set_factor(tensor, d, axes[d]);
}

void OpContext::bind_dimension(int operand, int dimension, Dim size, Axis axis) {
  if (size != axis.size) {
    if (size.is_static() && axis.size.is_static()) fail_on_shapes();
    equate(size, axis.size);
    // Code that resizes a dimension works from its sizes, so it cannot leave them to the run.
    if (axis.factor != kWhole && factor(axis).resizes && !axis.size.is_unknown() &&
        symbols_.resolve(size) != symbols_.resolve(axis.size))
      keep_whole(axis);
  }
  set_factor(operand, dimension, axis);
}

Axes OpContext::operand(int operand) {
  Axes axes = free(dims(operand));
  set_factors(operand, axes);
  return axes;
}

void OpContext::bind(int operand, const Axes& axes) {
  if (dims(operand).size() != axes.size()) fail_on_shapes();
  bind_trailing(operand, axes);
}

void OpContext::bind_trailing(int operand, const Axes& axes) {
  const Dims& sizes = dims(operand);
  if (sizes.size() < axes.size()) fail_on_shapes();
  const size_t first = sizes.size() - axes.size();
  for (size_t d = first; d < sizes.size(); ++d) {
    bind_dimension(operand, static_cast<int>(d), sizes[d], axes[d - first]);
  }
}

// The size that `a` and `b` broadcast to; unknown if that is decided at run time.
Dim OpContext::broadcast_size(Dim a, Dim b) {
  if (a == b || b.is(1)) return a;
  if (a.is(1)) return b;
  if (a.is_static() && b.is_static()) fail_on_shapes();
  if (a.is_unknown() || b.is_unknown())
    return a.is_static() ? a : b.is_static() ? b : Dim::unknown();
  const auto is_never_one = [](Dim size) { return size.scale != 1; };
  if (is_never_one(a) && is_never_one(b)) equate(a, b);
  const auto covers = [&](Dim wide, Dim narrow) {
    const std::optional<uint32_t> id = symbols_.sole_symbol(wide);
    return id && is_one_of(narrow, symbols_.at(*id).covers);
  };
  if (is_never_one(a) || covers(a, b)) return a;
  return is_never_one(b) || covers(b, a) ? b : Dim::unknown();
}

void OpContext::stretch_dimension(int operand, int dimension, Axis axis) {
  const Dim size = dims(operand)[dimension];
  if (size.is(1)) return;
  if (size == axis.size || size.scale != 1) return bind_dimension(operand, dimension, size, axis);
  set_factor(operand, dimension, axis);
  rule_.details.push_back({.tensor = operand, .dimension = dimension, .may_broadcast = true});
}

Axes OpContext::broadcast(std::span<const int> operands, std::span<const int> trailing) {
  const auto leading = [&](size_t i) {
    const int count = rank(operands[i]) - (trailing.empty() ? 0 : trailing[i]);
    if (count < 0) fail_on_shapes();
    return static_cast<size_t>(count);
  };
  Dims sizes;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (leading(i) > sizes.size()) sizes.insert(sizes.begin(), leading(i) - sizes.size(), 1);
    for (size_t d = 0; d < leading(i); ++d) {
      Dim& size = sizes[sizes.size() - leading(i) + d];
      size = broadcast_size(size, dims(operands[i])[d]);
    }
  }
  Axes axes = free(sizes);
  for (size_t i = 0; i < operands.size(); ++i) {
    for (size_t d = 0; d < leading(i); ++d) {
      stretch_dimension(operands[i], static_cast<int>(d), axes[axes.size() - leading(i) + d]);
    }
  }
  return axes;
}

void OpContext::bind_stretched(int operand, const Axes& axes) {
  const size_t count = dims(operand).size();
  if (count > axes.size()) fail_on_shapes();
  for (size_t d = 0; d < count; ++d) {
    stretch_dimension(operand, static_cast<int>(d), axes[axes.size() - count + d]);
  }
}

void OpContext::shape_operand(int operand, const Axes& axes, bool is_hint) {
  ShapeOperand shape{operand, {}, is_hint};
  for (const Axis& axis : axes) {
    // A size that is fed with an unknown rank cannot be made a shard's.
    if (!is_hint && !facts(operand).has_static_shape()) keep_whole(axis);
    shape.elements.push_back({axis.factor, axis.size, axis.minor});
  }
  rule_.shape_operands.push_back(std::move(shape));
}

void OpContext::result(int result, const Axes& axes) {
  if (result >= num_results()) return;  // Versions of one op may share a description.
  results_[result].has_rank = true;
  results_[result].dims = sizes_of(axes);
  set_factors(num_operands() + result, axes);
}

int OpContext::container(int operand) {
  if (!facts(operand).is_handle()) throw NoRule{"what its handle holds is unknown"};
  handles_taken_.push_back(operand);
  return facts(operand).container;
}

Axes OpContext::held(int operand) {
  const Facts element = containers_.read(container(operand));
  if (!element.has_rank) throw NoRule{"the rank of what its handle holds is unknown"};
  Axes axes = free(element.dims);
  bind_held(operand, axes);
  return axes;
}

void OpContext::bind_held(int operand, const Axes& axes) {
  container(operand);
  rule_.handles.push_back(operand);
  set_factors(operand, axes);
}

void OpContext::result_handle(int result, int container, const Axes& held) {
  results_[result].has_rank = true;
  results_[result].container = container;
  if (!held.empty()) rule_.handles.push_back(num_operands() + result);
  set_factors(num_operands() + result, held);
}

// A result that lacks a factor, and is not reduced over it, would differ from shard to shard.
bool OpContext::can_split(int factor) const {
  if ((kept_whole_ >> factor & 1U) != 0) return false;
  const Factor& facts = rule_.factors[factor];
  if (facts.reduction != Reduction::kNone || facts.needs_code) return true;
  const auto runs_along = [&](int tensor) { return rule_.dimension_of(tensor, factor) >= 0; };
  if (writes_through_handle_ && std::ranges::any_of(handles_taken_, runs_along)) return true;
  bool is_in_a_result = false;
  for (int r = 0; r < num_results(); ++r) {
    if (!runs_along(num_operands() + r) && !results_[r].is_handle()) return false;
    is_in_a_result |= runs_along(num_operands() + r);
  }
  return is_in_a_result;
}

Rule OpContext::finish() {
  for (int t = 0; t < std::ssize(rule_.tensors); ++t) {
    const Value tensor = tensor_of(node_, t);
    if (rule_.tensors[t].empty() || rule_.holds_elements(t) || can_be_cut(tensor.type())) continue;
    for (const int8_t factor : rule_.tensors[t]) keep_whole(Axis{factor});
  }
  for (int factor = 0; factor < static_cast<int>(rule_.factors.size()); ++factor) {
    if (!can_split(factor)) rule_.forbid_split(factor);
  }
  return std::move(rule_);
}

Dims sizes_of(const Axes& axes) {
  Dims sizes;
  for (const Axis& axis : axes) sizes.push_back(axis.size);
  return sizes;
}

Axes joined(Axes first, const Axes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Axes part(const Axes& axes, size_t begin, size_t end) {
  end = std::min(end, axes.size());
  return {axes.begin() + std::min(begin, end), axes.begin() + end};
}

}  // namespace graphshard
