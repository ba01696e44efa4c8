#include <absl/container/flat_hash_set.h>

#include "ops/families.h"

namespace graphshard {
namespace {

void constant(OpContext& c) {
  c.result(0, OpContext::whole(Facts::of(c.attr("value").tensor().shape()).dims));
}

// These read only sizes, so their operands stay as they are laid out.
void shape_query(OpContext& c) {
  for (int i = 0; i < c.num_results(); ++i) {
    const Facts& operand = c.facts(i);
    const bool is_scalar = c.is("Size") || c.is("Rank");
    const Dim length = operand.has_rank ? Dim(operand.rank()) : Dim::unknown();
    c.result(i, is_scalar ? Axes() : Axes{OpContext::whole(length)});
  }
  c.take_any_layout();
  c.always_use_handler("shape_query");
}

// An element of a Reshape's shape that is, or may be, -1.
bool is_open(Dim size) { return size.is_unknown() || size.scale < 0; }

Dims reshaped_sizes(OpContext& c, Dim total) {
  Dims sizes = c.elements(1);
  if (std::ranges::count_if(sizes, is_open) == 1) {
    Dim& open = *std::ranges::find_if(sizes, is_open);
    open = 1;
    open = c.symbols().divide(total, c.symbols().product_of(sizes));
  }
  std::ranges::replace_if(sizes, is_open, Dim::unknown());
  const Dim given = c.symbols().product_of(sizes);
  if (total.is_static() && given.is_static() && total != given) {
    fail_at(c.node(), "it reshapes {} elements into {}", total.scale, given.scale);
  }
  return sizes;
}

// Beside a size of 0, an open size does not follow from the number of elements: the kernel leaves
// the zeros out of both shapes. That comes to the same if both have the same run-time sizes.
bool may_differ_if_empty(const Dims& from, const Dims& given, const Dims& to) {
  const auto is_symbol = [](Dim size) { return !size.is_static() && !is_open(size); };
  const auto* open = std::ranges::find_if(given, is_open);
  if (open == given.end()) return false;
  const Dim size = to[open - given.begin()];
  if (size.is_unknown()) return true;
  const std::vector<Dim> after = filtered(given, is_symbol);
  return !after.empty() && (!open->is(-1) || size.is(0) ||
                            !std::ranges::is_permutation(filtered(from, is_symbol), after));
}

// Whether the result leads to products, convolutions, loops or state, or to many ops of any kind.
// These are split better if their sizes are known, and weights mostly admit just one size anyway.
bool leads_to_heavy_work(const Node& reshape) {
  constexpr size_t kMostVisited = 128;
  absl::flat_hash_set<const Node*> visited;
  for (std::vector<const Node*> pending = {&reshape}; !pending.empty();) {
    const Node& node = *pending.back();
    pending.pop_back();
    if (visited.size() > kMostVisited || node.may_name_functions()) return true;
    if (declared_effect(node) == Effect::kWritesVariables || is_contraction(node)) return true;
    for (const Use use : node.uses()) {
      if (!use.is_control() && visited.insert(use.user).second) pending.push_back(use.user);
    }
  }
  return false;
}

// Makes the open size one that only the run gives. If the tensor has elements it is the size that
// was assumed, so it can be split as before; and if not, any split will do.
void leave_open_size_to_the_run(OpContext& c, const Dims& given, Axes& result) {
  Axis& open = result[std::ranges::find_if(given, is_open) - given.begin()];
  if (open.size.is_unknown() || leads_to_heavy_work(c.node())) return;
  if (!open.minor.is(1)) c.keep_whole(open);
  open = c.resized(open, Dim::unknown());
}

// Attention adds a mask, whose batch may be 1 or the queries', and reshapes the heads' results by
// the queries' batch. To keep its rows apart, the broadcast batch is taken to be that one.
Dims with_batch_of_shape(OpContext& c) {
  constexpr size_t kLeastRank = 3;
  Dims from = c.dims(0);
  const Dims given = c.elements(1);
  if (from.size() < kLeastRank || given.empty()) return from;
  Symbols& symbols = c.symbols();
  const std::optional<uint32_t> batch = symbols.sole_symbol(from[0]);
  const auto is_given = [&](Dim covered) { return symbols.resolve(covered) == given[0]; };
  if (!batch || std::ranges::none_of(symbols.at(*batch).covers, is_given) ||
      !leads_to_heavy_work(c.node()))
    return from;
  c.equate(from[0], given[0]);
  for (Dim& size : from) size = symbols.resolve(size);
  return from;
}

// Two dimensions, one on each side, share a factor if each begins a run of the same elements.
void reshape(OpContext& c) {
  Symbols& symbols = c.symbols();
  if (!c.facts(0).has_rank) return c.result(0, OpContext::whole(reshaped_sizes(c, Dim::unknown())));
  const Dims from = with_batch_of_shape(c);
  const Dims to = reshaped_sizes(c, symbols.product_of(from));
  Axes operand = OpContext::whole(from);
  Axes result = OpContext::whole(to);
  for (size_t i = 0; i < from.size(); ++i) {
    const Dim before = symbols.product_of(std::span(from).first(i));
    const Dim from_here = symbols.product_of(std::span(from).subspan(i));
    for (size_t j = 0; j < to.size() && !from[i].is(1) && !from_here.is(0) && !before.is(0); ++j) {
      if (to[j].is(1) || to[j].is_unknown() || result[j].factor != kWhole) continue;
      const bool aligned =
          (!before.is_unknown() && before == symbols.product_of(std::span(to).first(j))) ||
          (!from_here.is_unknown() && from_here == symbols.product_of(std::span(to).subspan(j)));
      if (!aligned) continue;
      const int64_t common = std::gcd(from[i].scale, to[j].scale);
      for (const Dim size : {from[i], to[j], Dim(common, from[i].product), Dim(common)}) {
        const Dim in_operand = symbols.divide(from[i], size);
        const Dim in_result = symbols.divide(to[j], size);
        if (in_operand.is_unknown() || in_result.is_unknown()) continue;
        const Axis shared = c.free(size);
        operand[i] = c.times(shared, in_operand);
        result[j] = c.times(shared, in_result);
        break;
      }
      break;
    }
  }
  c.bind(0, operand);
  if (const Dims given = c.elements(1); may_differ_if_empty(from, given, to)) {
    leave_open_size_to_the_run(c, given, result);
    c.always_use_handler("open_reshape");
  }
  c.shape_operand(1, result);
  c.result(0, result);
  c.set_linearity(Linearity::kInFirst);
}

void expand_dims(OpContext& c) {
  Axes axes = c.operand(0);
  axes.insert(axes.begin() + c.axis(c.integer(1), axes.size() + 1), OpContext::whole(1));
  c.result(0, axes);
  c.set_linearity(Linearity::kInFirst);
}

void squeeze(OpContext& c) {
  const Axes axes = c.operand(0);
  const std::vector<int64_t> listed = c.attr("squeeze_dims").integers();
  const std::vector<bool> goes = c.axis_flags(listed, axes.size());
  Axes kept;
  for (size_t d = 0; d < axes.size(); ++d) {
    const Dim size = axes[d].size;
    if (listed.empty() && !size.is_static() && size.scale == 1) {
      throw NoRule{"which dimensions it drops is known only at run time"};
    }
    if (!goes[d] && !(listed.empty() && size.is(1))) kept.push_back(axes[d]);
  }
  c.result(0, kept);
  // A shard's dimension may be 1 where the tensor's is not.
  if (listed.empty()) c.always_use_handler("squeeze");
  c.set_linearity(Linearity::kInFirst);
}

void transpose(OpContext& c) {
  const Axes axes = c.operand(0);
  Axes permuted;
  for (const int64_t from : c.integers(1)) permuted.push_back(axes[c.axis(from, axes.size())]);
  c.result(0, permuted);
  c.set_linearity(Linearity::kInFirst);
}

void broadcast_to(OpContext& c) {
  const Axes axes = c.free(c.elements(1));
  c.bind_stretched(0, axes);
  c.shape_operand(1, axes);
  c.result(0, axes);
}

void tile(OpContext& c) {
  const Dims multiples = c.elements(1);
  Axes axes = c.operand(0);
  if (multiples.size() != axes.size()) fail_at(c.node(), "it needs a multiple for each dimension");
  Axes counts = OpContext::whole(multiples);
  for (size_t d = 0; d < axes.size(); ++d) {
    if (axes[d].size.is(1)) {
      axes[d] = counts[d] = c.free(multiples[d]);
    } else if (!multiples[d].is(1)) {
      const Dim size = c.symbols().multiply(axes[d].size, multiples[d]);
      axes[d] =
          size.is_static() && size.scale > 0 ? c.resized(axes[d], size) : OpContext::whole(size);
    }
  }
  c.use_handler("tile");
  c.shape_operand(1, counts);
  c.result(0, axes);
}

void pack(OpContext& c) {
  Axes axes = c.operand(0);
  for (int i = 1; i < c.num_operands(); ++i) c.bind(i, axes);
  axes.insert(axes.begin() + c.axis(c.attr("axis").integer(), axes.size() + 1),
              OpContext::whole(c.num_operands()));
  c.result(0, axes);
}

void unpack(OpContext& c) {
  Axes axes = c.operand(0);
  axes.erase(axes.begin() + c.axis(c.attr("axis").integer(), axes.size()));
  for (int i = 0; i < c.num_results(); ++i) c.result(i, axes);
}

void range(OpContext& c) {
  const Dim start = c.scalar(0);
  const Dim limit = c.scalar(1);
  const Dim delta = c.scalar(2);
  Dim length = start.is(0) && delta.is(1) && limit.scale >= 0 ? limit : Dim::unknown();
  if (start.is_static() && limit.is_static() && delta.is_static() && !delta.is(0)) {
    const int64_t step = std::abs(delta.scale);
    length = (std::abs(limit.scale - start.scale) + step - 1) / step;
  }
  c.result(0, {OpContext::whole(length)});
}

// The first operand's elements, in the layout of the second.
void relayout_like(OpContext& c) {
  c.always_use_handler("relayout_like");
  if (!c.facts(0).has_rank) return;
  Axes axes = OpContext::whole(c.dims(0));
  if (c.facts(1).has_rank && !c.facts(1).is_handle() && c.rank(1) == c.rank(0)) {
    const Axes model = c.operand(1);
    for (size_t d = 0; d < axes.size(); ++d) {
      if (axes[d].size.is(1)) continue;
      axes[d] = axes[d].size == model[d].size ? model[d] : c.resized(model[d], axes[d].size);
    }
  }
  c.result(0, axes);
}

void one_hot(OpContext& c) {
  Axes axes = c.operand(0);
  const Axis depth = c.free(c.scalar(1));
  c.needs_code(depth);
  c.shape_operand(1, {depth});
  axes.insert(axes.begin() + c.axis(c.attr("axis").integer(), axes.size() + 1), depth);
  c.result(0, axes);
  c.use_handler("one_hot");
}

}  // namespace

OpFamily shape_ops() {
  return {
      "Shapes",
      {
          {"Shape ShapeN Size Rank", shape_query, "any layout; the result is of the global shape",
           kReadsShape, Fails::kNever, Work::kNone},
          {"Reshape", reshape, "the first of each group of dimensions that are merged or divided",
           kAliasesOperand, Fails::kIfSizesAreWrong, Work::kNone},
          {"ExpandDims", expand_dims, "all dimensions", kAliasesOperand, Fails::kIfSizesAreWrong,
           Work::kNone},
          {"Squeeze", squeeze, "the dimensions that stay", kAliasesOperand, Fails::kIfSizesAreWrong,
           Work::kNone},
          {"Transpose", transpose, "all dimensions", Fails::kIfSizesAreWrong},
          {"ConjugateTranspose", transpose, "all dimensions"},
          {"Fill", "shape ..., - -> ...", Fails::kIfSizesAreWrong},
          {"Empty", "shape ... -> ..."},
          {"BroadcastTo", broadcast_to, "all dimensions", Fails::kIfSizesAreWrong},
          {"Tile", tile, "all dimensions; a tiled one must have size 1 or a known size",
           Fails::kIfSizesAreWrong},
          {"Pack", pack, "all but the new dimension", Fails::kIfSizesAreWrong},
          {"Unpack", unpack, "all but the unpacked dimension", Fails::kIfSizesAreWrong},
          {"OneHot", one_hot, "all dimensions"},
          {"RelayoutLike", relayout_like, "as its second operand is", kAliasesOperand,
           Fails::kNever, Work::kNone},
          {"Const", constant, "", Fails::kNever, Work::kNone},
          {"Range", range, ""},
      }};
}

}  // namespace graphshard
