#include "stablehlo/code.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <bit>
#include <cmath>

#include "stablehlo/folding.h"
#include "support/wire.h"

namespace graphshard::hlo {
namespace {

std::string_view element_text(DataType type) {
  using enum DataType;
  constexpr std::pair<DataType, std::string_view> kNames[] = {
      {kFloat, "f32"},   {kInt32, "i32"},   {kInt64, "i64"},
      {kBool, "i1"},     {kDouble, "f64"},  {kHalf, "f16"},
      {kInt8, "i8"},     {kInt16, "i16"},   {kBfloat16, "bf16"},
      {kUint8, "ui8"},   {kUint16, "ui16"}, {kComplex64, "complex<f32>"},
      {kUint32, "ui32"}, {kUint64, "ui64"}, {kComplex128, "complex<f64>"}};
  for (const auto& [own, name] : kNames) {
    if (own == type) return name;
  }
  return {};
}

std::string names_text(const Tensors& tensors) {
  return absl::StrJoin(tensors, ", ", [](std::string* text, const Tensor& tensor) {
    absl::StrAppend(text, "%", tensor.id);
  });
}

std::string types_text(const Tensors& tensors) {
  return absl::StrJoin(tensors, ", ",
                       [](std::string* text, const Tensor& tensor) { *text += type_text(tensor); });
}

// In hexadecimal no digit of a float is lost. How flags are packed there differs between versions.
std::string dense_text(TensorView tensor, const Tensor& form) {
  if (form.size() == 0) return "";
  const std::string bytes = stored_bytes(tensor);
  const bool is_splat = std::ssize(bytes) == byte_size(form.type);
  if (form.type == DataType::kBool) {
    const auto flag = [](std::string* text, char byte) { *text += byte != 0 ? "true" : "false"; };
    return fmt::format(fmt::runtime(is_splat ? "{}" : "[{}]"), absl::StrJoin(bytes, ", ", flag));
  }
  return fmt::format("\"0x{}\"", absl::BytesToHexString(bytes));
}

}  // namespace

std::string stored_bytes(TensorView tensor) {
  const auto count = static_cast<size_t>(tensor.shape().num_elements());
  if (count == 0) return {};
  constexpr uint32_t kContent = 4;
  constexpr uint32_t kFieldsOfReals[] = {5, 6, 9, 12};
  constexpr uint32_t kFieldsOfIntegers[] = {7, 10, 11, 13, 16, 17};
  const auto size = static_cast<size_t>(byte_size(tensor.type()));
  std::string bytes;
  for (WireReader in(tensor.bytes()); in.next();) {
    if (in.field() == kContent || is_one_of(in.field(), kFieldsOfReals)) {
      bytes += in.is_delimited() ? in.bytes() : in.whole_field().substr(1);
    } else if (is_one_of(in.field(), kFieldsOfIntegers)) {
      in.each_integer([&](int64_t value) {
        bytes.append(std::bit_cast<std::array<char, sizeof value>>(value).data(),
                     std::min(size, sizeof value));
      });
    }
  }
  bytes.resize(std::clamp<size_t>(bytes.size() / size, 1, count) * size);
  if (std::string_view(bytes).starts_with(std::string_view(bytes).substr(size)))
    return bytes.substr(0, size);
  for (const std::string last = bytes.substr(bytes.size() - size); bytes.size() / size < count;)
    bytes += last;
  return bytes;
}

int64_t Tensor::size() const { return StaticShape::of(shape).num_elements(); }

int Tensor::axis(int64_t dimension) const {
  if (dimension < -rank() || dimension >= rank())
    invalid("the shape {} has no dimension {}", shape_text(shape), dimension);
  return static_cast<int>(dimension < 0 ? dimension + rank() : dimension);
}

bool is_supported(DataType type) { return !element_text(type).empty(); }

std::string shape_text(const Shape& shape) {
  return fmt::format("[{}]", absl::StrJoin(shape, ","));
}

std::string type_text(const Tensor& tensor) {
  std::string text = "tensor<";
  for (const int64_t size : tensor.shape) absl::StrAppend(&text, size, "x");
  return text.append(element_text(tensor.type)).append(">");
}

std::string list_text(const Shape& numbers) { return absl::StrJoin(numbers, ", "); }

std::string array_text(const Shape& numbers) {
  return numbers.empty() ? "array<i64>" : fmt::format("array<i64: {}>", list_text(numbers));
}

std::string matrix_text(const std::vector<Shape>& rows) {
  return fmt::format("dense<[[{}]]> : tensor<{}x{}xi64>",
                     absl::StrJoin(mapped(rows, list_text), "], ["), rows.size(), rows[0].size());
}

Tensor Code::fresh(DataType type, Shape shape) {
  if (!is_supported(type)) unsupported("XLA has no {} tensors", type_name(type));
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; }))
    invalid("the shape {} has a negative size", shape_text(shape));
  Tensor made;
  made.code = this;
  made.id = next_id_++;
  made.type = type;
  made.shape = std::move(shape);
  return made;
}

