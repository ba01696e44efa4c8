#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graphshard {

// TensorFlow's DataType, by its numbers. Values that are not listed pass through.
enum class DataType : int32_t {
  kInvalid = 0,
  kFloat = 1,
  kDouble = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 5,
  kInt8 = 6,
  kString = 7,
  kComplex64 = 8,
  kInt64 = 9,
  kBool = 10,
  kBfloat16 = 14,
  kUint16 = 17,
  kComplex128 = 18,
  kHalf = 19,
  kResource = 20,
  kVariant = 21,
  kUint32 = 22,
  kUint64 = 23,
};

bool is_ref(DataType type);
DataType as_ref(DataType type);
DataType without_ref(DataType type);
bool is_floating(DataType type);
bool is_complex(DataType type);
bool is_integer(DataType type);
// Bytes of one element; 0 for strings, resources and variants.
int byte_size(DataType type);

// "float32", "int64_ref": the names of TensorFlow's Python API.
std::string type_name(DataType type);
std::optional<DataType> parse_type(std::string_view name);

// A shape as files hold it: -1 for an unknown size, and no dims at all for an unknown rank.
struct StaticShape {
  std::optional<std::vector<int64_t>> dims;

  static StaticShape of(std::vector<int64_t> sizes) { return {std::move(sizes)}; }
  static StaticShape decode(std::string_view tensor_shape_proto);
  std::string encode() const;

  bool is_fully_known() const;
  // Saturates; -1 unless fully known.
  int64_t num_elements() const;
  // "[?,3]", or "[*]" for an unknown rank.
  std::string to_string() const;
  bool operator==(const StaticShape&) const = default;
};

}  // namespace graphshard
