// Where the variables lie in a checkpoint, for a runner that has no saver to run.
#pragma once

#include <string>
#include <vector>

#include "analysis/program.h"

namespace graphshard::hlo {

struct StoredTensor {
  std::string key;
  // "50 6 17,17:0,6" for a part of a partitioned variable; else empty.
  std::string slice;
  // The variable that gets it as it is, or -1.
  int variable = -1;
};

// All that the global program's saver restores.
std::vector<StoredTensor> stored_tensors(const Program& program);

}  // namespace graphshard::hlo
