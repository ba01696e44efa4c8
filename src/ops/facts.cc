#include "ops/facts.h"

#include <algorithm>

namespace graphshard {

Facts Facts::of(const StaticShape& shape) {
  if (!shape.dims) return {};
  Dims sizes;
  for (const int64_t size : *shape.dims) sizes.push_back(size < 0 ? Dim::unknown() : Dim(size));
  return of(std::move(sizes));
}

bool Facts::has_static_shape() const {
  return has_rank && std::all_of(dims.begin(), dims.end(),
                                 [](Dim size) { return size.is_static() && size.scale >= 0; });
}

StaticShape Facts::static_shape() const {
  if (!has_rank) return {};
  std::vector<int64_t> sizes;
  sizes.reserve(dims.size());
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

void Facts::resolve(Symbols& symbols) {
  for (Dim& size : dims) size = symbols.resolve(size);
  for (Dim& value : contents) value = symbols.resolve(value);
}

}  // namespace graphshard
