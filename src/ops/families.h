// The op tables, one file each.
#pragma once

#include "ops/description.h"

namespace graphshard {

// For an op that takes a handle, and not the elements of what that holds.
inline void scalar_about(OpContext& c) {
  c.container(0);
  c.result(0, {});
}

OpFamily batched_ops();
OpFamily collection_ops();
OpFamily contraction_ops();
OpFamily elementwise_ops();
OpFamily image_ops();
OpFamily indexing_ops();
OpFamily linear_algebra_ops();
OpFamily normalization_ops();
OpFamily quantization_ops();
OpFamily random_ops();
OpFamily recurrent_ops();
OpFamily reduction_ops();
OpFamily segment_ops();
OpFamily shape_ops();
OpFamily slicing_ops();
OpFamily text_ops();
OpFamily unsplit_ops();
OpFamily variable_ops();
OpFamily window_ops();
std::vector<OpRow> opaque_ops();

}  // namespace graphshard
