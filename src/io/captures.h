#pragma once

#include <vector>

#include "io/model.h"
#include "io/object_graph.h"

namespace graphshard {

// The top-level value that stands for each object that `trace` captures: a variable's or a table's
// handle, a constant, or an asset's path, for which a node is added.
std::vector<Value> captured_values(Model& model, const ObjectGraph& objects,
                                   const ConcreteFunction& trace);

}  // namespace graphshard
