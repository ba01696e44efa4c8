// If, Case and While nodes.
#pragma once

#include <string_view>

#include "ir/module.h"

namespace graphshard {

// "If", "Case" or "While", for their stateless forms too; empty for any other op.
std::string_view functional_op(const Node& node);

// Unless TensorFlow lowers such a node to Switch and Merge, all of it runs on one device.
void allow_lowering(Node& node);

// Whether a loop's body gives its argument `index` back unchanged.
bool hands_on(Function& body, size_t index);

}  // namespace graphshard
