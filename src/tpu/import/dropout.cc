// A dropout has had three forms, each within a name scope of its own:
//   x / keep * floor(keep + uniform)
//   x * scale * cast(uniform >= rate)
//   where(uniform >= rate, x * scale, 0)
#include "tpu/import/dropout.h"

#include <absl/container/flat_hash_set.h>

#include "ir/diagnostics.h"
#include "passes/rewiring.h"

namespace graphshard {
namespace {

template <size_t kCount>
bool is_any(const Node& node, const std::array<const char*, kCount>& ops) {
  return is_one_of(node.op(), ops);
}

std::string_view scope_of(const Node& node) {
  return node.name().substr(0, node.name().rfind('/') + 1);
}

// `tf.random.uniform` scales and shifts what its kernel draws.
bool is_uniform(Value value, int depth = 3) {
  const Node& node = *value.node;
  if (is_any(node,
             std::array{"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}))
    return true;
  return depth > 0 && is_any(node, std::array{"Add", "AddV2", "Mul"}) &&
         std::ranges::any_of(node.inputs(),
                             [&](Value input) { return is_uniform(input, depth - 1); });
}

// The node that decides which elements are kept, if `value` is such a mask.
Node* decider_of(Value value) {
  Node& node = *value.node;
  if (node.is("Cast")) return decider_of(node.input(0));
  return is_any(node, std::array{"Floor", "GreaterEqual"}) && is_uniform(node.input(0)) ? &node
                                                                                        : nullptr;
}

// What a dropout is applied to, if the node ends one.
Value input_of_dropout(const Node& node) {
  const bool selects = is_any(node, std::array{"Select", "SelectV2"});
  if (!selects && !node.is("Mul")) return {};
  const Node* decider = decider_of(node.input(selects ? 0 : 1));
  const Node& scaled = *node.input(selects ? 1 : 0).node;
  const bool is_one_scope = decider != nullptr && !scope_of(node).empty() &&
                            scope_of(*decider) == scope_of(node) &&
                            scope_of(scaled) == scope_of(node);
  return is_one_scope && is_any(scaled, std::array{"Div", "Mul", "RealDiv"}) ? scaled.input(0)
                                                                             : Value();
}

}  // namespace

int remove_dropouts(const std::vector<Node*>& nodes) {
  const absl::flat_hash_set<const Node*> needed(nodes.begin(), nodes.end());
  int count = 0;
  for (Node* node : nodes) {
    const Value input = input_of_dropout(*node);
    if (!input) continue;
    for (const Use use : uses_of(node->input(node->num_inputs() == 2 ? 1 : 0))) {
      if (use.user != node && needed.contains(use.user))
        fail_at(*use.user, "--no-dropout is for inference, but this op needs the mask of '{}'",
                node->name());
    }
    become_identity(*node, {input});
    ++count;
  }
  return count;
}

}  // namespace graphshard
