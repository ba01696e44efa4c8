#include "sharding/layout.h"

#include <bit>
#include <cmath>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {

Split Split::normalized(Dim size, const Mesh& mesh) const {
  if (is_replicated()) return {};
  if (is_owned() && !size.is_static()) return {.axes = axes, .owner = owner};
  if (parts > 1 && size.is_static() && size.scale % (int64_t{parts} * mesh.num_shards(axes)) == 0)
    return {.axes = axes, .parts = parts};
  if (unit.is(1) || unit.is_unknown() || unit.scale < 1) return {axes};
  const bool is_even = size.product == unit.product && size.scale % unit.scale == 0 &&
                       size.scale / unit.scale % mesh.num_shards(axes) == 0;
  return is_even ? Split{axes} : plain();
}

bool Split::may_be_shorter(Dim size, int64_t least, const Mesh& mesh) const {
  if (is_replicated() || least <= 0) return false;
  if (!size.is_static() || !unit.is_static()) return true;
  return size.scale / unit.scale / mesh.num_shards(axes) * unit.scale < least;
}

int64_t Split::bound(int64_t size, int shard, const Mesh& mesh) const {
  const int64_t shards = mesh.num_shards(axes);
  const int64_t units = size / unit.scale;
  // In two parts, so that a huge size cannot overflow.
  return (units / shards * shard + (units % shards * shard + shards - 1) / shards) * unit.scale;
}

Layout Layout::parse(std::string_view text, const Mesh& mesh, int* rank) {
  Layout layout;
  uint32_t used = 0;
  const std::vector<std::string_view> entries = split(text, ',');
  int named = 0;
  for (int d = 0; d < std::ssize(entries); ++d) {
    if (trim(entries[d]) == "_" || (entries.size() == 1 && trim(text).empty())) continue;
    named = d + 1;
    AxisList axes;
    for (const std::string_view piece : split(entries[d], '+')) {
      const int axis = mesh.find_axis(trim(piece));
      if (axis < 0) {
        fail_usage("the layout '{}' names the axis '{}', which the mesh {} does not have", text,
                   trim(piece), mesh.to_string());
      }
      if ((used >> axis & 1U) != 0)
        fail_usage("the layout '{}' uses the axis '{}' twice", text, trim(piece));
      used |= 1U << axis;
      if (mesh.axes()[axis].size > 1) axes.push_back(axis);
    }
    layout.set(d, {axes});
  }
  if (rank != nullptr) *rank = named;
  return layout;
}

Split Layout::at(int dimension) const {
  for (const Cut& cut : cuts_) {
    if (cut.dimension == dimension) return cut.split;
  }
  return {};
}

void Layout::set(int dimension, Split split) {
  auto* at =
      std::ranges::find_if(cuts_, [&](const Cut& cut) { return cut.dimension >= dimension; });
  if (at != cuts_.end() && at->dimension == dimension) at = cuts_.erase(at);
  if (!split.is_replicated()) cuts_.insert(at, {dimension, split});
}

void Layout::set_partial(uint32_t axes, Reduction reduction) {
  partial_axes_ = axes;
  reduction_ = axes == 0 ? Reduction::kNone : reduction;
}

Layout Layout::without_partial() const {
  Layout layout;
  layout.cuts_ = cuts_;
  return layout;
}

Layout Layout::plain() const {
  Layout layout = *this;
  for (Cut& cut : layout.cuts_) cut.split = cut.split.plain();
  return layout;
}

uint32_t Layout::split_axes() const {
  uint32_t axes = 0;
  for (const Cut& cut : cuts_) axes |= cut.split.axes.mask();
  return axes;
}

Layout Layout::normalized(const Dims& sizes, const Mesh& mesh) const {
  Layout layout = *this;
  for (Cut& cut : layout.cuts_) cut.split = cut.split.normalized(sizes[cut.dimension], mesh);
  return layout;
}

void Layout::verify(int rank, const Mesh& mesh) const {
  int count = std::popcount(partial_axes_);
  for (const Cut& cut : cuts_) {
    if (cut.dimension >= rank)
      fail("the layout {} has more than {} dimension(s)", to_string(mesh), rank);
    count += cut.split.axes.size();
  }
  const uint32_t used = split_axes() | partial_axes_;
  if (count != std::popcount(used)) fail("the layout {} uses an axis twice", to_string(mesh));
}

std::string Layout::to_string(const Mesh& mesh) const {
  std::vector<std::string> entries(cuts_.empty() ? 1 : cuts_.back().dimension + 1, "_");
  for (const Cut& cut : cuts_) entries[cut.dimension] = mesh.names_of(cut.split.axes);
  if (!is_partial()) return join(entries, ",");
  return fmt::format("{} ({} over {})", join(entries, ","), reduction_name(reduction_),
                     mesh.names_of(AxisList::of_mask(partial_axes_)));
}

ShardBox shard_box(const std::vector<int64_t>& shape, const Layout& layout, const Mesh& mesh,
                   int device) {
  ShardBox box{std::vector<int64_t>(shape.size()), shape};
  for (const auto& [d, split] : layout.cuts()) {
    const int shard = mesh.shard_of(device, split.axes);
    box.begin[d] = split.bound(shape[d], shard, mesh);
    box.size[d] = split.bound(shape[d], shard + 1, mesh) - box.begin[d];
  }
  return box;
}

double largest_share(double size, double unit, int shards) {
  if (size <= 0 || unit <= 0) return 1;
  const double units = std::max(size / unit, 1.0);
  return std::ceil(units / shards) / units;
}

}  // namespace graphshard
