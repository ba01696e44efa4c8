#pragma once

#include "local/program.h"

namespace graphshard {

// TensorFlow cannot hand a quantized tensor to a loop's next iteration. So one that a loop only
// reads enters it as plain integers.
void unquantize_loop_operands(LocalProgram& program);

}  // namespace graphshard
