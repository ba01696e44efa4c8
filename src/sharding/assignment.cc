#include "sharding/assignment.h"

#include <numeric>

#include "sharding/reshard_plan.h"

namespace graphshard {

uint32_t axes_in(const Assignment& assignment) {
  uint32_t axes = 0;
  for (const Split& split : assignment) axes |= split.axes.mask();
  return axes;
}

Layout as_layout(const Assignment& assignment) {
  Layout layout;
  for (int d = 0; d < std::ssize(assignment); ++d) layout.set(d, assignment[d]);
  return layout;
}

struct AssignmentChooser::Draft {
  Assignment splits;
  uint32_t used_axes = 0;
  uint64_t frozen_factors = 0;
};

// The split by `axes` that suits the tensor's own cut.
Split AssignmentChooser::split_of_factor(int tensor, const Layout::Cut& cut, AxisList axes) const {
  const int number = rule_.factor_of(tensor, cut.dimension);
  const Factor& factor = rule_.factors[number];
  // An operand that may turn out to be 1 long has no units, and the others must be cut like it.
  const auto may_be_one = [&](const DimDetail& other) {
    return other.may_broadcast && rule_.factor_of(other.tensor, other.dimension) == number &&
           (*tensors_[other.tensor].sizes)[other.dimension] != factor.size;
  };
  Dim unit = symbols_.divide(cut.split.unit, rule_.detail(tensor, cut.dimension).minor);
  if (factor.resizes || symbols_.divide(factor.size, unit).is_unknown() ||
      std::ranges::any_of(rule_.details, may_be_one))
    unit = 1;
  Split split{axes, unit};
  if (!factor.resizes && axes[0] == cut.split.axes[0]) split.owner = cut.split.owner;
  if (cut.split.parts > 1 && axes == cut.split.axes &&
      rule_.may_interleave(number, cut.split.parts) &&
      (*tensors_[tensor].sizes)[cut.dimension] == factor.size)
    split.parts = cut.split.parts;
  return split.normalized(factor.size, mesh_);
}

// Takes what it can of one tensor's layout; false if anything conflicts.
bool AssignmentChooser::merge(int tensor, Draft& draft) const {
  bool agrees = true;
  for (const auto& [d, split] : tensors_[tensor].layout->cuts()) {
    const int factor = rule_.factor_of(tensor, d);
    if (factor == kWhole) continue;
    Split& chosen = draft.splits[factor];
    // Only the tensor that is joined of equal parts can tell that they are interleaved.
    if (split.parts > 1 && chosen == split.plain() && rule_.factors[factor].parts > 1)
      chosen = split_of_factor(tensor, {d, split}, split.axes);
    if (chosen.axes.starts_with(split.axes)) continue;
    if (!split.axes.starts_with(chosen.axes) || (draft.frozen_factors >> factor & 1U) != 0) {
      agrees = false;
      continue;
    }
    int count = chosen.axes.size();
    while (count < split.axes.size() && (draft.used_axes >> split.axes[count] & 1U) == 0) ++count;
    agrees &= count == split.axes.size();
    if (count == chosen.axes.size()) continue;
    chosen = split_of_factor(tensor, {d, split}, split.axes.first(count));
    draft.used_axes |= chosen.axes.mask();
  }
  return agrees;
}

AssignmentChooser::Draft AssignmentChooser::fixed_part() const {
  Draft draft{Assignment(rule_.factors.size())};
  for (int t = 0; t < std::ssize(tensors_); ++t) {
    if (tensors_[t].is_fixed) merge(t, draft);
  }
  // Only now, so that a fused update of a replicated weight follows its split slots.
  for (int t = 0; t < std::ssize(tensors_); ++t) {
    if (!tensors_[t].is_fixed) continue;
    for (const int8_t factor : rule_.tensors[t]) {
      if (factor != kWhole) draft.frozen_factors |= uint64_t{1} << factor;
    }
  }
  return draft;
}

std::optional<Assignment> AssignmentChooser::agreed() const {
  Draft draft = fixed_part();
  for (int t = 0; t < std::ssize(tensors_); ++t) {
    if (!merge(t, draft)) return std::nullopt;
  }
  return draft.splits;
}

Assignment AssignmentChooser::cheapest() const {
  Draft fitting = fixed_part();
  bool operands_fit = true;
  // The gradient of a split table can be far larger than the rows that it is made of.
  const bool result_counts = rule_.handler == "unsorted_segments";
  for (int t = 0; t < std::ssize(tensors_); ++t)
    operands_fit &= merge(t, fitting) || (t >= num_operands_ && !result_counts);
  if (operands_fit) return fitting.splits;

  // Each tensor in turn has its way, and the others, largest first, get what is left.
  absl::InlinedVector<int, 8> by_size(tensors_.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](int t) { return bytes_of(t); });
  constexpr size_t kMostLeaders = 8;
  Assignment best;
  double least = 0;
  for (const int leader : std::span(by_size).first(std::min(by_size.size(), kMostLeaders))) {
    Draft draft = fixed_part();
    merge(leader, draft);
    for (const int t : by_size) merge(t, draft);
    const double price = cost(draft.splits);
    if (best.empty() || price < least) {
      best = draft.splits;
      least = price;
    }
  }
  return best;
}

