// Which nodes of a graph stand for a reference variable, and what each does with it.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// With this shared name, a VarHandleOp makes a new variable each time that it runs.
inline constexpr std::string_view kAnonymousVariable = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";

bool is_reference_variable(const Node& node);

// The op that does the same to a resource variable; null if there is none.
const OpSignature* resource_twin(const Node& node);

enum class ReferenceRole : uint8_t {
  kNone,  // It may read a variable's value.
  kVariable,
  kForward,  // Its outputs share the variable's buffer: Identity, Switch, Enter, RefMerge, ...
  kWrite,    // It changes the variable, and its output shares the buffer.
  kAccess,   // It needs the reference and gives a plain value, as IsVariableInitialized does.
};

// Describes the graph as it was when this was made.
class VariableReferences {
 public:
  // A kept node may be fed, so it forwards nothing unless its op is one for references.
  VariableReferences(const Graph& graph, std::span<const std::string> kept_nodes);

  const std::vector<Node*>& order() const { return order_; }  // Topological.
  ReferenceRole role(const Node& node) const;
  bool is_kept(const Node& node) const { return kept_.contains(&node); }
  bool shares_buffer(Value value) const;
  // The variable behind such a value; null where it may be any of several.
  Node* variable_of(Value value) const { return variables_[value.node->id()]; }
  bool is_written(Value value) const;

 private:
  ReferenceRole role_of_consumer(const Node& node) const;
  void note_write(const Node* variable);

  std::vector<Node*> order_;
  std::vector<ReferenceRole> roles_;
  std::vector<Node*> variables_;
  absl::flat_hash_set<const Node*> kept_;
  absl::flat_hash_set<std::string_view> written_;  // By shared name.
  bool any_may_be_written_ = false;
};

// The name under which TensorFlow keeps the variable.
std::string_view shared_name_of(const Node& variable);

}  // namespace graphshard
