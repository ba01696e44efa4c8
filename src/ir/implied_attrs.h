#pragma once

#include "ir/builder.h"

namespace graphshard {

// The attrs that a node lacks but that follow from what it has: types and counts from its inputs, a
// constant's type from its value, a call's result types from its function. Those that equal the
// op's default, or that cannot be told, are left out.
NewAttrs implied_attrs(const Node& node);

}  // namespace graphshard
