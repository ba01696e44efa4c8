// Products, and what else works on matrices.
#include "ops/stablehlo/translation.h"
#include "support/text.h"

namespace graphshard::hlo {
namespace {

Tensor mat_mul(Op& c) {
  if (c[0].rank() != 2 || c[1].rank() != 2) invalid("its operands must be matrices");
  return dot(convert(c[0], c.type()), convert(c[1], c.type()), {c.flag("transpose_a") ? 0 : 1},
             {c.flag("transpose_b") ? 1 : 0});
}

Tensor with_batch(X x, const Shape& batch) {
  return broadcast_to(x, batch + Shape{x.dim(-2), x.dim(-1)});
}

Shape common_batch(X x, X y) {
  return broadcast_shape(part_of(x.shape, 0, x.axis(-2)), part_of(y.shape, 0, y.axis(-2)));
}

Tensor batch_mat_mul(Op& c) {
  const bool turns_x = c.flag("adj_x");
  const bool turns_y = c.flag("adj_y");
  const Tensor x = convert(turns_x ? conjugate(c[0]) : c[0], c.type());
  const Tensor y = convert(turns_y ? conjugate(c[1]) : c[1], c.type());
  if (y.rank() == 2) return dot(x, y, {x.axis(turns_x ? -2 : -1)}, {turns_y ? 1 : 0});
  const Shape batch = common_batch(x, y);
  const int64_t rank = std::ssize(batch);
  return dot(with_batch(x, batch), with_batch(y, batch), {rank + (turns_x ? 0 : 1)},
             {rank + (turns_y ? 1 : 0)}, span_of(0, rank), span_of(0, rank));
}

// A tensor, and a label for each dimension. Those of an ellipsis count down to -1.
struct Labelled {
  Tensor x;
  Shape labels;

