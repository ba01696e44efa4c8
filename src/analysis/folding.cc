
#include "analysis/node_inference.h"
#include "ops/slice_geometry.h"
#include "support/text.h"

namespace graphshard {
namespace {

using Contents = std::vector<Dim>;

// -1 unless the tensor is small enough to follow.
int64_t small_size(const Facts& facts) {
  int64_t count = facts.has_rank ? 1 : -1;
  for (const Dim size : facts.dims) {
    if (!size.is_static() || size.scale > int64_t{Facts::kMostContents}) return -1;
    count *= size.scale;
    if (count > int64_t{Facts::kMostContents}) return -1;
  }
  return count;
}

struct Fold : NodeQuery {
  mutable bool saw_uses = false;

  // With unknown elements where nothing is known; empty if the operand is not small.
  Contents in(size_t i) const {
    if (operands[i]->has_contents) return operands[i]->contents;
    return Contents(std::max<int64_t>(small_size(*operands[i]), 0), Dim::unknown());
  }
  Dims in_dims(size_t i) const {
    const Contents contents = in(i);
    return {contents.begin(), contents.end()};
  }
  bool is_vector(size_t i) const {
    return operands[i]->rank() == 1 && small_size(*operands[i]) >= 0;
  }
  size_t size() const { return std::max<int64_t>(small_size(results[0]), 0); }

