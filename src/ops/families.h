// The op tables, one file each.
#pragma once

#include "ops/description.h"

namespace graphshard {

OpFamily batched_ops();
OpFamily collection_ops();
OpFamily contraction_ops();
OpFamily elementwise_ops();
OpFamily indexing_ops();
OpFamily normalization_ops();
OpFamily random_ops();
OpFamily reduction_ops();
OpFamily shape_ops();
OpFamily slicing_ops();
OpFamily unsplit_ops();
OpFamily variable_ops();
OpFamily window_ops();

}  // namespace graphshard
