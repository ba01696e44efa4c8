#include "ops/rule.h"

#include <array>

namespace graphshard {

constexpr std::array<std::string_view, 7> kReductionNames = {"",    "sum", "prod", "min",
                                                             "max", "all", "any"};

std::string_view reduction_name(Reduction reduction) {
  return kReductionNames[static_cast<size_t>(reduction)];
}

Reduction reduction_named(std::string_view word) {
  const auto* found = std::ranges::find(kReductionNames, word);
  return static_cast<Reduction>(found == kReductionNames.end() ? 0
                                                               : found - kReductionNames.begin());
}

int Rule::dimension_of(int tensor, int factor) const {
  const auto* found = std::ranges::find(tensors[tensor], factor);
  return found == tensors[tensor].end() ? -1 : static_cast<int>(found - tensors[tensor].begin());
}

// An op that needs no code along a factor does not care in which order its elements come.
bool Rule::may_interleave(int factor, int parts) const {
  const Factor& own = factors[factor];
  if (own.parts > 1) return own.parts == parts;
  const auto is_along = [&](const DimDetail& d) {
    return factor_of(d.tensor, d.dimension) == factor;
  };
  const bool has_own_code = always_uses_handler && handler != "broadcast_gradient";
  return !has_own_code && !own.needs_code && !own.resizes &&
         std::ranges::none_of(details, is_along);
}

void Rule::forbid_split(int factor) {
  for (DimFactors& dims : tensors) std::ranges::replace(dims, factor, int8_t{kWhole});
  for (ShapeOperand& shape : shape_operands) {
    for (ShapeOperand::Element& element : shape.elements) {
      if (element.factor == factor) element.factor = kWhole;
    }
  }
}

DimDetail Rule::detail(int tensor, int dimension) const {
  for (const DimDetail& known : details) {
    if (known.tensor == tensor && known.dimension == dimension) return known;
  }
  return {tensor, dimension};
}

Rule Rule::unsplit() const {
  Rule rule;
  rule.tensors.resize(tensors.size());
  rule.handles = handles;
  rule.noted_sizes = noted_sizes;
  rule.why_replicated = why_replicated;
  return rule;
}

}  // namespace graphshard
