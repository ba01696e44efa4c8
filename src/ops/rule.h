// How one node's work can be divided. Its loops are *factors*, as the letters of an einsum are;
// each dimension of each operand and result runs along one factor, or must stay unsplit.
#pragma once

#include "ops/dim.h"

namespace graphshard {

enum class Reduction : uint8_t { kNone, kAdd, kMul, kMin, kMax, kAll, kAny };

std::string_view reduction_name(Reduction reduction);
// `kNone` for any other word.
Reduction reduction_named(std::string_view word);

// Types for which every device has a kernel that adds.
inline bool is_summable(DataType type) {
  return is_floating(type) || is_complex(type) || type == DataType::kInt32 ||
         type == DataType::kInt64;
}

struct Factor {
  Dim size;
  // How the results that lack this factor combine across its shards.
  Reduction reduction = Reduction::kNone;
  // Splitting it takes the rule's own handler, not just the op on each shard.
  bool needs_code = false;
  // Its dimensions differ in size, as a convolution's input and output do.
  bool resizes = false;
  // The least size that the kernel takes. A smaller shard is padded with zeros.
  int64_t least = 0;
  // Shards are padded even if the whole dimension is empty: the kernel would crash, or leave its
  // result unset. Other kernels get the empty dimension, and do with it what they did before.
  bool pads_if_empty = false;
  // If more than 1, the op cuts a dimension of `size` into so many equal parts, or joins it of
  // them.
  int parts = 1;
};

inline constexpr int kWhole = -1;

// A dimension that is more than its factor.
struct DimDetail {
  int tensor;
  int dimension;
  Dim minor = 1;               // The dimension is the factor times this, the factor being major.
  bool may_broadcast = false;  // At run time its size is the factor's, or 1.
};

// An operand whose elements are the sizes of dimensions, and so differ for each shard.
struct ShapeOperand {
  struct Element {
    int factor;
    Dim size;
    Dim minor;
  };
  int operand;
  std::vector<Element> elements;
  // Negative elements stand for any size, and stay as they are.
  bool is_hint = false;
};

// How an op treats operands whose shards are still to be summed.
enum class Linearity : uint8_t {
  kNone,
  kInFirst,  // f(a + b, c) = f(a, c) + f(b, c)
  kSum,      // It adds its operands up.
};

struct Rule {
  using DimFactors = absl::InlinedVector<int8_t, 8>;

  absl::InlinedVector<Factor, 4> factors;
  // For each operand, then each result: the factor of each dimension; empty if none is split. For a
  // handle these are the dimensions of the tensor that it holds.
  absl::InlinedVector<DimFactors, 3> tensors;
  // The handles among them whose elements the op reads or writes.
  absl::InlinedVector<int, 2> handles;
  std::vector<DimDetail> details;
  std::vector<ShapeOperand> shape_operands;
  // The results and dimensions whose sizes are known only from the shapes noted in the file.
  std::vector<std::pair<int, int>> noted_sizes;
  // Names code in `spmd/handlers`, which runs if a factor that needs code is split.
  std::string_view handler;
  bool always_uses_handler = false;
  // The handler takes the operands in whatever layouts they have, and finds them for itself.
  bool takes_any_layout = false;
  Linearity linearity = Linearity::kNone;
  // Why the node has no rule and runs replicated; empty if it has one.
  std::string_view why_replicated;

  int factor_of(int tensor, int dimension) const {
    const DimFactors& dims = tensors[tensor];
    return static_cast<size_t>(dimension) < dims.size() ? dims[dimension] : kWhole;
  }
  // The first dimension of `tensor` along `factor`, or -1.
  int dimension_of(int tensor, int factor) const;
  bool holds_elements(int tensor) const { return is_one_of(tensor, handles); }
  DimDetail detail(int tensor, int dimension) const;
  // Whether a shard may hold a piece of each of so many parts of the factor, rather than one run.
  bool may_interleave(int factor, int parts) const;
  void forbid_split(int factor);
  void always_use(std::string_view name) {
    handler = name;
    always_uses_handler = true;
  }
  // The rule of the same op where it must run as it is, on replicated operands.
  Rule unsplit() const;
};

// The operand or result of a node, numbered as in a Rule.
inline Value tensor_of(Node& node, int tensor) {
  return tensor < node.num_inputs() ? node.input(tensor) : node.output(tensor - node.num_inputs());
}

}  // namespace graphshard
