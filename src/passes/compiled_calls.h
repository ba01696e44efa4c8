#pragma once

#include "analysis/compiled.h"

namespace graphshard {

// How the nodes within a call, a loop or a conditional are compiled.
Compiled compilation_within(const Node& owner);

// Gives `mark` to a node that was inlined from a compiled function, unless TensorFlow's own kernel
// is to run it. The checks that XLA ignores are taken out.
void mark_compiled(Node& node, Compiled mark);

}  // namespace graphshard
