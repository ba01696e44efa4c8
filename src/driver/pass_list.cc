#include "driver/pass_list.h"

#include <vector>

#include "passes/inline.h"
#include "passes/prune.h"

namespace graphshard {

std::span<const Pass> all_passes() {
  static const std::vector<Pass> kPasses = {
      {"inline", "Replace plain calls by their bodies, keeping the order of side effects",
       inline_functions},
      {"prune", "Remove the nodes and functions that no signature, saver or --fetch needs",
       prune_module},
  };
  return kPasses;
}

}  // namespace graphshard
