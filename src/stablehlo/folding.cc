#include "stablehlo/folding.h"

#include <cmath>

namespace graphshard::hlo {
namespace {

// A constant may be a table with an item for each device.
constexpr int64_t kMostInTables = 1 << 16;
constexpr int64_t kMostIntegers = 256;
constexpr int64_t kMostReals = 8;

bool is_real(DataType type) { return type == DataType::kFloat || type == DataType::kDouble; }

int64_t most_elements(DataType type, int64_t integers) {
  return is_real(type) ? kMostReals : is_integer(type) || type == DataType::kBool ? integers : -1;
}

bool is_unsigned(DataType type) { return type_name(type).starts_with('u'); }

// Devices flush what is not normal in ways of their own.
Element rounded(DataType type, double value) {
  const double stored = type == DataType::kFloat ? static_cast<float>(value) : value;
  if (stored != 0 && !std::isnormal(static_cast<float>(stored))) return {};
  return std::bit_cast<int64_t>(stored);
}

int64_t wrapped(DataType type, uint64_t value) {
  const unsigned spare = 64 - 8 * byte_size(type);
  if (type == DataType::kBool) return static_cast<int64_t>(value & 1U);
  if (is_unsigned(type)) return static_cast<int64_t>(value << spare >> spare);
  return static_cast<int64_t>(value << spare) >> spare;
}

template <typename Number>
Element compared(std::string_view direction, Number x, Number y) {
  if (direction == "EQ" || direction == "NE") return (x == y) == (direction == "EQ");
  if (direction == "LT" || direction == "GE") return (x < y) == (direction == "LT");
  if (direction == "GT" || direction == "LE") return (x > y) == (direction == "GT");
  return {};
}

Element fold_reals(std::string_view op, DataType type, double x, double y) {
  if (std::isnan(x) || std::isnan(y)) return {};
  if (op == "add") return rounded(type, x + y);
  if (op == "subtract") return rounded(type, x - y);
  if (op == "multiply") return rounded(type, x * y);
  if (op == "divide") return rounded(type, x / y);
  if (op == "power") return rounded(type, std::pow(x, y));
  if (op == "remainder") return rounded(type, std::fmod(x, y));
  if (op == "maximum" || op == "minimum")
    return rounded(type, (x < y) == (op == "maximum") ? y : x);
  return compared(op, x, y);
}

}  // namespace

ByLane<Literal> literal_of(TensorView tensor) {
  if (tensor.shape().num_elements() > most_elements(tensor.type(), kMostInTables)) return {};
  if (is_real(tensor.type()))
    return ByLane<Literal>(
        {mapped(tensor.reals(), [&](double x) { return rounded(tensor.type(), x); })});
  const auto element = [&](int64_t x) -> Element {
    return tensor.type() == DataType::kBool ? x != 0 : wrapped(tensor.type(), x);
  };
  return ByLane<Literal>({mapped(tensor.integers(), element)});
}

bool is_complete(const Literal& literal) {
  return std::ranges::all_of(literal, &Element::has_value);
}

Element KnownOperands::at(size_t operand, int64_t offset) const {
  const ByLane<Literal>& known = operands_[operand].known;
  return known ? known.at(lane_).at(offset) : std::nullopt;
}

Element KnownOperands::at(size_t operand, const Shape& index) const {
  const Shape& shape = operands_[operand].shape;
  int64_t offset = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (index[d] < 0 || index[d] >= shape[d]) return {};
    offset = offset * shape[d] + index[d];
  }
  return at(operand, offset);
}

bool advance(Shape& index, const Shape& shape) {
  for (size_t d = shape.size(); d-- > 0;) {
    if (++index[d] < shape[d]) return true;
    index[d] = 0;
  }
  return false;
}