void Code::define(const Tensors& results, std::string_view op, const Tensors& operands,
                  std::string_view attrs, const std::vector<Region>& regions) {
  Statement made{mapped(results, &Tensor::id), mapped(operands, &Tensor::id), {}};
  made.text = fmt::format("{} = \"{}{}\"({})", names_text(results),
                          op.find('.') == std::string_view::npos ? "stablehlo." : "", op,
                          names_text(operands));
  for (const Region& region : regions) {
    absl::StrAppend(&made.text, &region == &regions.front() ? " (" : ", ", region.text,
                    &region == &regions.back() ? ")" : "");
    made.uses.insert(made.uses.end(), region.uses.begin(), region.uses.end());
  }
  if (!attrs.empty()) made.text += fmt::format(" {{{}}}", attrs);
  made.text += fmt::format(" : ({}) -> ({})\n", types_text(operands), types_text(results));
  block_->push_back(std::move(made));
}

Tensor Code::add(std::string_view op, const Tensors& operands, DataType type, Shape shape,
                 std::string_view attrs, const std::vector<Region>& regions) {
  Tensor made = fresh(type, std::move(shape));
  define({made}, op, operands, attrs, regions);
  return made;
}

Region Code::close(const Block& block, const Tensors& arguments, const Tensors& results,
                   std::string_view terminator) {
  absl::flat_hash_set<uint32_t> needed;
  for (const Tensor& result : results) needed.insert(result.id);
  std::vector<const Statement*> kept;
  for (auto statement = block.rbegin(); statement != block.rend(); ++statement) {
    size_t used = 0;
    for (const uint32_t id : statement->defines) used += needed.erase(id);
    if (used == 0) continue;
    kept.push_back(&*statement);
    needed.insert(statement->uses.begin(), statement->uses.end());
  }
  std::string text = "{\n";
  if (!arguments.empty()) {
    const auto declare = [](std::string* out, const Tensor& argument) {
      absl::StrAppend(out, "%", argument.id, ": ", type_text(argument));
    };
    absl::StrAppend(&text, "^entry(", absl::StrJoin(arguments, ", ", declare), "):\n");
  }
  for (auto statement = kept.rbegin(); statement != kept.rend(); ++statement)
    text += (*statement)->text;
  text += fmt::format("\"{}\"({}) : ({}) -> ()\n}}", terminator, names_text(results),
                      types_text(results));
  return {std::move(text), {needed.begin(), needed.end()}};
}

Region Code::lambda(const std::vector<DataType>& types,
                    const std::function<Tensors(const Tensors&)>& body) {
  Block block;
  const Within within(*this, block, lanes());
  const Tensors arguments = mapped(types, [&](DataType type) { return fresh(type, {}); });
  const Tensors results = body(arguments);
  return close(block, arguments, results);
}

Tensor Code::constant(TensorView tensor) {
  if (!tensor.shape().is_fully_known()) invalid("a constant has no shape");
  Tensor made = fresh(tensor.type(), tensor.shape().dims.value_or(Shape()));
  Tensor stored = made;
  if (made.type == DataType::kBool && made.rank() > 1) stored = fresh(made.type, {made.size()});
  define({stored}, "constant", {},
         fmt::format("value = dense<{}> : {}", dense_text(tensor, made), type_text(stored)));
  if (stored.id != made.id) define({made}, "reshape", {stored});
  made.known = literal_of(tensor);
  return made;
}

Tensor Code::constant(const Literal& literal, DataType type, Shape shape) {
  const Shape values = mapped(literal, [](Element element) { return element.value_or(0); });
  if (!is_floating(type))
    return constant(TensorView(encode_integers(type, std::move(shape), values)));
  return constant(TensorView(encode_reals(type, std::move(shape), mapped(values, real_of))));
}

Tensor Code::number(double value, DataType type) {
  return constant(TensorView(encode_reals(type, {}, std::array{value})));
}

Tensor Code::integer(int64_t value, DataType type) { return constant({value}, type, {}); }

Tensor Code::integers(const Shape& values, DataType type) {
  return constant({values.begin(), values.end()}, type, {std::ssize(values)});
}

}  // namespace graphshard::hlo
