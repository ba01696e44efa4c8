#include "ops/dim.h"

namespace graphshard {

Dim sum_of(Dim a, Dim b) {
  if (a.is(0) || b.is(0)) return a.is(0) ? b : a;
  int64_t sum = 0;
  if (a.product != b.product || a.is_unknown() || __builtin_add_overflow(a.scale, b.scale, &sum)) {
    return Dim::unknown();
  }
  return sum == 0 ? Dim(0) : Dim(sum, a.product);
}

uint32_t Symbols::intern(const Product& product) {
  const auto [entry, is_new] = product_ids_.try_emplace(product, products_.size());
  if (is_new) products_.push_back(product);
  return entry->second;
}

Dim Symbols::add(Value tensor, int dimension) {
  ++changes_;
  symbols_.push_back({tensor, dimension});
  return {1, intern({static_cast<uint32_t>(symbols_.size() - 1)})};
}

std::optional<uint32_t> Symbols::sole_symbol(Dim dim) const {
  if (dim.is_unknown() || dim.scale != 1 || symbols_in(dim).size() != 1) return std::nullopt;
  return symbols_in(dim)[0];
}

Dim Symbols::multiply(Dim a, Dim b) {
  constexpr size_t kMostSymbols = 16;
  if (a.is(0) || b.is(0)) return 0;
  int64_t scale = 0;
  if (a.is_unknown() || b.is_unknown() || __builtin_mul_overflow(a.scale, b.scale, &scale)) {
    return Dim::unknown();
  }
  if (a.is_static() || b.is_static()) return {scale, a.product + b.product};
  Product both;
  std::ranges::merge(symbols_in(a), symbols_in(b), std::back_inserter(both));
  return both.size() > kMostSymbols ? Dim::unknown() : Dim(scale, intern(both));
}

Dim Symbols::product_of(std::span<const Dim> sizes) {
  Dim product = 1;
  for (const Dim size : sizes) product = multiply(product, size);
  return product;
}

Dim Symbols::divide(Dim a, Dim b) {
  if (a.is_unknown() || b.is_unknown() || b.scale <= 0 || a.scale % b.scale != 0) {
    return Dim::unknown();
  }
  if (b.is_static()) return {a.scale / b.scale, a.product};
  const Product& top = symbols_in(a);
  const Product& bottom = symbols_in(b);
  if (!std::ranges::includes(top, bottom)) return Dim::unknown();
  Product rest;
  std::ranges::set_difference(top, bottom, std::back_inserter(rest));
  return {a.scale / b.scale, intern(rest)};
}

Dim Symbols::resolve(Dim dim) {
  if (dim.is_static() || dim.is_unknown()) return dim;
  for (size_t i = 0; i < symbols_in(dim).size();) {
    const uint32_t id = symbols_in(dim)[i];
    const std::optional<Dim> value = symbols_[id].equal_to;
    if (!value) {
      ++i;
      continue;
    }
    const Dim rewritten = multiply(divide(dim, Dim(1, intern({id}))), *value);
    if (rewritten.is_unknown()) break;
    dim = rewritten;
    i = 0;
  }
  return dim;
}

bool Symbols::bind(Dim symbol, Dim value, const Graph& graph) {
  const std::optional<uint32_t> id = sole_symbol(symbol);
  if (!id || &symbols_[*id].tensor.node->graph() != &graph) return false;
  if (!value.is_static() && symbols_in(value).back() >= *id) return false;
  for (const uint32_t source : symbols_in(value)) {
    if (is_at_hand_ && !is_at_hand_(symbols_[source].tensor, symbols_[*id].tensor)) return false;
  }
  symbols_[*id].equal_to = value;
  return true;
}

bool Symbols::equate(Dim a, Dim b, const Graph& graph) {
  ++changes_;
  a = resolve(a);
  b = resolve(b);
  if (a == b || a.is_unknown() || b.is_unknown() || a.scale <= 0 || b.scale <= 0) return false;
  // 16 * a == 16 * b says as much as a == b.
  if (a.scale == b.scale) a.scale = b.scale = 1;
  return bind(a, b, graph) || bind(b, a, graph);
}

double Symbols::estimate_elements(const Dims& sizes) const {
  double count = 1;
  for (const Dim size : sizes) count *= estimate(size);
  return count;
}

double Symbols::estimate(Dim dim) const {
  constexpr int64_t kTypicalSize = 64;
  if (dim.is_static()) return static_cast<double>(dim.scale);
  // The inputs' sizes are named first.
  const int64_t given =
      symbols_.empty() ? 0 : symbols_[0].tensor.node->attr(kTypicalSizeAttr).integer();
  const auto typical = static_cast<double>(given > 0 ? given : kTypicalSize);
  if (dim.is_unknown()) return typical;
  auto size = static_cast<double>(dim.scale);
  for (const uint32_t id : symbols_in(dim))
    size *= symbols_[id].typical > 0 ? symbols_[id].typical : typical;
  return size;
}

}  // namespace graphshard
