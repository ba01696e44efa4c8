// Small tensors are computed while their text is written, so that sizes which a program computes
// are known. Each primitive does that, and so all ops do.
#pragma once

#include <bit>

#include "stablehlo/code.h"

namespace graphshard::hlo {

inline double real_of(int64_t bits) { return std::bit_cast<double>(bits); }

ByLane<Literal> literal_of(TensorView tensor);
bool is_complete(const Literal& literal);

// What a lane knows of the operands.
class KnownOperands {
 public:
  KnownOperands(const Tensors& operands, int lane) : operands_(operands), lane_(lane) {}

  Element at(size_t operand, int64_t offset) const;
  // Unknown if the index is out of range.
  Element at(size_t operand, const Shape& index) const;

 private:
  const Tensors& operands_;
  int lane_;
};

// Gives a result's element from its offset and its index.
using Folder = std::function<Element(const KnownOperands&, int64_t, const Shape&)>;

// Adds a statement, or a constant if `folder` gives all lanes the same result.
Tensor folded(Code& code, std::string_view op, const Tensors& operands, DataType type, Shape shape,
              std::string_view attrs, const Folder& folder,
              const std::vector<Region>& regions = {});

// By StableHLO's names for the ops and for the directions of a comparison.
Element fold_unary(std::string_view op, DataType type, Element x);
Element fold_binary(std::string_view op, DataType type, Element x, Element y);
Element fold_conversion(DataType from, DataType to, Element x);

// Moves on in row-major order. False after the last index.
bool advance(Shape& index, const Shape& shape);

}  // namespace graphshard::hlo
