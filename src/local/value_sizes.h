#pragma once

#include <vector>

#include "local/program.h"
#include "ops/traits.h"

namespace graphshard {

// Scalars and shapes are not worth an edge.
inline constexpr double kTinyBytes = 256;

inline bool reads_variable(const Node& node) { return node.is("ReadVariableOp"); }

inline bool is_view(const Node& node) {
  return has_trait(node, kAliasesOperand) && node.num_inputs() > 0;
}

// The bytes of a scheduled region's values. A size that only the run knows counts as the largest
// operand's.
class ValueSizes {
 public:
  ValueSizes(const LocalProgram& program, Function& region);

  double of(Value value) const { return bytes_[first_values_[value.node->id()] + value.index]; }
  double largest_operand(const Node& node) const;
  double of_results(Node& node) const;

  // Whether the node takes or frees enough of a device's memory for its place in the order to
  // matter.
  bool is_kernel(Node& node) const;

 private:
  void add(const LocalProgram& program, Node& node, double guess);

  std::vector<uint32_t> first_values_;  // By id.
  std::vector<double> bytes_;
};

}  // namespace graphshard
