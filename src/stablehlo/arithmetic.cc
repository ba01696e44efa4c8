// The primitives that compute: on elements, and by reduction.
#include <cmath>

#include "stablehlo/folding.h"
#include "stablehlo/primitives.h"

namespace graphshard::hlo {
namespace {

// Of one type and one shape.
Tensors matched(X x, X y, const Shape& at_least = {}) {
  X typed = x.code != nullptr ? x : y;
  const Shape shape = broadcast_shape(broadcast_shape(x.shape, y.shape), at_least);
  return mapped(Tensors{x, y}, [&](X own) {
    if (own.code == nullptr) return full(*typed.code, shape, own.number, typed.type);
    if (own.type != typed.type)
      invalid("its operands are {} and {}", type_name(typed.type), type_name(own.type));
    return broadcast_to(own, shape);
  });
}

Tensor pairwise(std::string_view op, std::string_view rule, X x, X y, std::string_view attrs) {
  const Tensors both = matched(x, y);
  const DataType type = both[0].type;
  return folded(*both[0].code, op, both, op == rule ? type : DataType::kBool, both[0].shape, attrs,
                [&](const KnownOperands& known, int64_t offset, const Shape&) {
                  return fold_binary(rule, type, known.at(0, offset), known.at(1, offset));
                });
}

DataType real_type(DataType type) {
  if (!is_complex(type)) return type;
  return type == DataType::kComplex64 ? DataType::kFloat : DataType::kDouble;
}

bool has_sign(DataType type) {
  return type != DataType::kBool && !type_name(type).starts_with('u');
}

}  // namespace

bool is_known(X x) {
  return x.known && (x.known.is_uniform() ? is_complete(x.known.at(0))
                                          : std::ranges::all_of(x.code->lanes(), [&](int lane) {
                                              return is_complete(x.known.at(lane));
                                            }));
}

Shape integers_of(X x) {
  if (!is_known(x)) unsupported("a shape depends on the values of tensors");
  return mapped(x.known.of_all(x.code->lanes()), [](Element each) { return each.value_or(0); });
}

double real_of_scalar(X x) {
  if (x.size() != 1) invalid("it needs a scalar, not {}", shape_text(x.shape));
  const int64_t value = integers_of(x)[0];
  return is_floating(x.type) ? real_of(value) : static_cast<double>(value);
}

bool is_surely_true(X x) {
  const auto holds = [&](int lane) {
    return std::ranges::all_of(x.known.at(lane), [](Element each) { return each == 1; });
  };
  return x.known && (x.known.is_uniform() ? holds(0) : std::ranges::all_of(x.code->lanes(), holds));
}

Tensor full(Code& code, const Shape& shape, double value, DataType type) {
  return broadcast_to(code.number(value, type), shape);
}

Tensor like(X x, double value) { return full(*x.code, x.shape, value, x.type); }

Tensor iota(Code& code, const Shape& shape, int dimension, DataType type) {
  return folded(code, "iota", {}, type, shape, fmt::format("iota_dimension = {} : i64", dimension),
                [&](const KnownOperands&, int64_t, const Shape& index) {
                  return fold_conversion(DataType::kInt64, type, index[dimension]);
                });
}

Tensor by_lane(Code& code, const Shape& shape, const std::function<Shape(int)>& elements) {
  const auto known = ByLane<Literal>::of(code.lanes(), [&](int lane) {
    const Shape own = elements(lane);
    return Literal(own.begin(), own.end());
  });
  if (known.is_uniform()) return code.constant(known.at(0), DataType::kInt32, shape);
  Literal table;
  const int count = code.lanes().back() + 1;
  for (int lane = 0; lane < count; ++lane) {
    table.insert(table.end(), known.at(lane).begin(), known.at(lane).end());
    table.resize((lane + 1) * product(shape));
  }
  Tensor own = take(code.constant(table, DataType::kInt32, Shape{count} + shape), code.lane);
  own.known = known;
  return own;
}

Tensor highest(Code& code, DataType type) {
  if (is_floating(type)) return code.number(INFINITY, type);
  return code.integer(has_sign(type) ? INT64_MAX >> (64 - 8 * byte_size(type)) : -1, type);
}

Tensor lowest(Code& code, DataType type) {
  return is_floating(type) ? code.number(-INFINITY, type) : !highest(code, type);
}

Tensor unary(std::string_view op, X x) {
  const bool gives_real = op == "abs" || op == "real" || op == "imag";
  const DataType type = op == "is_finite" ? DataType::kBool
                        : gives_real      ? real_type(x.type)
                                          : x.type;
  return folded(*x.code, op, {x}, type, x.shape, {},
                [&](const KnownOperands& known, int64_t offset, const Shape&) {
                  return fold_unary(op, x.type, known.at(0, offset));
                });
}

Tensor abs(X x) { return has_sign(x.type) ? unary("abs", x) : x; }

Tensor binary(std::string_view op, X x, X y) {
  if (op != "complex") return pairwise(op, op, x, y, {});
  const Tensors both = matched(x, y);
  const bool is_single = both[0].type == DataType::kFloat;
  return both[0].code->add(op, both, is_single ? DataType::kComplex64 : DataType::kComplex128,
                           both[0].shape);
}

Tensor compare(std::string_view direction, X x, X y) {
  return pairwise(
      "compare", direction, x, y,
      fmt::format("comparison_direction = #stablehlo<comparison_direction {}>", direction));
}

Tensor select(X condition, X if_true, X if_false) {
  const Tensors both = matched(if_true, if_false, condition.shape);
  if (is_surely_true(condition)) return both[0];
  return folded(*condition.code, "select",
                {broadcast_to(condition, both[0].shape), both[0], both[1]}, both[0].type,
                both[0].shape, {},
                [](const KnownOperands& known, int64_t offset, const Shape&) -> Element {
                  const Element flag = known.at(0, offset);
                  return flag ? known.at(*flag != 0 ? 1 : 2, offset) : std::nullopt;
                });
}

Tensor convert(X x, DataType type) {
  if (x.type == type) return x;
  if (type == DataType::kBool && is_complex(x.type)) return differs(unary("real", x), 0);
  if (is_complex(x.type) && !is_complex(type)) return convert(unary("real", x), type);
  return folded(*x.code, "convert", {x}, type, x.shape, {},
                [&](const KnownOperands& known, int64_t offset, const Shape&) {
                  return fold_conversion(x.type, type, known.at(0, offset));
                });
}

Tensor bitcast(X x, DataType type) {
  if (x.type == type) return x;
  if (is_complex(x.type)) {
    const Tensor parts = stack({unary("real", x), unary("imag", x)}, x.rank());
    const int ratio = byte_size(x.type) / byte_size(type);
    return reshape(bitcast(parts, type), ratio > 1 ? x.shape + Shape{ratio} : x.shape);
  }
  if (is_complex(type) || type == DataType::kBool || x.type == DataType::kBool)
    unsupported("XLA cannot read the bits of {} as {}", type_name(x.type), type_name(type));
  const int from = byte_size(x.type);
  const int to = byte_size(type);
  if (from == to && is_integer(x.type) && is_integer(type)) return convert(x, type);
  if (from < to && x.dim(-1) != to / from) invalid("the last dimension must be {}", to / from);
  const Shape shape = from < to   ? part_of(x.shape, 0, x.rank() - 1)
                      : from > to ? x.shape + Shape{from / to}
                                  : x.shape;
  return x.code->add("bitcast_convert", {x}, type, shape);
}

Tensor widened(X x) {
  return is_floating(x.type) && byte_size(x.type) == 2 ? convert(x, DataType::kFloat) : x;
}

Tensor conjugate(X x) {
  return is_complex(x.type) ? binary("complex", unary("real", x), -unary("imag", x)) : x;
}

Tensor neutral(Code& code, std::string_view op, DataType type) {
  if (op == "maximum") return lowest(code, type);
  if (op == "minimum") return highest(code, type);
  return code.number(op == "multiply" || op == "and" ? 1 : 0, type);
}

Region combiner(Code& code, std::string_view op, DataType type) {
  return code.lambda({type, type}, [&](const Tensors& both) -> Tensors {
    return {op.empty() ? both[1] : binary(op, both[0], both[1])};
  });
}

Tensor reduce(std::string_view op, X x, const Shape& dimensions, bool keeps_dimensions) {
  if (dimensions.empty()) return x;
  Code& code = *x.code;
  const Tensor wide = widened(x);
  const Shape kept = other_dimensions(x.rank(), dimensions);
  const Shape lengths = sizes_at(x.shape, dimensions);
  const auto fold = [&](const KnownOperands& known, int64_t, const Shape& index) -> Element {
    if (!wide.known || is_floating(x.type)) return {};
    Element total = known.at(1, 0);
    Shape at(x.rank());
    for (size_t d = 0; d < kept.size(); ++d) at[kept[d]] = index[d];
    Shape inner(dimensions.size());
    for (bool has_more = product(lengths) > 0; has_more; has_more = advance(inner, lengths)) {
      for (size_t d = 0; d < inner.size(); ++d) at[dimensions[d]] = inner[d];
      total = fold_binary(op, x.type, total, known.at(0, at));
    }
    return total;
  };
  const Tensor total = folded(code, "reduce", {wide, neutral(code, op, wide.type)}, wide.type,
                              sizes_at(x.shape, kept), "dimensions = " + array_text(dimensions),
                              fold, {combiner(code, op, wide.type)});
  Shape shape = x.shape;
  for (const int64_t d : dimensions) shape[d] = 1;
  return convert(keeps_dimensions ? reshape(total, shape) : total, x.type);
}

Tensors sort(const Tensors& tensors, int dimension, bool is_descending) {
  Code& code = *tensors[0].code;
  std::vector<DataType> types;
  for (X x : tensors) types.insert(types.end(), 2, x.type);
  const Region comes_first = code.lambda(types, [&](const Tensors& pairs) -> Tensors {
    X low = pairs[is_descending ? 1 : 0];
    X high = pairs[is_descending ? 0 : 1];
    if (!is_floating(low.type)) return {low < high};
    return {(low < high) | (equal(low, low) & differs(high, high))};
  });
  Tensors sorted = mapped(tensors, [&](X x) { return code.fresh(x.type, x.shape); });
  code.define(sorted, "sort", tensors,
              fmt::format("dimension = {} : i64, is_stable = true", dimension), {comes_first});
  return sorted;
}

Tensor dot(X x, X y, const Shape& x_summed, const Shape& y_summed, const Shape& x_batch,
           const Shape& y_batch) {
  if (sizes_at(x.shape, x_batch + x_summed) != sizes_at(y.shape, y_batch + y_summed))
    invalid("the shapes {} and {} do not fit", shape_text(x.shape), shape_text(y.shape));
  const Shape shape = sizes_at(x.shape, x_batch + other_dimensions(x.rank(), x_batch + x_summed)) +
                      sizes_at(y.shape, other_dimensions(y.rank(), y_batch + y_summed));
  if (x.size() == 0 || y.size() == 0) return full(*x.code, shape, 0, x.type);
  return x.code->add(
      "dot_general", {x, y}, x.type, shape,
      fmt::format("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{}], "
                  "rhs_batching_dimensions = [{}], lhs_contracting_dimensions = [{}], "
                  "rhs_contracting_dimensions = [{}]>",
                  list_text(x_batch), list_text(y_batch), list_text(x_summed),
                  list_text(y_summed)));
}

Tensors repeat(const Tensors& initial, const std::function<Tensor(const Tensors&)>& goes_on,
               const std::function<Tensors(const Tensors&)>& body) {
  Code& code = *initial[0].code;
  const auto alike = [&] {
    return mapped(initial, [&](X x) { return code.fresh(x.type, x.shape); });
  };
  const auto region = [&](const std::function<Tensors(const Tensors&)>& write) {
    Block block;
    const Code::Within within(code, block, code.lanes());
    const Tensors arguments = alike();
    const Tensors results = write(arguments);
    return Code::close(block, arguments, results);
  };
  Tensors last = alike();
  code.define(
      last, "while", initial, {},
      {region([&](const Tensors& now) -> Tensors { return {goes_on(now)}; }), region(body)});
  return last;
}

}  // namespace graphshard::hlo
