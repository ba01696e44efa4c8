// The local program's collectives as StableHLO's, which need one shape on all devices.
#pragma once

#include "backend/stablehlo/entry_state.h"

namespace graphshard::hlo {

// The operands and the result have their padding.
Tensor write_collective(EntryState& entry, const Node& node, const Tensors& operands);
Tensor all_gather(EntryState& entry, X x, AxisList axes, int dimension);
// The least of all devices' numbers.
Tensor least_of_all(EntryState& entry, X number);
// The device's place along these axes.
Tensor shard_index(EntryState& entry, AxisList axes);

}  // namespace graphshard::hlo
