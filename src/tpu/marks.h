// The attrs by which TensorFlow marks the parts of a TPU graph.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

// The cluster that a node belongs to.
inline constexpr std::string_view kClusterMark = "_tpu_replicate";
// The group of host work that a member of a cluster belongs to.
inline constexpr std::string_view kHostMark = "_xla_outside_compilation";
// On a NoOp outside the cluster, in the same loop or branch as the cluster.
inline constexpr std::string_view kPivotMark = "_pivot_for_cluster";
// On a cluster's call or `_TPUReplicate`: where those groups start among the function's arguments.
inline constexpr std::string_view kVariableStart = "_variable_start_index";
inline constexpr std::string_view kConstantStart = "_guaranteed_const_start_index";
// On the host node that provides a lifted resource. Its `kHostMark` names the resource.
inline constexpr std::string_view kLiftedSourceMark = "_xla_is_lifted_arg";
// On a placeholder for a lifted resource: that name.
inline constexpr std::string_view kLiftedUseMark = "_xla_lifted_arg_oc";
inline constexpr std::string_view kInferredShapes = "_xla_inferred_shapes";

inline bool is_host_work(const Node& node) { return node.has_attr(kHostMark); }

inline bool has_no_inputs(const Node& node) {
  return node.inputs().empty() && node.controls().empty();
}

inline bool name_is_less(const Node* a, const Node* b) { return a->name() < b->name(); }

inline void sort_by_name(std::vector<Node*>& nodes) {
  std::sort(nodes.begin(), nodes.end(), name_is_less);
}

// Writes the op's defaults into the node, for when its attrs outlive the op.
inline void spell_out_defaults(Node& node) {
  for (const AttrSignature& declared : node.signature()->attrs) {
    if (declared.default_value.present() && !node.has_attr(declared.name)) {
      node.set_attr(declared.name, attr::copy(declared.default_value));
    }
  }
}

}  // namespace graphshard