Assignment AssignmentChooser::fitted(Assignment axes) const {
  for (int t = static_cast<int>(tensors_.size()); t-- > 0;) {
    for (const Layout::Cut& cut : tensors_[t].layout->cuts()) {
      const int factor = rule_.factor_of(t, cut.dimension);
      if (factor != kWhole && !axes[factor].is_replicated() &&
          axes[factor].axes[0] == cut.split.axes[0])
        axes[factor] = split_of_factor(t, cut, axes[factor].axes);
    }
  }
  return axes;
}

Layout layout_under(const Assignment& assignment, const Rule& rule, int tensor, const Dims& sizes,
                    bool is_reduced, const Mesh& mesh, Symbols& symbols) {
  Layout layout;
  const Rule::DimFactors& factors = rule.tensors[tensor];
  for (int d = 0; d < std::ssize(factors) && d < std::ssize(sizes); ++d) {
    if (factors[d] == kWhole || assignment[factors[d]].is_replicated()) continue;
    Split split = assignment[factors[d]];
    const bool has_other_size = sizes[d] != rule.factors[factors[d]].size;
    const bool may_be_one = rule.detail(tensor, d).may_broadcast && has_other_size;
    split.unit = may_be_one ? Dim(1) : symbols.multiply(split.unit, rule.detail(tensor, d).minor);
    if (has_other_size && rule.factors[factors[d]].parts > 1) split.parts = 1;
    layout.set(d, split.normalized(sizes[d], mesh));
  }
  if (!is_reduced) return layout;
  for (int factor = 0; factor < std::ssize(assignment); ++factor) {
    const Reduction reduction = rule.factors[factor].reduction;
    if (assignment[factor].is_replicated() || reduction == Reduction::kNone) continue;
    if (rule.dimension_of(tensor, factor) >= 0) continue;
    layout.set_partial(layout.partial_axes() | assignment[factor].axes.mask(), reduction);
  }
  return layout;
}

Layout AssignmentChooser::layout_of(int tensor, const Assignment& assignment) const {
  return layout_under(assignment, rule_, tensor, *tensors_[tensor].sizes,
                      tensor >= num_operands_ && !tensors_[tensor].is_fixed, mesh_, symbols_);
}

double AssignmentChooser::bytes_of(int tensor) const {
  return tensors_[tensor].element_bytes * symbols_.estimate_elements(*tensors_[tensor].sizes);
}

// In bytes sent by one device.
double AssignmentChooser::cost(const Assignment& assignment) const {
  constexpr double kBytesPerOperation = 0.02;
  double work = kBytesPerOperation;
  for (size_t factor = 0; factor < assignment.size(); ++factor) {
    work *=
        symbols_.estimate(rule_.factors[factor].size) / mesh_.num_shards(assignment[factor].axes);
  }
  double traffic = 0;
  for (int t = 0; t < std::ssize(tensors_); ++t) {
    const Layout& given = *tensors_[t].layout;
    const Layout needed = layout_of(t, assignment);
    const Dims& sizes = *tensors_[t].sizes;
    // A result that nothing asks a layout of can stay as it comes, once it is summed.
    const Layout wanted =
        t >= num_operands_ && given.is_replicated() ? needed.without_partial() : given;
    traffic += bytes_of(t) * (t < num_operands_ ? reshard_traffic(sizes, given, needed, mesh_)
                                                : reshard_traffic(sizes, needed, wanted, mesh_));
  }
  return traffic + work;
}

const Layout* LayoutPool::replicated() {
  static const Layout kReplicatedLayout;
  return &kReplicatedLayout;
}

const Layout* LayoutPool::intern(const Layout& layout) {
  if (layout.is_replicated()) return replicated();
  layouts_.start_key(layout.partial_axes(), layout.reduction());
  for (const auto& [dimension, split] : layout.cuts())
    layouts_.add_to_key(dimension, split.axes.key(), split.unit.scale, split.unit.product,
                        split.parts, split.owner);
  const Layout* known = layouts_.find();
  return known != nullptr ? known : &layouts_.remember(layout);
}

const Assignment* LayoutPool::intern(const Assignment& assignment) {
  assignments_.start_key();
  for (const Split& split : assignment)
    assignments_.add_to_key(split.axes.key(), split.unit.scale, split.unit.product, split.parts,
                            split.owner);
  const Assignment* known = assignments_.find();
  return known != nullptr ? known : &assignments_.remember(assignment);
}

const Choices::Choice& Choices::choose(const Rule& rule, std::span<const LaidOutTensor> tensors,
                                       int num_operands, bool must_agree) {
  choices_.start_key(&rule, 2 * num_operands + (must_agree ? 1 : 0));
  for (const LaidOutTensor& tensor : tensors) {
    choices_.add_to_key(tensor.sizes, tensor.layout,
                        2 * tensor.element_bytes + (tensor.is_fixed ? 1 : 0));
  }
  if (const Choice* known = choices_.find()) return *known;
  const AssignmentChooser chooser(rule, tensors, num_operands, mesh_, symbols_);
  Choice choice{must_agree ? chooser.agreed() : chooser.cheapest()};
  for (int t = 0; t < std::ssize(tensors) && choice.assignment; ++t)
    choice.layouts.push_back(pool_.intern(chooser.layout_of(t, *choice.assignment)));
  return choices_.remember(std::move(choice));
}

}  // namespace graphshard