  void give(Contents contents, size_t result = 0) const {
    Facts& facts = results[result];
    if (std::ssize(contents) != small_size(facts)) return;
    const bool is_int32 = node.output_types()[result] == DataType::kInt32;
    for (Dim& element : contents) {
      if (is_int32 && element.scale != static_cast<int32_t>(element.scale))
        element = Dim::unknown();
    }
    if (!contents.empty() && std::ranges::all_of(contents, &Dim::is_unknown)) return;
    facts.has_contents = true;
    facts.contents = std::move(contents);
  }
};

Dim element_at(const Contents& contents, Dim index) {
  const bool known = index.is_static() && static_cast<size_t>(index.scale) < contents.size();
  return known ? contents[index.scale] : Dim::unknown();
}

void fold_constant(const Fold& f) {
  if (small_size(f.results[0]) < 0) return;
  const std::vector<int64_t> values = f.node.attr("value").tensor().integers();
  f.give({values.begin(), values.end()});
}

void fold_shape(const Fold& f) {
  for (size_t i = 0; i < f.results.size(); ++i) {
    const Facts& operand = *f.operands[i];
    if (!operand.has_rank) continue;
    if (f.node.is("Rank")) return f.give({operand.rank()});
    if (f.node.is("Size")) return f.give({f.symbols.product_of(operand.dims)});
    f.give({operand.dims.begin(), operand.dims.end()}, i);
  }
}

void fold_same_elements(const Fold& f) {
  if (f.operands[0]->has_contents) f.give(f.in(0));
}

void fold_truth(const Fold& f) {
  const bool negates = f.node.is("LogicalNot");
  f.give(mapped(f.in(0), [&](Dim value) {
    return value.is_static() ? Dim(value.is(0) == negates ? 1 : 0) : Dim::unknown();
  }));
}

// Any other tensor is true if it has elements.
void fold_to_bool(const Fold& f) {
  if (f.operands[0]->has_rank && f.operands[0]->rank() == 0) fold_truth(f);
}

void fold_cast(const Fold& f) {
  f.node.output_types()[0] == DataType::kBool ? fold_truth(f) : fold_same_elements(f);
}

void fold_negation(const Fold& f) {
  f.give(mapped(f.in(0), [&](Dim value) { return f.symbols.multiply(value, -1); }));
}

// Gradients of tiles interleave two shapes so.
void fold_transpose(const Fold& f) {
  const Facts& matrix = *f.operands[0];
  if (!matrix.has_contents || matrix.rank() != 2 ||
      f.operands[1]->constant() != std::vector<int64_t>{1, 0})
    return;
  Contents transposed;
  for (int64_t column = 0; column < matrix.dims[1].scale; ++column) {
    for (int64_t row = 0; row < matrix.dims[0].scale; ++row)
      transposed.push_back(matrix.contents[row * matrix.dims[1].scale + column]);
  }
  f.give(std::move(transposed));
}

// Of single elements, as when paddings are made for one dimension.
void fold_scatter(const Fold& f) {
  const Dims& sizes = f.results[0].dims;
  const std::optional<std::vector<int64_t>> places = f.operands[0]->constant();
  const Contents updates = f.in(1);
  if (!places || f.size() == 0 || f.node.output_types()[0] == DataType::kBool ||
      small_size(*f.operands[1]) < 0 || f.operands[0]->rank() < 2 ||
      !f.operands[0]->dims.back().is(std::ssize(sizes)) ||
      places->size() != updates.size() * sizes.size())
    return;
  Contents scattered(f.size(), 0);
  auto index = places->begin();
  for (const Dim update : updates) {
    int64_t place = 0;
    for (const Dim size : sizes) {
      if (*index < 0 || *index >= size.scale) return;
      place = place * size.scale + *index++;
    }
    scattered[place] = sum_of(scattered[place], update);
  }
  f.give(std::move(scattered));
}

// Row-major order makes joining along any dimension an interleaving of equal runs.
void join_operands(const Fold& f, size_t first, size_t count, int64_t along) {
  const Dims& sizes = f.results[0].dims;
  if (along < 0) along += std::ssize(sizes);
  if (f.size() == 0 || along < 0 || along >= std::ssize(sizes)) return;
  const auto runs = static_cast<size_t>(f.symbols.product_of(std::span(sizes).first(along)).scale);
  Contents joined;
  for (size_t run = 0; run < runs; ++run) {
    for (size_t i = first; i < first + count; ++i) {
      const Contents piece = f.in(i);
      const size_t length = piece.size() / runs;
      for (size_t k = 0; k < length; ++k) joined.push_back(piece[run * length + k]);
    }
  }
  f.give(std::move(joined));
}

void fold_pack(const Fold& f) {
  join_operands(f, 0, f.operands.size(), f.node.attr("axis").integer());
}

void fold_concat(const Fold& f) {
  const size_t first = f.node.is("Concat") ? 1 : 0;
  const Dim along = element_at(f.in(first == 1 ? 0 : f.operands.size() - 1), 0);
  if (along.is_static()) join_operands(f, first, f.operands.size() - 1, along.scale);
}

// Unpack, Split and SplitV of a vector.
void fold_pieces(const Fold& f) {
  const size_t source = f.node.is("Split") ? 1 : 0;
  if (!f.is_vector(source)) return;
  const Contents all = f.in(source);
  auto next = all.begin();
  for (size_t i = 0; i < f.results.size(); ++i) {
    const int64_t length = small_size(f.results[i]);
    if (length < 0 || length > all.end() - next) return;
    f.give({next, next + length}, i);
    next += length;
  }
}

void fold_slice(const Fold& f) {
  if (!f.operands[0]->has_contents || f.size() == 0) return;
  const Dims& sizes = f.operands[0]->dims;
  const std::vector<SliceStep> steps =
      f.node.is("Slice")
          ? slice_steps(f.node, sizes, f.in_dims(1), f.in_dims(2))
          : strided_slice_steps(f.node, sizes, f.in_dims(1), f.in_dims(2), f.in_dims(3));
  std::vector<int64_t> places = {0};
  const Dim* size = sizes.begin();
  for (const SliceStep& step : steps) {
    if (step.kind == SliceStep::Kind::kNewAxis) continue;
    if (!step.is_static) return;
    std::vector<int64_t> deeper;
    for (const int64_t place : places) {
      for (int64_t k = 0; k < step.length.scale; ++k) {
        deeper.push_back(place * size->scale + step.first + k * step.stride);
      }
    }
    places = std::move(deeper);
    ++size;
  }
  f.give(mapped(places, [&](int64_t place) { return element_at(f.operands[0]->contents, place); }));
}

void fold_gather(const Fold& f) {
  if (!f.is_vector(0)) return;
  const Contents source = f.in(0);
  f.give(mapped(f.in(1), [&](Dim index) { return element_at(source, index); }));
}

void fold_stitch(const Fold& f) {
  if (f.results[0].rank() != 1) return;
  Contents stitched(f.size(), Dim::unknown());
  const size_t count = f.operands.size() / 2;
  for (size_t i = 0; i < count; ++i) {
    const Contents places = f.in(i);
    const Contents values = f.in(count + i);
    for (size_t k = 0; k < places.size(); ++k) {
      if (!places[k].is_static() || static_cast<size_t>(places[k].scale) >= stitched.size()) return;
      stitched[places[k].scale] = element_at(values, static_cast<int64_t>(k));
    }
  }
  f.give(std::move(stitched));
}

void fold_fill(const Fold& f) {
  const Dim value = f.node.is("Fill") ? element_at(f.in(1), 0) : Dim(f.node.is("OnesLike") ? 1 : 0);
  f.give(Contents(f.size(), value));
}

void fold_range(const Fold& f) {
  const Dim start = element_at(f.in(0), 0);
  const Dim delta = element_at(f.in(2), 0);
  if (!start.is_static() || !delta.is_static()) return;
  Contents values;
  for (int64_t k = 0; k < small_size(f.results[0]); ++k)
    values.emplace_back(start.scale + k * delta.scale);
  f.give(std::move(values));
}

void fold_product(const Fold& f) {
  if (small_size(*f.operands[0]) >= 0) f.give({f.symbols.product_of(f.in(0))});
}

void fold_inverse_permutation(const Fold& f) {
  const Contents places = f.in(0);
  Contents inverse(places.size(), Dim::unknown());
  for (size_t k = 0; k < places.size(); ++k) {
    if (!places[k].is_static() || static_cast<size_t>(places[k].scale) >= places.size()) return;
    inverse[places[k].scale] = static_cast<int64_t>(k);
  }
  f.give(std::move(inverse));
}

void fold_offsets(const Fold& f) {
  const Dim along = element_at(f.in(0), 0);
  Contents offset(f.size(), 0);
  if (!along.is_static() || offset.empty()) return;
  const int64_t d = along.scale < 0 ? along.scale + std::ssize(offset) : along.scale;
  for (size_t i = 0; i < f.results.size() && d >= 0 && d < std::ssize(offset); ++i) {
    f.give(offset, i);
    offset[d] = sum_of(offset[d], element_at(f.in(i + 1), d));
  }
}

Dim combine_numbers(std::string_view op, int64_t a, int64_t b) {
  if (op == "Maximum" || op == "Minimum") return (op == "Maximum") == (a > b) ? a : b;
  if (op == "LogicalAnd" || op == "LogicalOr") return (op == "LogicalOr") == (a > b) ? a : b;
  if (op == "Equal" || op == "NotEqual") return (op == "Equal") == (a == b) ? 1 : 0;
  if (op == "Less" || op == "GreaterEqual") return (op == "Less") == (a < b) ? 1 : 0;
  if (op == "Greater" || op == "LessEqual") return (op == "Greater") == (a > b) ? 1 : 0;
  if (b <= 0) return Dim::unknown();
  const int64_t rest = (a % b + b) % b;
  return op == "FloorMod" ? rest : (a - rest) / b;
}

bool only_feeds(const Node& node, std::string_view op, int input) {
  return std::ranges::all_of(node.uses(),
                             [&](Use use) { return use.user->is(op) && use.input == input; });
}

// TF1's gradient of a sum tiles by `size // max(size, 1)`. That is 1 or, where there is nothing to
// tile, 0.
bool only_guards_tiling(const Node& maximum) {
  const auto only_tiles = [](Use use) { return only_feeds(*use.user, "Tile", 1); };
  return only_feeds(maximum, "FloorDiv", 1) && std::ranges::all_of(maximum.uses(), only_tiles);
}

Dim combine(const Fold& f, Dim a, Dim b) {
  const std::string_view op = f.node.op();
  if (op == "Maximum" && !a.is_static() && b.is(1)) {
    f.saw_uses = true;
    if (only_guards_tiling(f.node)) return a;
  }
  if (op == "Mul") return f.symbols.multiply(a, b);
  if (op.starts_with("Add")) return sum_of(a, b);
  if (op == "Sub") return sum_of(a, f.symbols.multiply(b, -1));
  if (a.is_static() && b.is_static()) return combine_numbers(op, a.scale, b.scale);
  return op == "FloorDiv" ? f.symbols.divide(a, b) : Dim::unknown();
}

void fold_binary(const Fold& f) {
  const Contents a = f.in(0);
  const Contents b = f.in(1);
  Contents result(f.size());
  for (const Contents* side : {&a, &b}) {
    if (side->size() != 1 && side->size() != result.size()) return;
  }
  for (size_t k = 0; k < result.size(); ++k) {
    result[k] = combine(f, a[a.size() == 1 ? 0 : k], b[b.size() == 1 ? 0 : k]);
  }
  f.give(std::move(result));
}

// Only of all elements into one.
void fold_reduction(const Fold& f) {
  const Contents all = f.in(0);
  if (all.empty() || f.size() != 1) return;
  const bool takes_least = is_one_of(f.node.op(), std::array{"Min", "All"});
  Dim result = all[0];
  for (const Dim next : std::span(all).subspan(1)) {
    if (next != result && !(next.is_static() && result.is_static())) return;
    if (takes_least == (next.scale < result.scale)) result = next;
  }
  f.give({result});
}

void fold_select(const Fold& f) {
  const std::array<Contents, 3> sides = {f.in(0), f.in(1), f.in(2)};
  const auto is_partly_broadcast = [&](const Contents& side) {
    return side.size() != 1 && side.size() != f.size();
  };
  if (std::ranges::any_of(sides, is_partly_broadcast)) return;
  Contents selected;
  for (size_t k = 0; k < f.size(); ++k) {
    const auto of = [&](const Contents& side) { return side[side.size() == 1 ? 0 : k]; };
    const Dim condition = of(sides[0]);
    selected.push_back(condition.is_static() ? of(sides[condition.is(0) ? 2 : 1]) : Dim::unknown());
  }
  f.give(std::move(selected));
}

// An einsum's gradient shifts the axes of its broadcast dimensions.
void fold_add(const Fold& f) {
  fold_binary(f);
  for (size_t side = 0; side < 2; ++side) {
    const auto shift = f.operands[1 - side]->constant();
    if (!f.operands[side]->gradient_axes || !shift || shift->size() != 1) continue;
    std::vector<GradientAxis> axes = *f.operands[side]->gradient_axes;
    for (GradientAxis& axis : axes) axis.axis += (*shift)[0];
    f.results[0].gradient_axes = std::make_shared<const std::vector<GradientAxis>>(std::move(axes));
  }
}

void fold_gradient_axes(const Fold& f) {
  if (!f.is_vector(0) || !f.is_vector(1)) return;
  std::array<Contents, 2> sizes = {f.in(0), f.in(1)};
  const bool both_static = f.operands[0]->constant() && f.operands[1]->constant();
  const bool same_shape = sizes[0] == sizes[1];
  const size_t rank = std::max(sizes[0].size(), sizes[1].size());
  for (Contents& shape : sizes) shape.insert(shape.begin(), rank - shape.size(), 1);
  for (size_t side = 0; side < 2; ++side) {
    std::vector<GradientAxis> axes;
    Contents listed;
    bool is_known = true;
    for (size_t d = 0; d < rank; ++d) {
      const Dim own = sizes[side][d];
      const Dim other = sizes[1 - side][d];
      const bool may_be_stretched =
          own.scale == 1 && !other.is(1) && (own != other || own.is_unknown());
      if (own.is(1) || may_be_stretched) axes.push_back({static_cast<int64_t>(d), own});
      if (own.is(1) && !same_shape) listed.emplace_back(static_cast<int64_t>(d));
      is_known &= !(may_be_stretched && own.is_unknown());
    }
    if (both_static) {
      f.results[side].dims = {std::ssize(listed)};
      f.give(std::move(listed), side);
    } else if (is_known) {
      f.results[side].gradient_axes =
          std::make_shared<const std::vector<GradientAxis>>(std::move(axes));
    }
  }
}

using FoldFunction = void (*)(const Fold&);

FoldFunction fold_function(std::string_view name) {
  static const auto kFunctions = [] {
    const std::initializer_list<std::pair<std::string_view, FoldFunction>> rows = {
        {"Const", fold_constant},
        {"Shape ShapeN Size Rank", fold_shape},
        {"Identity StopGradient Reshape ExpandDims Squeeze", fold_same_elements},
        {"Cast", fold_cast},
        {"LogicalNot", fold_truth},
        {"ToBool", fold_to_bool},
        {"Neg", fold_negation},
        {"Transpose", fold_transpose},
        {"ScatterNd", fold_scatter},
        {"All Any Max Min", fold_reduction},
        {"SelectV2", fold_select},
        {"Pack", fold_pack},
        {"Concat ConcatV2", fold_concat},
        {"Unpack Split SplitV", fold_pieces},
        {"Slice StridedSlice", fold_slice},
        {"Gather GatherV2", fold_gather},
        {"DynamicStitch", fold_stitch},
        {"Fill OnesLike ZerosLike", fold_fill},
        {"Range", fold_range},
        {"Prod", fold_product},
        {"InvertPermutation", fold_inverse_permutation},
        {"ConcatOffset", fold_offsets},
        {"Add AddV2", fold_add},
        {"Sub Mul FloorDiv FloorMod Maximum Minimum Equal NotEqual Less LessEqual Greater "
         "GreaterEqual LogicalAnd LogicalOr",
         fold_binary},
        {"BroadcastGradientArgs", fold_gradient_axes},
    };
    absl::flat_hash_map<std::string_view, FoldFunction> functions;
    for (const auto& [ops, function] : rows) {
      for (const std::string_view op : split(ops, ' ')) functions[op] = function;
    }
    return functions;
  }();
  return value_or(kFunctions, name);
}

}  // namespace

bool fold_contents(const NodeQuery& query) {
  if (query.results.empty()) return false;
  const DataType type = query.node.output_types()[0];
  if (type != DataType::kInt32 && type != DataType::kInt64 && type != DataType::kBool) return false;
  const Fold fold{query};
  if (const FoldFunction function = fold_function(query.node.op())) function(fold);
  return fold.saw_uses;
}

}  // namespace graphshard
