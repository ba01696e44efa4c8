#include "ops/facts.h"

namespace graphshard {

Facts Facts::of(const StaticShape& shape) {
  if (!shape.dims) return {};
  Dims sizes;
  for (const int64_t size : *shape.dims) sizes.push_back(size < 0 ? Dim::unknown() : Dim(size));
  return of(std::move(sizes));
}

StaticShape Facts::static_shape() const {
  if (!has_rank) return {};
  std::vector<int64_t> sizes;
  for (const Dim dim : dims) sizes.push_back(dim.is_static() ? dim.scale : -1);
  return StaticShape::of(std::move(sizes));
}

std::optional<std::vector<int64_t>> Facts::constant() const {
  if (!has_contents) return std::nullopt;
  std::vector<int64_t> values;
  for (const Dim element : contents) {
    if (!element.is_static()) return std::nullopt;
    values.push_back(element.scale);
  }
  return values;
}

}  // namespace graphshard
