#include "tpu/import/xla_kernels.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <cmath>

#include "backend/tensorflow/function_library.h"
#include "ir/call_graph.h"
#include "ops/traits.h"
#include "passes/node_lists.h"
#include "passes/rewiring.h"
#include "tpu/import/cluster_body.h"
#include "tpu/import/feed_queues.h"
#include "tpu/import/form_clusters.h"
#include "tpu/import/manual_regions.h"
#include "tpu/import/replica_collectives.h"
#include "tpu/import/sources.h"
#include "tpu/import/tpu_devices.h"
#include "tpu/rewrites/marks.h"

namespace graphshard {
namespace {

constexpr std::string_view kMustCompile = "_XlaMustCompile";

bool involves_type(const Node& node, DataType type) {
  const std::span<const DataType> results = node.output_types();
  return std::find(results.begin(), results.end(), type) != results.end() ||
         std::any_of(node.inputs().begin(), node.inputs().end(),
                     [&](Value input) { return input.type() == type; });
}

bool is_convolution(const Node& node) { return traits_of(node).work == Work::kConvolution; }

// Whether the filter has fewer input channels than the image, for a convolution with channels last.
bool is_grouped(Node& node) {
  const bool gives_image = node.op().find("BackpropInput") != std::string_view::npos;
  const bool gives_filter = node.op().find("BackpropFilter") != std::string_view::npos;
  const StaticShape image = known_shape(gives_image ? node.output() : node.input(0));
  const StaticShape filter = known_shape(gives_filter ? node.output() : node.input(1));
  if (!image.dims || !filter.dims || image.dims->empty() || filter.dims->size() < 2)
    return node.has_attr(kWasCompiledMark);
  const int64_t per_group = filter.dims->end()[-2];
  return per_group > 0 && image.dims->back() > per_group;
}

// These have a kernel, which refuses or ignores some of the op's attrs.
bool exceeds_window_kernel(Node& node, const Target& target) {
  const bool is_window = is_convolution(node) || node.op().starts_with("MaxPool") ||
                         node.op().starts_with("AvgPool") || node.is("DepthToSpace") ||
                         node.is("SpaceToDepth");
  if (!is_window) return false;
  const std::vector<int64_t> dilations = node.attr("dilations").integers();
  const bool is_dilated =
      std::any_of(dilations.begin(), dilations.end(), [](int64_t rate) { return rate > 1; });
  const bool is_depthwise = node.op().starts_with("Depthwise");
  if (is_depthwise && is_dilated) return true;
  if (target.has_gpus) return false;
  if (node.attr("data_format").string().starts_with("NC")) return true;
  if (is_depthwise) {
    const std::vector<int64_t> strides = node.attr("strides").integers();
    return strides.size() == 4 && strides[1] != strides[2];
  }
  return is_convolution(node) && !node.is("Conv2D") && (is_dilated || is_grouped(node));
}

bool draws_with_threefry(const Node& node, const std::function<Value(Value)>& source_of) {
  constexpr int64_t kThreefry = 2;
  const std::vector<ArgSignature>& inputs = node.signature()->inputs;
  for (int i = 0; i < std::min<int64_t>(node.num_inputs(), std::ssize(inputs)); ++i) {
    if (inputs[i].name != "alg" && inputs[i].name != "algorithm") continue;
    const Node& source = *source_of(node.input(i)).node;
    return source.is("Const") && is_integer(source.output_types()[0]) &&
           source.attr("value").tensor().integers() == std::vector{kThreefry};
  }
  return false;
}

// Where bfloat16 has no kernel, the op is widened instead.
bool lacks_kernel(const Node& node, const Target& target) {
  if (can_run(node, target) || node.is_stateful() || is_replica_collective(node) ||
      is_device_end(node) || is_replica_id(node) || node.op().starts_with("TPU") ||
      is_xla_manual_bound(node))
    return false;
  return !involves_type(node, DataType::kBfloat16) && !involves_type(node, DataType::kString) &&
         !involves_type(node, DataType::kVariant) && !involves_type(node, DataType::kResource);
}

// The node becomes a call of a compiled function that holds only its op.
void compile_by_itself(Node& node) {
  Function& function = *node.module().add_function(fmt::format("graphshard_xla_{}", node.op()));
  Node* op = function.body().add_copy(node, "op");
  remove_attrs_if(*op, [](std::string_view key) { return key.starts_with('_'); });
  op->set_device("");
  for (const Value input : node.inputs()) op->add_input(add_input(function, input.type()));
  for (const Value output : op->outputs()) add_output(function, output);
  if (op->is_stateful()) function.add_control_result(op);
  function.set_attr(kMustCompile, attr::boolean(true));
  function.set_attr("_noinline", attr::boolean(true));
  note_statefulness(function);
  become(node, function.is_stateful() ? "StatefulPartitionedCall" : "PartitionedCall",
         {node.inputs().begin(), node.inputs().end()},
         {{"f", attr::function({function.name()})},
          {"Tout", attr::types(types_of(op->outputs()))},
          {kMustCompile, attr::boolean(true)}});
}

// As `replace_node`, with the new nodes on the same core.
void replace_in_place(Node& node, const std::function<Value(Builder&)>& build) {
  const size_t first_id = node.graph().id_limit();
  replace_node(node, [&](Builder& b) { return std::vector{build(b)}; });
  for (std::vector<Node*> pending = {node.input(0).node}; !pending.empty();) {
    Node* added = pending.back();
    pending.pop_back();
    if (added->id() < first_id) continue;
    set_place(*added, place_of(node));
    for (const Value input : added->inputs()) pending.push_back(input.node);
  }
}

bool is_cast_to_integer(const Node& node) {
  return node.is("Cast") && is_floating(node.input(0).type()) && is_integer(node.output_types()[0]);
}

// XLA gives the nearest integer of the type, and 0 for NaN. A CPU's cast is undefined for both.
void saturate_cast(Node& cast) {
  const DataType type = cast.output().type();
  const bool is_signed = !type_name(type).starts_with('u');
  const int bits = 8 * byte_size(type) - (is_signed ? 1 : 0);
  const auto largest = static_cast<int64_t>(~uint64_t{0} >> (64 - bits));
  replace_in_place(cast, [&](Builder& b) {
    const Value given = cast.input(0);
    const Value x = given.type() == DataType::kDouble ? given : b.cast(given, DataType::kFloat);
    const double end = std::ldexp(1.0, bits);
    const Value raised = b.op("Maximum", {x, b.number(is_signed ? -end : 0, x.type())});
    const Value is_too_large = b.op("GreaterEqual", {x, b.number(end, x.type())});
    const Value is_invalid = b.op("LogicalOr", {is_too_large, b.op("IsNan", {x})});
    const Value valid = b.op("SelectV2", {is_invalid, b.number(0, x.type()), raised});
    return b.op("SelectV2", {is_too_large, b.integer(largest, type), b.cast(valid, type)});
  });
}

bool is_gather(const Node& node) {
  return node.is("GatherV2") || node.is("GatherNd") || node.op().starts_with("ResourceGather");
}

// XLA moves an index into range. A CPU's kernel fails on it, but a GPU's would give zeros.
void clamp_indices(Node& gather) {
  replace_in_place(gather, [&](Builder& b) {
    std::vector<Value> operands(gather.inputs().begin(), gather.inputs().end());
    const DataType type = operands[1].type();
    const Value shape =
        b.op(gather.op().starts_with("Resource") ? "VariableShape" : "Shape", {operands[0]});
    Value sizes;
    if (gather.op().ends_with("Nd")) {
      const Value own = b.op("ReverseV2", {b.op("Shape", {operands[1]}), b.integers({0})});
      const Value depth = b.op("Slice", {own, b.integers({0}), b.integers({1})});
      sizes = b.op("Slice", {shape, b.integers({0}), depth});
    } else {
      const Value axis = gather.is("GatherV2") ? b.cast(operands[2], DataType::kInt32)
                                               : b.integer(gather.attr("batch_dims").integer());
      sizes =
          b.op("GatherV2", {shape, b.op("FloorMod", {axis, b.op("Size", {shape})}), b.integer(0)});
    }
    const Value last = b.cast(b.op("Sub", {sizes, b.integer(1)}), type);
    operands[1] = b.op("Maximum", {b.op("Minimum", {operands[1], last}), b.integer(0, type)});
    Node* clamped = b.graph().add_copy(gather, gather.name());
    clamped->set_inputs(operands);
    return clamped->output();
  });
}

// XLA drops an Assert with its message, and strings that are only handed on.
bool needs_the_host(const Node& node) {
  if (is_host_work(node) || describes_cluster(node) || has_trait(node, kLookupTable) ||
      has_trait(node, kCallsPython))
    return true;
  const bool only_hands_on = node.is("Const") || node.is("Assert") || is_function_arg(node) ||
                             is_function_result(node) || node.op().starts_with("Identity") ||
                             !functions_named_by(node).empty();
  return !only_hands_on && involves_type(node, DataType::kString);
}

}  // namespace

void keep_xla_results(const std::vector<Node*>& nodes, const Target& target,
                      const std::function<Value(Value)>& source_of) {
  for (Node* node : nodes) {
    if (find_tensorflow_op(node->op()) == nullptr || is_function_arg(*node) ||
        is_function_result(*node) || node->num_inputs() == 0)
      continue;
    if (is_cast_to_integer(*node)) {
      saturate_cast(*node);
    } else if (target.has_gpus && is_gather(*node)) {
      clamp_indices(*node);
    } else if (exceeds_window_kernel(*node, target) || draws_with_threefry(*node, source_of) ||
               lacks_kernel(*node, target)) {
      compile_by_itself(*node);
    }
  }
}

void decompile_functions_with_host_work(Module& module, const Target& target) {
  const std::vector<Node*> nodes = all_nodes(module);
  std::vector<Function*> functions = callees_first(nodes);
  for (Function* function : module.functions()) functions.push_back(function);
  absl::flat_hash_set<const Function*> with_host_work;
  const auto leads_to_host = [&](const Node& node) {
    const std::vector<Function*> named = functions_named_by(node);
    return std::any_of(named.begin(), named.end(),
                       [&](const Function* function) { return with_host_work.contains(function); });
  };
  for (Function* function : functions) {
    if (any_node(function->body(),
                 [&](const Node& node) { return needs_the_host(node) || leads_to_host(node); }))
      with_host_work.insert(function);
  }
  std::vector<Node*> calls;
  for (Node* node : nodes) {
    if (!node->attr(kMustCompile).boolean() || !leads_to_host(*node)) continue;
    node->remove_attr(kMustCompile);
    // A cluster sees to its own ops.
    if (cluster_of(*node).empty()) calls.push_back(node);
  }
  for (Function* function : functions) {
    if (!with_host_work.contains(function) || !function->attr(kMustCompile).boolean()) continue;
    function->remove_attr(kMustCompile);
    function->remove_attr("_noinline");
  }
  for (Function* function : reachable_functions(calls)) {
    if (function->attr(kMustCompile).boolean()) continue;
    const auto ran_on_tpu = [](const Node& node) {
      return !is_host_work(node) && cluster_of(node).empty();
    };
    keep_xla_results(nodes_where(function->body(), ran_on_tpu), target, forwarded_source);
  }
}

}  // namespace graphshard
