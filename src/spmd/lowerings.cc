#include "spmd/lowerings.h"

#include <absl/container/flat_hash_map.h>

#include "support/error.h"

namespace graphshard {

Lowering find_lowering(std::string_view name) {
  static const auto kLowerings = [] {
    absl::flat_hash_map<std::string_view, Lowering> all;
    for (const LoweringTable& table :
         {checkpoint_lowerings(), indexing_lowerings(), normalization_lowerings(),
          random_lowerings(), reduction_lowerings(), shape_lowerings(), slicing_lowerings(),
          window_lowerings(), compiled_lowerings()}) {
      all.insert(table.begin(), table.end());
    }
    return all;
  }();
  const auto found = kLowerings.find(name);
  if (found == kLowerings.end()) fail("internal error: there is no lowering named '{}'", name);
  return found->second;
}

}  // namespace graphshard
