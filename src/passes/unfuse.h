#pragma once

#include "ir/graph.h"

namespace graphshard {

// Optimised graphs hold ops that do several things at once, such as `_FusedMatMul`. These become
// the ops that they were made of, which have rules. TensorFlow fuses them again on each device.
void unfuse_ops(Graph& graph);

// A BatchFunction joins the rows of several calls for its function, which may be most of the model.
inline bool is_batcher(const Node& node) { return node.is("BatchFunction"); }
// It becomes a plain call, which is then inlined and split.
void become_plain_call(Node& batcher);

}  // namespace graphshard
