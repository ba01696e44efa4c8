#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/types.h"

namespace graphshard {

// A TensorProto, decoded only as far as it is asked.
class TensorView {
 public:
  explicit TensorView(std::string_view tensor_proto) : bytes_(tensor_proto) {}

  std::string_view bytes() const { return bytes_; }
  DataType type() const;
  StaticShape shape() const;

  // All elements, in row-major order. A few bytes can claim any size: check the shape first.
  std::vector<int64_t> integers() const;  // Integer and bool tensors.
  std::vector<double> reals() const;      // float32 and float64 tensors.
  std::vector<std::string_view> strings() const;
  // A scalar's TensorProto, if this is a tensor of numbers that are all stored as equal.
  std::optional<std::string> sole_element() const;

 private:
  std::string_view bytes_;
};

// TensorProto bytes. A single value fills the whole shape; none fills it with zeros.
std::string encode_integers(DataType type, std::vector<int64_t> shape,
                            std::span<const int64_t> values);
// For any numeric or bool type.
std::string encode_reals(DataType type, std::vector<int64_t> shape, std::span<const double> values);
std::string encode_strings(std::vector<int64_t> shape, std::span<const std::string> values);

}  // namespace graphshard
