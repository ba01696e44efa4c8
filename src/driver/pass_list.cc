#include "driver/pass_list.h"

#include <vector>

#include "passes/prune.h"

namespace graphshard {

std::span<const Pass> all_passes() {
  static const std::vector<Pass> kPasses = {
      {"prune", "Remove the nodes and functions that no signature, saver or --fetch needs",
       prune_module},
  };
  return kPasses;
}

}  // namespace graphshard
