// Moves a set of nodes into a function of its own.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/module.h"

namespace graphshard {

// Some nodes of one graph. It costs time and memory by their number, not by the graph's size.
class Subgraph {
 public:
  explicit Subgraph(std::vector<Node*> nodes);

  const std::vector<Node*>& nodes() const { return nodes_; }
  // Where `node` stands in `nodes()`, or -1.
  int position(const Node* node) const;
  bool contains(const Node* node) const { return position(node) >= 0; }

 private:
  std::vector<Node*> nodes_;
  // Positions by id: an array where the ids lie close together, else a map.
  uint32_t first_id_ = 0;
  std::vector<int> dense_;
  absl::flat_hash_map<uint32_t, int> sparse_;
};

// What crosses a subgraph's edge, each tensor or node once.
struct Boundary {
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  std::vector<Node*> control_inputs;  // Outside.
  // Inside: those that the outside waits for, and those that nothing uses.
  std::vector<Node*> control_outputs;
};

Boundary boundary_of(const Subgraph& subgraph);

// The type of the argument or result for this data edge. A reference that is only read crosses as a
// value, and an unknown op's output has the type that its consumer takes.
DataType crossing_type(Use use);

// Gives the value for an input that comes from outside the subgraph. `use` is of the original.
using OutsideInput = std::function<Value(Use use)>;

// Copies the nodes, and the edges among them, into another graph. Control edges that cross the
// boundary are left out. The copies are in the order of `subgraph.nodes()`.
std::vector<Node*> copy_subgraph(const Subgraph& subgraph, Graph& into,
                                 const OutsideInput& outside_input,
                                 std::string_view name_suffix = "");

// Moves the nodes of the subgraph, which must not be empty, into a new function, and returns the
// call that takes their place. Arguments and results are in the order of `boundary`, which the
// caller may sort. The nodes get new ids, so `subgraph` is of no more use.
Node* outline(const Subgraph& subgraph, const Boundary& boundary, std::string_view function_name,
              std::string_view call_name);

// What `outline` calls the argument or result for a tensor, before it is made legal.
std::string argument_name(Value input);
std::string result_name(Value output);

}  // namespace graphshard
