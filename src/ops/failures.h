// Which ops can raise an error at run time, running out of memory aside.
#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace graphshard {

enum class Failure : uint8_t {
  kNever,
  kIfShapesDiffer,   // Only if its operands' shapes do not fit together.
  kIfSizesAreWrong,  // The same, or if an operand that gives sizes or positions is wrong.
  kIfDivisorIsZero,  // The same as kIfShapesDiffer, but integers must not be divided by 0.
  kByValues,         // Such as an index out of range; also every op that is not listed.
};

Failure failure_of(const Node& node);

// Whether the node may fail although all shapes are right.
bool may_fail_by_values(const Node& node);

// Whether a node that cannot fail takes no longer than to read its operands, and has results that
// are not much smaller. Products and reductions do not.
bool is_light(const Node& node);

}  // namespace graphshard
