// Loops and conditionals. The state that their regions write joins their results.
#pragma once

#include "backend/stablehlo/scope.h"

namespace graphshard::hlo {

Items write_conditional(Scope& scope, Node& conditional, const Items& operands);
Items write_loop(Scope& scope, Node& loop, Items operands);

}  // namespace graphshard::hlo