Tensor folded(Code& code, std::string_view op, const Tensors& operands, DataType type, Shape shape,
              std::string_view attrs, const Folder& folder, const std::vector<Region>& regions) {
  Tensor made = code.fresh(type, std::move(shape));
  const int64_t size = made.size();
  if (size == 0) return code.constant(TensorView(encode_integers(type, made.shape, {})));
  const auto is_known = [](const Tensor& x) { return static_cast<bool>(x.known); };
  if (size <= most_elements(type, kMostIntegers) &&
      (operands.empty() || std::ranges::any_of(operands, is_known))) {
    bool has_any = false;
    const auto compute = [&](int lane) {
      Literal literal;
      Shape index(made.shape.size());
      for (int64_t offset = 0; offset < size; ++offset, advance(index, made.shape))
        has_any |= literal.emplace_back(folder({operands, lane}, offset, index)).has_value();
      return literal;
    };
    const auto varies = [](const Tensor& x) { return x.known && !x.known.is_uniform(); };
    made.known = std::ranges::any_of(operands, varies) ? ByLane<Literal>::of(code.lanes(), compute)
                                                       : ByLane<Literal>({compute(0)});
    if (!has_any) made.known = {};
    if (made.known.is_uniform() && is_complete(made.known.at(0)))
      return code.constant(made.known.at(0), type, made.shape);
  }
  code.define({made}, op, operands, attrs, regions);
  return made;
}

Element fold_unary(std::string_view op, DataType type, Element x) {
  if (!x) return {};
  if (is_real(type)) {
    const double value = real_of(*x);
    if (op == "negate" || op == "abs") return rounded(type, op == "abs" ? std::abs(value) : -value);
    if (op == "floor" || op == "ceil")
      return rounded(type, op == "floor" ? std::floor(value) : std::ceil(value));
    if (op == "sqrt") return rounded(type, std::sqrt(value));
    return op == "round_nearest_even" ? rounded(type, std::nearbyint(value)) : std::nullopt;
  }
  const auto bits = static_cast<uint64_t>(*x);
  if (op == "negate" || op == "abs") return wrapped(type, op == "abs" && *x >= 0 ? bits : -bits);
  return op == "not" ? Element(wrapped(type, ~bits)) : std::nullopt;
}

Element fold_binary(std::string_view op, DataType type, Element x, Element y) {
  // So a loop's count has a bound, though its data may end it sooner.
  if (type == DataType::kBool && (op == "and" || op == "or")) {
    if (const Element decisive = op == "or"; x == decisive || y == decisive) return decisive;
  }
  if (!x || !y) return {};
  if (is_real(type)) return fold_reals(op, type, real_of(*x), real_of(*y));
  const auto a = static_cast<uint64_t>(*x);
  const auto b = static_cast<uint64_t>(*y);
  if (op == "add") return wrapped(type, a + b);
  if (op == "subtract") return wrapped(type, a - b);
  if (op == "multiply") return wrapped(type, a * b);
  if (op == "and" || op == "or" || op == "xor")
    return wrapped(type, op == "and" ? a & b : op == "or" ? a | b : a ^ b);
  if (type == DataType::kUint64) return compared(op, a, b);
  if (op == "maximum" || op == "minimum") return (*x < *y) == (op == "maximum") ? y : x;
  if (op != "divide" && op != "remainder") return compared(op, *x, *y);
  if (*y == 0 || *x == INT64_MIN) return {};
  return wrapped(type, op == "divide" ? *x / *y : *x % *y);
}

Element fold_conversion(DataType from, DataType to, Element x) {
  constexpr int64_t kLargestExact = int64_t{1} << 53;
  if (!x) return {};
  if (!is_real(from)) {
    if (!is_real(to)) return to == DataType::kBool ? *x != 0 : wrapped(to, *x);
    const bool is_exact = *x<kLargestExact&& * x>(is_unsigned(from) ? -1 : -kLargestExact);
    return is_exact ? rounded(to, static_cast<double>(*x)) : std::nullopt;
  }
  const double value = real_of(*x);
  if (is_real(to)) return rounded(to, value);
  if (to == DataType::kBool) return value != 0;
  if (!(std::abs(value) < kLargestExact)) return {};
  const auto whole = static_cast<int64_t>(value);
  return wrapped(to, whole) == whole ? Element(whole) : std::nullopt;
}

}  // namespace graphshard::hlo
