#include <cmath>
#include <numbers>

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

constexpr double kSeluScale = 1.0507009873554805;
constexpr double kSeluDepth = 1.7580993408473768;

Tensor is_nan(X x) { return differs(x, x); }
Tensor expm1(X x) { return unary("exponential_minus_one", x); }
Tensor log1p(X x) { return unary("log_plus_one", x); }
Tensor times_flag(X x, X flag) { return x * convert(flag, x.type); }
Tensor rounded(std::string_view op, X x) { return is_integer(x.type) ? x : unary(op, x); }
Tensor zero_where_zero(X x, X otherwise) { return select(equal(x, 0), 0, otherwise); }

Tensor divisor(Op& c) {
  if (is_integer(c.type())) c.require(differs(c[1], 0), "an integer is divided by zero");
  return c[1];
}

// Whether a division that rounds toward zero has rounded up.
Tensor overshoots(X rest, X y) { return differs(rest, 0) & differs(rest < 0, y < 0); }

Tensor floor_div(Op& c) {
  const Tensor quotient = c[0] / divisor(c);
  if (is_floating(c.type())) return unary("floor", quotient);
  return quotient - convert(overshoots(c[0] % c[1], c[1]), c.type());
}

Tensor floor_mod(Op& c) {
  const Tensor rest = c[0] % divisor(c);
  return select(overshoots(rest, c[1]), rest + c[1], rest);
}

Tensor truncate_div(Op& c) {
  const Tensor quotient = c[0] / divisor(c);
  return select(quotient < 0, rounded("ceil", quotient), rounded("floor", quotient));
}

Tensor pow(Op& c) {
  if (is_integer(c.type())) c.require(c[1] >= 0, "an integer is raised to a negative power");
  return power(c[0], c[1]);
}

Tensor shift(std::string_view op, X x, X count) {
  return binary(op, x, minimum(maximum(count, 0), 8 * byte_size(x.type) - 1));
}

Tensor add_n(Op& c) {
  Tensor total = c[0];
  for (X term : c.all(1)) {
    if (term.shape != total.shape) invalid("its operands' shapes differ");
    total = total + term;
  }
  return total;
}

Tensor compare_whole(Op& c, bool if_equal) {
  try {
    return compare(if_equal ? "EQ" : "NE", c[0], c[1]);
  } catch (const Invalid&) {
    if (c.flag("incompatible_shape_error")) throw;
    return c.code.number(if_equal ? 0 : 1, DataType::kBool);
  }
}

Tensor cast(Op& c) {
  if (c.flag("Truncate") && byte_size(c.type()) < byte_size(c[0].type) && is_floating(c.type()))
    unsupported("XLA rounds, and does not truncate");
  // XLA would turn a product with a converted flag into a choice, in which NaN times 0 is 0.
  const bool is_mask = c[0].type == DataType::kBool && is_floating(c.type());
  return convert(is_mask ? convert(c[0], DataType::kInt8) : c[0], c.type());
}

Tensor ensure_shape(Op& c) {
  const StaticShape wanted = c.attr("shape").shape();
  const auto fits = [](int64_t own, int64_t size) { return size < 0 || own == size; };
  if (wanted.dims && !std::ranges::equal(c[0].shape, *wanted.dims, fits))
    invalid("the shape {} is not {}", shape_text(c[0].shape), wanted.to_string());
  return c[0];
}

Tensor check_numerics(Op& c) {
  c.require(unary("is_finite", c[0]),
            fmt::format("{}: a tensor has NaN or Inf values", c.attr("message").string()));
  return c[0];
}

void assertion(Op& c) {
  std::string message = "assertion failed:";
  for (const Value part : c.node.inputs().subspan(1)) {
    const bool is_text = part.type() == DataType::kString && part.node->has_attr("value");
    const TensorView text = part.node->attr("value").tensor();
    message +=
        fmt::format(" {}", is_text && text.shape().num_elements() == 1 ? text.strings()[0] : "...");
  }
  c.require(c[0], message);
}

Tensor bias_add(Op& c) {
  const int channel = c[0].axis(c.attr("data_format").string() == "NCHW" ? 1 : -1);
  if (c[1].shape != Shape{c[0].shape[channel]}) invalid("it needs a bias for each channel");
  return c[0] + broadcast_in(c[1], c[0].shape, {channel});
}

Tensor bucketize(Op& c) {
  const DataType type = c[0].type == DataType::kDouble ? c[0].type : DataType::kFloat;
  const std::vector<float> given = c.attr("boundaries").reals();
  const std::vector<double> bounds(given.begin(), given.end());
  const Tensor limits =
      c.code.constant(TensorView(encode_reals(type, {std::ssize(bounds)}, bounds)));
  const Tensor is_past = !(expand(convert(c[0], type), c[0].rank()) < limits);
  return sum(convert(is_past, DataType::kInt32), {c[0].rank()});
}

