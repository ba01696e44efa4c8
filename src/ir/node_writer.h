#pragma once

#include <absl/container/flat_hash_map.h>

#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "support/wire.h"

namespace graphshard {

// Writes the nodes of one graph as NodeDefs.
class NodeWriter {
 public:
  explicit NodeWriter(const Graph& graph) : in_function_(graph.function() != nullptr) {}

  void write(const Node& node, uint32_t field, WireWriter& out);
  // How `user` names its input.
  std::string spelling(const Node& user, Value value);

 private:
  // What follows the source's name.
  std::string_view ending(const Node& user, Value value);
  std::string spell_ending(Value value);
  bool has_many_single_outputs(const OpSignature& op);

  bool in_function_;
  Arena texts_;
  // By the source's signature, or else the source, and the output's number.
  absl::flat_hash_map<std::pair<const void*, int>, std::string_view> endings_;
  absl::flat_hash_map<const OpSignature*, bool> are_all_single_;
  std::vector<std::string_view> input_endings_;
};

void copy_fields_except(std::string_view message, std::initializer_list<uint32_t> rewritten,
                        WireWriter& out);

}  // namespace graphshard
