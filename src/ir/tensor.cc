#include "ir/tensor.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "support/error.h"
#include "support/wire.h"

namespace graphshard {
namespace {

enum Field : uint32_t {
  kType = 1,
  kShape = 2,
  kContent = 4,
  kFloats = 5,
  kDoubles = 6,
  kInts = 7,
  kStrings = 8,
  kComplexFloats = 9,
  kInt64s = 10,
  kBools = 11,
  kComplexDoubles = 12,
  kHalves = 13,
  kUint32s = 16,
  kUint64s = 17,
};

Field integer_field_of(DataType type) {
  switch (type) {
    case DataType::kInt64:
      return kInt64s;
    case DataType::kBool:
      return kBools;
    case DataType::kUint32:
      return kUint32s;
    case DataType::kUint64:
      return kUint64s;
    default:
      return kInts;
  }
}

template <typename Stored, typename Out>
void append_raw(std::string_view bytes, std::vector<Out>& values) {
  for (size_t at = 0; at + sizeof(Stored) <= bytes.size(); at += sizeof(Stored)) {
    Stored value;
    std::memcpy(&value, bytes.data() + at, sizeof value);
    values.push_back(static_cast<Out>(value));
  }
}

void append_raw_integers(DataType type, std::string_view bytes, std::vector<int64_t>& values) {
  switch (type) {
    case DataType::kInt8:
      return append_raw<int8_t>(bytes, values);
    case DataType::kInt16:
      return append_raw<int16_t>(bytes, values);
    case DataType::kUint16:
      return append_raw<uint16_t>(bytes, values);
    case DataType::kInt32:
      return append_raw<int32_t>(bytes, values);
    case DataType::kUint32:
      return append_raw<uint32_t>(bytes, values);
    case DataType::kInt64:
    case DataType::kUint64:
      return append_raw<int64_t>(bytes, values);
    default:
      return append_raw<uint8_t>(bytes, values);
  }
}

// A TensorProto may stop early: its last value then repeats.
template <typename T>
std::vector<T> filled(std::vector<T> values, const StaticShape& shape) {
  if (!shape.is_fully_known()) fail("a constant has the shape {}", shape.to_string());
  values.resize(shape.num_elements(), values.empty() ? T{} : T(values.back()));
  return values;
}

WireWriter header(DataType type, std::vector<int64_t> shape) {
  WireWriter out;
  out.integer(kType, static_cast<int>(type));
  out.bytes(kShape, StaticShape::of(std::move(shape)).encode());
  return out;
}

template <typename Stored>
std::string raw_reals(std::span<const double> values, bool complex) {
  std::string bytes;
  for (const double value : values) {
    const auto stored = static_cast<Stored>(value);
    bytes.append(reinterpret_cast<const char*>(&stored), sizeof stored);
    if (complex) bytes.append(sizeof stored, '\0');
  }
  return bytes;
}

int64_t bfloat16_bits(double value) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
}

int64_t half_bits(double value) {
  constexpr int64_t kInfinity = 0x7c00;
  const int64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return kInfinity | 0x200;
  if (std::abs(value) >= 65520) return sign | kInfinity;
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  // The mantissa's leading 1 carries into the exponent field.
  return sign | ((exponent + 14) * int64_t{1024} +
                 std::llrint(std::ldexp(std::abs(value), 10 - exponent)));
}

}  // namespace

DataType TensorView::type() const { return static_cast<DataType>(integer_field(bytes_, kType)); }

StaticShape TensorView::shape() const { return StaticShape::decode(bytes_field(bytes_, kShape)); }

std::vector<int64_t> TensorView::integers() const {
  const DataType dtype = type();
  std::vector<int64_t> values;
  for (WireReader in(bytes_); in.next();) {
    if (in.field() == kContent) append_raw_integers(dtype, in.bytes(), values);
    if (in.field() == integer_field_of(dtype)) {
      in.each_integer([&](int64_t value) { values.push_back(value); });
    }
  }
  return filled(std::move(values), shape());
}

