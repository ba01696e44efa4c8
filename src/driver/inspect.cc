#include <limits>
#include <set>

#include "driver/guard.h"
#include "driver/tpu_ends.h"
#include "graphshard/inspect.h"
#include "ir/text_values.h"
#include "model/edits/variable_sources.h"
#include "model/meta_graph.h"
#include "model/model_reader.h"
#include "model/object_graph.h"
#include "ops/traits.h"
#include "passes/variable_references.h"
#include "support/text.h"
#include "tpu/rewrites/host_loops.h"
#include "tpu/rewrites/marks.h"

namespace graphshard {
namespace {

constexpr int64_t kMostBytes = std::numeric_limits<int64_t>::max();

const char* format_name(ModelFormat format) {
  if (format == ModelFormat::kGraphDef) return "GraphDef";
  if (format == ModelFormat::kMetaGraph) return "MetaGraphDef";
  return format == ModelFormat::kSavedModel ? "SavedModel" : "text form";
}

std::string enclosing_function(const Graph& graph) {
  return graph.function() == nullptr ? "" : std::string(graph.function()->name());
}

Inspection::Tensor inspect_endpoint(const Endpoint& endpoint) {
  return {endpoint.key, join(endpoint.tensors, ","), type_name(endpoint.type),
          endpoint.shape.to_string()};
}

Inspection::Signature find_loose_ends(const Graph& graph) {
  Inspection::Signature ends;
  for (Node* node : graph.nodes()) {
    const bool is_input = has_trait(*node, kPlaceholder);
    if (node->num_outputs() == 0 ||
        (!is_input && (!node->uses().empty() || node->num_inputs() == 0)))
      continue;
    StaticShape shape = is_input ? node->attr("shape").shape() : StaticShape();
    if (node->is("Placeholder")) shape = graph.module().meant_shape(shape);
    (is_input ? ends.inputs : ends.outputs)
        .push_back({std::string(node->name()), node->output().name(),
                    type_name(node->output().type()), shape.to_string()});
  }
  return ends;
}

void inspect_entry_points(const Model& model, Inspection& found) {
  for (const Signature& signature : model.signatures) {
    if (signature.key.starts_with("__saved_model_")) continue;
    found.signatures.push_back({signature.key, mapped(signature.inputs, inspect_endpoint),
                                mapped(signature.outputs, inspect_endpoint)});
  }
  const ObjectGraph objects(model.object_graph);
  for (const size_t id : objects.saved_functions()) {
    found.saved_functions.push_back(
        {objects.path(id),
         mapped(objects.traces_of(objects.objects()[id]), &ConcreteFunction::call)});
  }
  if (found.signatures.empty() && model.object_graph.empty()) {
    found.loose_ends = find_loose_ends(model.module->graph());
  }
}

void inspect_variables(const Graph& graph, Inspection& found) {
  for (const Node* node : graph.nodes()) {
    if (!is_variable_node(*node)) continue;
    const std::string_view shared_name = node->attr("shared_name").string();
    const DataType type = node->attr("dtype").type();
    const StaticShape shape = node->attr("shape").shape();
    int64_t bytes = 0;
    if (__builtin_mul_overflow(std::max<int64_t>(shape.num_elements(), 0), byte_size(type), &bytes))
      bytes = kMostBytes;
    found.variables.push_back({std::string(shared_name.empty() ? node->name() : shared_name),
                               type_name(type), shape.to_string(), bytes,
                               std::string(node->device()), enclosing_function(graph)});
  }
}

// Several nodes may name one variable. One without a device may stand for it on any.
void drop_repeats(std::vector<Inspection::Variable>& variables) {
  std::map<std::string, std::set<std::string>> devices;
  std::erase_if(variables, [&](const Inspection::Variable& variable) {
    if (variable.name == kAnonymousVariable) return false;
    std::set<std::string>& seen = devices[variable.name];
    return (variable.device.empty() && !seen.empty()) || !seen.insert(variable.device).second;
  });
}

void inspect_loops(const Graph& graph, Inspection& found) {
  std::set<std::string_view> frames;
  for (const Node* node : graph.nodes()) {
    if (node->is("While") || node->is("StatelessWhile")) {
      found.loops.push_back({std::string(node->name()), "While", enclosing_function(graph)});
    } else if (node->is("Enter") || node->is("RefEnter")) {
      const std::string_view frame = node->attr("frame_name").string();
      if (frames.insert(frame).second)
        found.loops.push_back({std::string(frame), "frame", enclosing_function(graph)});
    }
  }
}

void inspect_tpu_clusters(const Graph& graph, Inspection& found) {
  std::map<std::string_view, Inspection::TpuCluster> clusters;
  for (const Node* node : graph.nodes()) {
    std::string_view name = cluster_of(*node);
    if (name.empty()) name = node->attr("_replication_info").string();
    if (name.empty()) continue;
    Inspection::TpuCluster& cluster = clusters[name];
    ++cluster.nodes;
    cluster.host_nodes += is_host_work(*node) ? 1 : 0;
    if (node->has_attr("num_replicas")) cluster.replicas = node->attr("num_replicas").integer();
  }
  for (auto& [name, cluster] : clusters) {
    cluster.name = name;
    cluster.function = enclosing_function(graph);
    found.tpu_clusters.push_back(std::move(cluster));
  }
}

void inspect_host_loops(Module& module, Inspection& found) {
  for (const HostLoop& loop : find_host_loops(module)) {
    Inspection::HostLoop& shown = found.host_loops.emplace_back();
    shown.compile = loop.compile->name();
    shown.name = loop.frame->name;
    shown.condition = loop.frame->loop_cond->name();
    shown.function = enclosing_function(loop.compile->graph());
    for (const Attr& attr : loop.function_attrs) {
      shown.function_attrs[std::string(attr.key)] = print_attr_value(attr.value);
    }
    for (const auto& [enter, exit] : loop.arguments()) {
      shown.arguments.push_back(
          {std::string(enter->name()), std::string(exit == nullptr ? "" : exit->name())});
    }
    for (const Node* member : loop.frame->members) shown.members.emplace_back(member->name());
    std::ranges::sort(shown.members);
  }
}

void inspect_ops(Module& module, Inspection& found) {
  std::map<std::string_view, size_t> counts;
  for (const Graph* graph : module.graphs()) {
    const size_t before = found.nodes;
    for (const Node* node : graph->nodes()) {
      if (is_interface(*node)) continue;
      ++counts[node->op()];
      ++found.nodes;
    }
    if (Function* function = graph->function()) {
      found.functions.push_back({std::string(function->name()), found.nodes - before,
                                 function->args().size(), function->results().size()});
    }
  }
  for (const auto& [op, count] : counts) {
    found.ops.emplace_back(op, count);
    if (find_tensorflow_op(op) == nullptr && module.find_function(op) == nullptr)
      found.unknown_ops.emplace_back(op);
  }
  std::ranges::stable_sort(found.ops, std::greater(), [](const auto& op) { return op.second; });
}

}  // namespace

int64_t Inspection::variable_bytes() const {
  int64_t total = 0;
  for (const Variable& variable : variables) total += std::min(variable.bytes, kMostBytes - total);
  return total;
}

Inspection inspect(const ModelSource& source) {
  Inspection found;
  guard_errors(source.path, [&] {
    const Model model = read_model(source);
    found.file = model.file.string();
    found.format = format_name(model.format);
    found.producer = model.module->producer();
    found.tags = model.tags;
    for (const std::string_view other : model.other_meta_graphs)
      found.other_tags.push_back(join(tags_of(other), ","));
    found.checkpoint = model.checkpoint.string();
    for (const Asset& asset : model.all_assets()) found.assets.push_back(asset.filename);
    inspect_entry_points(model, found);
    inspect_ops(*model.module, found);
    for (const Graph* graph : model.module->graphs()) {
      inspect_variables(*graph, found);
      inspect_loops(*graph, found);
      inspect_tpu_clusters(*graph, found);
    }
    if (!found.tpu_clusters.empty()) found.tpu_ends = find_tpu_ends(model.module->graph());
    drop_repeats(found.variables);
    inspect_host_loops(*model.module, found);
  });
  return found;
}

}  // namespace graphshard