  Shape places_of(const Shape& wanted) const {
    return mapped(wanted,
                  [&](int64_t label) { return std::ranges::find(labels, label) - labels.begin(); });
  }
  Shape without(const Shape& gone) const {
    return filtered(labels, [&](int64_t label) { return !is_one_of(label, gone); });
  }
  void sum_over(const Shape& dimensions) {
    labels = sizes_at(labels, other_dimensions(x.rank(), dimensions));
    x = sum(x, dimensions);
  }
};

Shape labels_in(std::string_view text, int64_t unnamed) {
  const size_t dots = std::min(text.find("..."), text.size());
  Shape labels(text.begin(), text.begin() + dots);
  if (dots == text.size()) return labels;
  return labels + span_of(-unnamed, 0) + Shape(text.begin() + dots + 3, text.end());
}

Tensor on_diagonal(X x, int first, int second) {
  return select(equal(iota(*x.code, x.shape, first), iota(*x.code, x.shape, second)), x, 0);
}

Labelled labelled(X x, std::string_view text) {
  Labelled own{x, labels_in(text, x.rank() - (std::ssize(text) - 3))};
  if (std::ssize(own.labels) != x.rank())
    invalid("'{}' does not fit {}", text, shape_text(x.shape));
  for (int d = x.rank() - 1; d > 0; --d) {
    const int64_t first = own.places_of({own.labels[d]})[0];
    if (first == d) continue;
    own.x = on_diagonal(own.x, first, d);
    own.sum_over({d});
  }
  return own;
}

Labelled contracted(Labelled a, Labelled b, const Shape& wanted) {
  const Shape shared = a.without(a.without(b.labels));
  const Shape summed = filtered(shared, [&](int64_t label) { return !is_one_of(label, wanted); });
  const Shape batch = filtered(shared, [&](int64_t label) { return is_one_of(label, wanted); });
  for (const int64_t label : filtered(batch, [](int64_t own) { return own < 0; })) {
    const int64_t in_a = a.places_of({label})[0];
    const int64_t in_b = b.places_of({label})[0];
    const int64_t size = broadcast_shape({a.x.shape[in_a]}, {b.x.shape[in_b]})[0];
    a.x = broadcast_to(a.x, with_size(a.x.shape, in_a, size));
    b.x = broadcast_to(b.x, with_size(b.x.shape, in_b, size));
  }
  return {dot(a.x, b.x, a.places_of(summed), b.places_of(summed), a.places_of(batch),
              b.places_of(batch)),
          batch + a.without(shared) + b.without(shared)};
}

Tensor einsum(Op& c) {
  const std::string_view equation = c.attr("equation").string();
  const size_t arrow = equation.find("->");
  const std::vector<std::string_view> texts = split(equation.substr(0, arrow), ',');
  if (arrow == std::string_view::npos || std::ssize(texts) != c.size() || c.size() > 2)
    invalid("the equation '{}' does not fit its operands", equation);
  std::vector<Labelled> operands;
  int64_t unnamed = 0;
  for (int i = 0; i < c.size(); ++i) {
    for (const int64_t label : operands.emplace_back(labelled(c[i], texts[i])).labels)
      unnamed = std::max(unnamed, -label);
  }
  const Shape wanted = labels_in(equation.substr(arrow + 2), unnamed);
  for (int i = 0; i < c.size(); ++i) {
    const Shape needed = c.size() == 2 ? wanted + operands[1 - i].labels : wanted;
    operands[i].sum_over(operands[i].places_of(operands[i].without(needed)));
  }
  const Labelled made = c.size() == 2 ? contracted(operands[0], operands[1], wanted) : operands[0];
  const Labelled result{{}, wanted};
  Tensor x = broadcast_in(made.x, sizes_at(made.x.shape, made.places_of(wanted)),
                          result.places_of(made.labels));
  const Shape firsts = result.places_of(wanted);
  for (int d = 0; d < x.rank(); ++d) x = firsts[d] == d ? x : on_diagonal(x, firsts[d], d);
  return x;
}

Tensor cross(X a, X b) {
  const auto turned = [](X x, int64_t by) {
    return concat({slice_along(x, -1, by, 3 - by), slice_along(x, -1, 0, by)}, -1);
  };
  return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1);
}

// How far each element of the matrices lies above the diagonal.
Tensor height(X x, DataType type = DataType::kInt32) {
  return iota(*x.code, x.shape, x.axis(-1), type) - iota(*x.code, x.shape, x.axis(-2), type);
}

Tensor band_part(Op& c) {
  const Tensor above = height(c[0], c[1].type);
  return select(((c[1] < 0) | (-above <= c[1])) & ((c[2] < 0) | (above <= c[2])), c[0], 0);
}

int64_t sole_diagonal(Op& c, int operand) {
  const Shape both = operand < c.size() ? c.integers(operand) : Shape{0};
  if (both.empty() || both.front() != both.back()) unsupported("it takes several diagonals");
  return both[0];
}

Tensor with_diagonal(X x, X diagonal, int64_t offset) {
  // Above the main diagonal, elements are counted by row.
  const Tensor column = expand(diagonal, diagonal.rank() - (offset < 0 ? 1 : 0));
  const int along = x.axis(offset < 0 ? -1 : -2);
  return select(equal(height(x), offset),
                pad_to(column, with_size(column.shape, along, x.shape[along])), x);
}

Tensor matrix_diag(Op& c) {
  const int64_t offset = sole_diagonal(c, 1);
  const int64_t least_rows = c[0].dim(-1) - std::min<int64_t>(offset, 0);
  const int64_t least_columns = c[0].dim(-1) + std::max<int64_t>(offset, 0);
  int64_t rows = c.size() > 2 ? c.integer(2) : -1;
  int64_t columns = c.size() > 2 ? c.integer(3) : -1;
  if (rows < 0 && columns < 0) rows = columns = std::max(least_rows, least_columns);
  const Shape shape = part_of(c[0].shape, 0, c[0].rank() - 1) +
                      Shape{rows < 0 ? least_rows : rows, columns < 0 ? least_columns : columns};
  return with_diagonal(broadcast_to(c.size() > 2 ? c[4] : c.code.number(0, c.type()), shape), c[0],
                       offset);
}

Tensor diagonal_of(X x, int64_t offset) {
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  const int64_t length = std::min(x.dim(-2) - row, x.dim(-1) - column);
  return gather(x, iota(*x.code, {length, 2}, 0) + x.code->integers({row, column}), x.axis(-2));
}

Tensor diag(X x) {
  return reshape(with_diagonal(full(*x.code, {x.size(), x.size()}, 0, x.type), flatten(x), 0),
                 x.shape + x.shape);
}

Tensor diag_part(X x) {
  const Shape half = part_of(x.shape, 0, x.rank() / 2);
  return reshape(diagonal_of(reshape(x, {product(half), product(half)}), 0), half);
}

Tensor cholesky(X x) {
  return select(height(x) <= 0, x.code->add("cholesky", {x}, x.type, x.shape, "lower = true"), 0);
}

Tensor triangular_solve(Op& c) {
  const Shape batch = common_batch(c[0], c[1]);
  const Tensor right = with_batch(c[1], batch);
  return c.code.add(
      "triangular_solve", {with_batch(c[0], batch), right}, c.type(), right.shape,
      fmt::format("left_side = true, lower = {}, unit_diagonal = false, transpose_a = "
                  "#stablehlo<transpose {}>",
                  c.flag("lower"), c.flag("adjoint") ? "ADJOINT" : "NO_TRANSPOSE"));
}

}  // namespace

Translations contraction_translations() {
  return {
      {"MatMul SparseMatMul", mat_mul},
      {"BatchMatMul BatchMatMulV2 BatchMatMulV3", batch_mat_mul},
      {"Einsum XlaEinsum", einsum},
      {"Cross", cross},
      {"MatrixBandPart", band_part},
      {"MatrixDiag MatrixDiagV2 MatrixDiagV3", matrix_diag},
      {"MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3",
       +[](Op& c) { return diagonal_of(c[0], sole_diagonal(c, 1)); }},
      {"MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3",
       +[](Op& c) { return with_diagonal(c[0], c[1], sole_diagonal(c, 2)); }},
      {"Diag", diag},
      {"DiagPart", diag_part},
      {"Cholesky", cholesky},
      {"MatrixTriangularSolve", triangular_solve},
  };
}

}  // namespace graphshard::hlo
