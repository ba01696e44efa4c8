#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include "ir/graph.h"

namespace graphshard {

// A size or small integer: a number times a product of symbols, as in `16 * batch`. Two equal Dims
// are equal at run time; two unequal ones still may be.
struct Dim {
  int64_t scale = 1;
  uint32_t product = 0;  // In `Symbols`; 0 is the empty product.

  constexpr Dim() = default;
  constexpr Dim(int64_t value) : scale(value) {}  // NOLINT(google-explicit-constructor)
  constexpr Dim(int64_t value, uint32_t symbols) : scale(value), product(symbols) {}
  // Nothing is known. As a result's size, it becomes a new symbol.
  static constexpr Dim unknown() { return {1, UINT32_MAX}; }

  bool is_static() const { return product == 0; }
  bool is_unknown() const { return product == UINT32_MAX; }
  bool is(int64_t value) const { return is_static() && scale == value; }
  bool operator==(const Dim&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Dim& dim) {  // NOLINT: the name is Abseil's.
    return Hash::combine(std::move(hash), dim.scale, dim.product);
  }
};

// Unknown unless both are multiples of the same symbols.
Dim sum_of(Dim a, Dim b);

using Dims = absl::InlinedVector<Dim, 4>;

inline bool all_static(std::span<const Dim> sizes) {
  return std::ranges::all_of(sizes, &Dim::is_static);
}

// On an entry's argument: what `Symbols::estimate` takes a size to be that is known only at run
// time.
inline constexpr std::string_view kTypicalSizeAttr = "_typical_size";
// The same for each of the argument's open dimensions in turn. The last serves for any that follow.
inline constexpr std::string_view kTypicalSizesAttr = "_typical_sizes";

// The sizes that are known only at run time. Each is the size of some dimension of some tensor.
class Symbols {
 public:
  using Product = absl::InlinedVector<uint32_t, 2>;

  struct Symbol {
    Value tensor;
    int dimension;
    std::optional<Dim> equal_to = {};
    // If it came of broadcasting: the sizes that are either 1 or equal to it.
    Dims covers = {};
    // What `estimate` takes it to be; 0 for a typical batch.
    double typical = 0;
  };

  Symbols() { intern({}); }

  Dim add(Value tensor, int dimension);
  uint32_t size() const { return static_cast<uint32_t>(symbols_.size()); }
  Symbol& at(uint32_t id) { return symbols_[id]; }
  const Symbol& at(uint32_t id) const { return symbols_[id]; }
  Dim size_named(uint32_t id) { return {1, intern({id})}; }
  const Product& symbols_in(Dim dim) const { return products_[dim.product]; }
  // The symbol, if `dim` is just one.
  std::optional<uint32_t> sole_symbol(Dim dim) const;

  Dim multiply(Dim a, Dim b);
  Dim product_of(std::span<const Dim> sizes);
  // Unknown unless it divides exactly, whatever the symbols' values.
  Dim divide(Dim a, Dim b);
  // With what `equate` has learnt put in.
  Dim resolve(Dim dim);
  // Records that two sizes are equal whenever `graph` runs without error. Only a symbol of that
  // graph is rewritten, and only in terms of older ones, which are known by then.
  bool equate(Dim a, Dim b, const Graph& graph);
  // Says whether `source` is computed in every call that computes `tensor`. If not, no size of
  // `tensor` is rewritten in terms of it: the call would need more inputs than in the original.
  using IsAtHand = std::function<bool(Value source, Value tensor)>;
  void restrict_rewrites(IsAtHand is_at_hand) { is_at_hand_ = std::move(is_at_hand); }

  // Grows with each call of `add` or `equate`.
  size_t changes() const { return changes_; }

  // For comparing costs: a symbol counts as its typical value.
  double estimate(Dim dim) const;
  double estimate_elements(const Dims& sizes) const;

 private:
  uint32_t intern(const Product& product);
  bool bind(Dim symbol, Dim value, const Graph& graph);

  std::vector<Symbol> symbols_;
  std::vector<Product> products_;
  absl::flat_hash_map<Product, uint32_t> product_ids_;
  size_t changes_ = 0;
  IsAtHand is_at_hand_;
};

}  // namespace graphshard