std::vector<double> TensorView::reals() const {
  const bool single = type() == DataType::kFloat;
  std::vector<double> values;
  for (WireReader in(bytes_); in.next();) {
    if (in.field() != kContent && in.field() != (single ? kFloats : kDoubles)) continue;
    // An unpacked number is its one-byte tag and then the same bytes as in a packed run.
    const std::string_view run = in.is_delimited() ? in.bytes() : in.whole_field().substr(1);
    single ? append_raw<float>(run, values) : append_raw<double>(run, values);
  }
  return filled(std::move(values), shape());
}

std::optional<std::string> TensorView::sole_element() const {
  const auto size = static_cast<size_t>(byte_size(type()));
  if (size == 0) return std::nullopt;
  WireWriter scalar = header(type(), {});
  size_t numbers = 0;
  for (WireReader in(bytes_); in.next();) {
    if (in.field() < kContent) continue;
    if (in.field() == kContent) {
      const std::string_view all = in.bytes();
      if (all.size() < size || !all.starts_with(all.substr(size))) return std::nullopt;
      scalar.bytes(kContent, all.substr(0, size));
    } else if (in.field() == kFloats || in.field() == kDoubles) {
      const std::string_view run = in.is_delimited() ? in.bytes() : in.whole_field().substr(1);
      numbers += run.size() / size;
      scalar.bytes(in.field(), run);
    } else if (in.field() == kHalves || in.field() == integer_field_of(type())) {
      const uint32_t field = in.field();
      in.each_integer([&](int64_t value) {
        if (++numbers == 1) scalar.integer(field, value);
      });
    } else {
      return std::nullopt;
    }
    if (numbers > 1) return std::nullopt;
  }
  return scalar.take();
}

std::vector<std::string_view> TensorView::strings() const {
  std::vector<std::string_view> values = repeated_bytes(bytes_, kStrings);
  // As content, strings are all their lengths and then all their bytes.
  if (const std::string_view content = bytes_field(bytes_, kContent); !content.empty()) {
    const char* at = content.data();
    const char* end = at + content.size();
    std::vector<uint64_t> lengths;
    for (int64_t left = shape().num_elements(); left > 0; --left) {
      lengths.push_back(protozero::decode_varint(&at, end));
    }
    for (const uint64_t length : lengths) {
      if (length > static_cast<uint64_t>(end - at)) fail("a string constant is cut short");
      values.emplace_back(at, length);
      at += length;
    }
  }
  return filled(std::move(values), shape());
}

std::string encode_integers(DataType type, std::vector<int64_t> shape,
                            std::span<const int64_t> values) {
  return header(type, std::move(shape)).packed(integer_field_of(type), values).take();
}

std::string encode_reals(DataType type, std::vector<int64_t> shape,
                         std::span<const double> values) {
  WireWriter out = header(type, std::move(shape));
  const bool complex = is_complex(type);
  if (values.empty()) return out.take();
  if (type == DataType::kFloat || type == DataType::kComplex64) {
    return out.bytes(complex ? kComplexFloats : kFloats, raw_reals<float>(values, complex)).take();
  }
  if (type == DataType::kDouble || type == DataType::kComplex128) {
    return out.bytes(complex ? kComplexDoubles : kDoubles, raw_reals<double>(values, complex))
        .take();
  }
  const std::vector<int64_t> stored = mapped(values, [&](double value) {
    if (type == DataType::kHalf) return half_bits(value);
    return type == DataType::kBfloat16 ? bfloat16_bits(value) : static_cast<int64_t>(value);
  });
  return out.packed(is_floating(type) ? kHalves : integer_field_of(type), stored).take();
}

std::string encode_strings(std::vector<int64_t> shape, std::span<const std::string> values) {
  WireWriter out = header(DataType::kString, std::move(shape));
  for (const std::string& value : values) out.bytes(kStrings, value);
  return out.take();
}

}  // namespace graphshard
