// The orders in which TensorFlow meets a function's nodes. They decide which argument, result or
// slot of a transfer a tensor gets.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// Each node's place, by id, when TensorFlow imports a function: it always takes the first node
// whose inputs it has, and the results last. A cycle is an error.
std::vector<uint32_t> import_ranks(Function& function);

enum class Direction : uint8_t { kToInputs, kToUsers };

// What `roots` reach, each node after those that it leads to. The greatest name is followed first.
std::vector<Node*> depth_first_by_name(const Graph& graph, const std::vector<Node*>& roots,
                                       Direction direction);

}  // namespace graphshard
