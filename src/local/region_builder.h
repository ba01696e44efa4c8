// For the passes that put nodes of a local program into loops and conditionals of their own.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "ir/builder.h"
#include "local/devices.h"

namespace graphshard {

// Gives `devices` to `last`, and to the nodes from `first_id` on that it needs.
void set_devices_since(size_t first_id, Node& last, DeviceSet devices);

// What `make` builds, on these devices and for that node of the model.
template <typename Make>
Value build_on(Graph& graph, DeviceSet devices, const Node& purpose, const Make& make) {
  const size_t first_id = graph.id_limit();
  Builder builder(graph, purpose.name());
  builder.set_origin(purpose.origin());
  const Value made = make(builder);
  set_devices_since(first_id, *made.node, devices);
  return made;
}

// Whether TensorFlow takes such tensors out of a list. The others go in inside an optional.
bool can_be_listed(DataType type);
// A list with a number of slots, each of which holds a tensor of any shape.
Value new_list(Builder& b, DataType element, int64_t slots);
// A slot is an int32 scalar.
Value put_in_list(Builder& b, Value list, Value slot, Value element);
Value take_from_list(Builder& b, Value list, Value slot, DataType type);

// Stands for a tensor that nothing will read.
Value empty_tensor(Builder& b, DataType type);
// The same, to put in the slot of a list of such tensors.
Value empty_element(Builder& b, DataType type);

// The same op and attrs, shapes and work, without edges.
Node* add_twin(LocalProgram& program, Node& original, Graph& into);

// Sets a loop's or a conditional's attrs from its operands and regions as they are now.
void restate_types(Node& owner);

// Removes a node, and what the program's tables say of it.
void remove_node(LocalProgram& program, Node& node);

}  // namespace graphshard