// The range is moved so that zero is one of its steps.
Tensor fake_quantize(Op& c, X least, X most) {
  const double first = c.flag("narrow_range") ? 1 : 0;
  const double last = std::ldexp(1, static_cast<int>(c.attr("num_bits").integer())) - 1;
  const Tensor step = (most - least) / (last - first);
  const Tensor zero =
      unary("round_nearest_afz", minimum(maximum(first - least / step, first), last));
  const Tensor low = (first - zero) * step;
  const Tensor within = minimum(maximum(c[0], low), (last - zero) * step);
  const Tensor steps = unary("floor", (within - low) * ((last - first) / (most - least)) + 0.5);
  return select(equal(least, 0) & equal(most, 0), 0, steps * step + low);
}

}  // namespace

Translations elementwise_translations() {
  return {
      {"Identity DeepCopy PlaceholderWithDefault PreventGradient Snapshot StopGradient",
       +[](Op& c) -> Items { return {c.item(0)}; }},
      {"IdentityN",
       +[](Op& c) -> Items {
         return mapped(span_of(0, c.size()), [&](int i) { return c.item(i); });
       }},
      {"NoOp ControlTrigger", +[](Op&) {}},
      {"Assert", assertion},
      {"CheckNumerics CheckNumericsV2", check_numerics},
      {"EnsureShape", ensure_shape},
      {"Cast", cast},
      {"Bitcast", +[](Op& c) { return bitcast(c[0], c.type()); }},
      {"ZerosLike", +[](X x) { return like(x, 0); }},
      {"OnesLike", +[](X x) { return like(x, 1); }},
      {"ToBool",
       +[](X x) {
         return x.rank() == 0 ? convert(x, DataType::kBool)
                              : x.code->integer(x.size() > 0, DataType::kBool);
       }},

      {"Abs ComplexAbs", +[](X x) { return abs(x); }},
      {"Neg", "negate"},
      {"Sign", "sign"},
      {"Square", +[](X x) { return x * x; }},
      {"Sqrt", "sqrt"},
      {"Rsqrt", "rsqrt"},
      {"Reciprocal Inv", +[](X x) { return 1 / x; }},
      {"Exp", "exponential"},
      {"Expm1", "exponential_minus_one"},
      {"Log", "log"},
      {"Log1p", "log_plus_one"},
      {"Ceil", "ceil"},
      {"Floor", "floor"},
      {"Round Rint", +[](X x) { return rounded("round_nearest_even", x); }},
      {"Sin", "sine"},
      {"Cos", "cosine"},
      {"Tan", "chlo.tan"},
      {"Asin", "chlo.asin"},
      {"Acos", "chlo.acos"},
      {"Atan", "chlo.atan"},
      {"Sinh", "chlo.sinh"},
      {"Cosh", "chlo.cosh"},
      {"Tanh", "tanh"},
      {"Asinh", "chlo.asinh"},
      {"Acosh", "chlo.acosh"},
      {"Atanh", "chlo.atanh"},
      {"Erf", "chlo.erf"},
      {"Erfc", "chlo.erfc"},
      {"Erfinv", "chlo.erf_inv"},
      {"Ndtri", +[](X x) { return unary("chlo.erf_inv", 2 * x - 1) * std::numbers::sqrt2; }},
      {"Lgamma", "chlo.lgamma"},
      {"Digamma", "chlo.digamma"},
      {"BesselI1e", "chlo.bessel_i1e"},
      {"IsFinite", "is_finite"},
      {"IsNan", is_nan},
      {"IsInf", +[](X x) { return equal(abs(x), INFINITY); }},
      {"LogicalNot Invert", "not"},
      {"PopulationCount", +[](X x) { return convert(unary("popcnt", x), DataType::kUint8); }},
      {"Real", "real"},
      {"Imag", "imag"},
      {"Conj", conjugate},
      {"Angle", +[](X x) { return binary("atan2", unary("imag", x), unary("real", x)); }},
      {"Bucketize", bucketize},

      {"Sigmoid", "logistic"},
      {"Relu", +[](X x) { return maximum(x, 0); }},
      {"Relu6", +[](X x) { return minimum(maximum(x, 0), 6); }},
      {"LeakyRelu", +[](Op& c) { return select(c[0] > 0, c[0], c[0] * c.attr("alpha").real()); }},
      {"Elu", +[](X x) { return select(x < 0, expm1(x), x); }},
      {"Selu", +[](X x) { return select(x < 0, kSeluDepth * expm1(x), kSeluScale * x); }},
      {"Softplus", +[](X x) { return maximum(x, 0) + log1p(exp(-abs(x))); }},
      {"Softsign", +[](X x) { return x / (abs(x) + 1); }},
      {"SigmoidGrad", +[](X y, X dy) { return dy * conjugate(y * (1 - y)); }},
      {"TanhGrad", +[](X y, X dy) { return dy * conjugate(1 - y * y); }},
      {"SqrtGrad", +[](X y, X dy) { return 0.5 * dy / conjugate(y); }},
      {"RsqrtGrad", +[](X y, X dy) { return -0.5 * (dy * conjugate(y)) * conjugate(y * y); }},
      {"ReciprocalGrad InvGrad", +[](X y, X dy) { return -dy * conjugate(y * y); }},
      {"ReluGrad", +[](X dy, X x) { return times_flag(dy, x > 0); }},
      {"Relu6Grad", +[](X dy, X x) { return times_flag(dy, (x > 0) & (x < 6)); }},
      {"LeakyReluGrad",
       +[](Op& c) { return select(c[1] > 0, c[0], c[0] * c.attr("alpha").real()); }},
      {"EluGrad", +[](X dy, X y) { return select(y < 0, (y + 1) * dy, dy); }},
      {"SeluGrad", +[](X dy, X y) { return dy * select(y < 0, y + kSeluDepth, kSeluScale); }},
      {"SoftplusGrad", +[](X dy, X x) { return dy / (exp(-x) + 1); }},
      {"SoftsignGrad", +[](X dy, X x) { return dy / ((abs(x) + 1) * (abs(x) + 1)); }},

      {"Add AddV2", "add"},
      {"AddN AccumulateNV2", add_n},
      {"BiasAdd BiasAddV1", bias_add},
      {"Sub", "subtract"},
      {"Mul", "multiply"},
      {"MulNoNan", +[](X x, X y) { return zero_where_zero(y, x * y); }},
      {"Div RealDiv", +[](Op& c) { return c[0] / divisor(c); }},
      {"DivNoNan", +[](X x, X y) { return zero_where_zero(y, x / y); }},
      {"FloorDiv", floor_div},
      {"FloorMod", floor_mod},
      {"TruncateDiv", truncate_div},
      {"Mod TruncateMod", +[](Op& c) { return c[0] % divisor(c); }},
      {"Pow", pow},
      {"Maximum", "maximum"},
      {"Minimum", "minimum"},
      {"SquaredDifference", +[](X x, X y) { return conjugate(x - y) * (x - y); }},
      {"Xdivy", +[](X x, X y) { return zero_where_zero(x, x / y); }},
      {"Xlogy", +[](X x, X y) { return zero_where_zero(x, x * log(y)); }},
      {"Xlog1py", +[](X x, X y) { return zero_where_zero(x, x * log1p(y)); }},
      {"Atan2", "atan2"},
      {"Complex", "complex"},
      {"NextAfter", "chlo.next_after"},
      {"Polygamma", "chlo.polygamma"},
      {"Zeta", "chlo.zeta"},
      {"ClipByValue", +[](Op& c) { return maximum(minimum(c[0], c[2]), c[1]); }},
      {"FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
       +[](Op& c) { return fake_quantize(c, c[1], c[2]); }},
      {"FakeQuantWithMinMaxArgs",
       +[](Op& c) {
         const auto bound = [&](std::string_view key) {
           return c.code.number(c.attr(key).real(), c.type());
         };
         return fake_quantize(c, bound("min"), bound("max"));
       }},

      {"Equal", +[](Op& c) { return compare_whole(c, true); }},
      {"NotEqual", +[](Op& c) { return compare_whole(c, false); }},
      {"ApproximateEqual", +[](Op& c) { return abs(c[0] - c[1]) <= c.attr("tolerance").real(); }},
      {"Less", +[](X x, X y) { return x < y; }},
      {"LessEqual", +[](X x, X y) { return x <= y; }},
      {"Greater", +[](X x, X y) { return x > y; }},
      {"GreaterEqual", +[](X x, X y) { return x >= y; }},
      {"LogicalAnd BitwiseAnd", "and"},
      {"LogicalOr BitwiseOr", "or"},
      {"BitwiseXor", "xor"},
      {"LeftShift", +[](X x, X y) { return shift("shift_left", x, y); }},
      {"RightShift",
       +[](X x, X y) {
         const bool is_signed = type_name(x.type).starts_with('i');
         return shift(is_signed ? "shift_right_arithmetic" : "shift_right_logical", x, y);
       }},
      {"Select", +[](Op& c) { return select(with_trailing(c[0], c[1].rank()), c[1], c[2]); }},
      {"SelectV2", +[](Op& c) { return select(c[0], c[1], c[2]); }},
  };
}

}  // namespace graphshard::hlo
