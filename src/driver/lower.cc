#include "graphshard/lower.h"

#include "backend/tensorflow/device_check.h"
#include "driver/guard.h"
#include "driver/replicas_for_xla.h"
#include "ir/call_graph.h"
#include "ir/traversal.h"
#include "model/edits/checkpoint_check.h"
#include "model/edits/entry_points.h"
#include "model/edits/initializers.h"
#include "model/edits/output_marks.h"
#include "model/edits/variable_sources.h"
#include "model/entry_points.h"
#include "model/model_reader.h"
#include "model/model_writer.h"
#include "model/object_graph.h"
#include "model/references.h"
#include "ops/traits.h"
#include "passes/gradient_calls.h"
#include "passes/node_lists.h"
#include "passes/rewriting.h"
#include "report/side_files.h"
#include "report/summary.h"
#include "support/error.h"
#include "support/text.h"
#include "tpu/import/batch_size.h"
#include "tpu/import/dropout.h"
#include "tpu/import/entry_cut.h"
#include "tpu/import/import_clusters.h"
#include "tpu/import/retired_ops.h"

namespace graphshard {
namespace {

std::vector<Value> tensors_of(const Graph& graph, const std::vector<Endpoint>& endpoints) {
  return mapped(endpoints, [&](const Endpoint& end) { return graph.find_tensor(end.tensors[0]); });
}

// Adds the inputs that the user did not name, and the shapes that the file does not state.
void complete_inputs(Model& model, const std::vector<Feed>& feeds, bool has_new_batch,
                     LowerSummary& summary) {
  Signature signature = *model.find_signature(kDefaultSignature);
  std::vector<Endpoint>& inputs = signature.inputs;
  for (const Feed& feed : feeds) {
    const std::string tensor = feed.tensor.name();
    auto input = std::ranges::find_if(
        inputs, [&](const Endpoint& given) { return given.tensors[0] == tensor; });
    if (input == inputs.end()) {
      const std::string key =
          feed.tensor.index == 0 ? std::string(feed.tensor.node->name()) : tensor;
      input = inputs.insert(input, {key, {tensor}, feed.tensor.type()});
      summary.infeed_inputs.push_back(key);
    }
    if (!input->shape.dims || has_new_batch) input->shape = feed.shape;
  }
  for (Endpoint& output : signature.outputs) {
    if (has_new_batch)
      output.shape =
          shape_in_list(model.module->graph().find_tensor(output.tensors[0]), "_output_shapes");
  }
  set_default_signature(model, std::move(inputs), std::move(signature.outputs));
}

// The nodes that initialise the variables, tables and iterators among `needed`, and that read the
// variables.
std::vector<Node*> state_companions(const Model& model, const InitializerIndex& initializers,
                                    const std::vector<Node*>& needed) {
  const Graph& graph = model.module->graph();
  std::vector<bool> is_needed(graph.id_limit());
  std::vector<Node*> companions;
  for (const Node* node : needed) is_needed[node->id()] = true;
  for (const Node* resource : ResourceWalk().add(needed)) {
    for (Node* step : initializers.listed(*resource)) companions.push_back(step);
    for (Node* step : initializers.unlisted(*resource)) companions.push_back(step);
  }
  for (const VariableNames& names : model.listed_variables()) {
    const Node* variable = graph.find_tensor(names.handle).node;
    if (variable == nullptr || !is_needed[variable->id()]) continue;
    companions.push_back(graph.find_tensor(names.initializer).node);
    companions.push_back(graph.find_tensor(names.snapshot).node);
  }
  std::erase(companions, nullptr);
  return companions;
}

void adapt_for_inference(Graph& graph, const std::vector<Node*>& fetches, std::vector<Feed>& feeds,
                         const LowerOptions& options, LowerSummary& summary) {
  if (options.no_dropout) {
    const int count = remove_dropouts(needed_with_clusters(graph, fetches));
    summary.notes.push_back(fmt::format("{} dropout(s) are turned off", count));
    for (const Node* node : with_reachable_nodes(needed_with_clusters(graph, fetches))) {
      if (draws(declared_effect(*node)))
        fail_at(*node,
                "--no-dropout does not know it as a part of a dropout, so the results would still "
                "be random; feed what comes of it");
    }
  }
  if (options.batch.empty()) return;
  const int64_t size = options.batch == "any" ? -1 : parse_integer(trim(options.batch)).value_or(0);
  if ((size < 1 && options.batch != "any") || size > INT32_MAX)
    fail_usage("--batch takes a size such as 8, or any, not '{}'", options.batch);
  change_batch_size(needed_in_order(graph, fetches), feeds, size);
}

void keep_only_entry(Model& model, const LowerOptions& options, LowerSummary& summary) {
  Graph& graph = model.module->graph();
  choose_signatures(model, {{}, options.feeds, options.fetches, options.targets});
  model.object_graph = {};  // With it, tf.saved_model.load would offer the old signatures.
  const Signature& signature = *model.find_signature(kDefaultSignature);
  const std::vector<Node*> fetches = mapped(tensors_of(graph, signature.outputs), &Value::node);
  std::vector<Feed> feeds =
      cut_at_entry_points(graph, tensors_of(graph, signature.inputs), fetches);
  adapt_for_inference(graph, fetches, feeds, options, summary);
  complete_inputs(model, feeds, !options.batch.empty(), summary);

  std::vector<Node*> kept =
      needed_with_clusters(graph, find_kept_nodes(graph, nodes_named_by(model)));
  const InitializerIndex initializers(model);
  // An initialiser may itself need a table or a variable.
  for (size_t count = 0; count != kept.size();) {
    count = kept.size();
    for (Node* companion : state_companions(model, initializers, kept)) kept.push_back(companion);
    kept = needed_with_clusters(graph, std::move(kept));
  }
  prune(graph, std::move(kept));
  drop_stale_colocations(graph);
  remove_unreachable_functions(*model.module);
}

std::vector<SavedFunction> saved_functions(const Model& model) {
  std::vector<SavedFunction> functions;
  if (model.object_graph.empty()) return functions;
  for (const auto& [name, captures] : ObjectGraph(model.object_graph).captures_by_function()) {
    if (Function* function = model.module->find_function(name))
      functions.push_back({function, captures});
  }
  return functions;
}

// A cluster's members are gone, but unless it was pruned the rest of the graph is all there.
void update_collections(Model& model, bool was_pruned) {
  const auto kept = filtered(model.collections, [&](const Collection& collection) {
    return !was_pruned && (collection.key == "savers" || collection.key == "queue_runners");
  });
  drop_dangling_references(model);
  model.collections.insert(model.collections.end(), kept.begin(), kept.end());
  sort_by_key(model.collections);
}

void check_entry_points_stay(const Model& model, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (model.module->graph().find(name) != nullptr) continue;
    fail("the model's entry point '{}' lies inside a TPU cluster: name it with --fetch", name);
  }
}

bool can_be_called(const Model& model) {
  return std::ranges::any_of(
      model.signatures, [](const Signature& signature) { return signature.key != kInitSignature; });
}

// Where a collection lists variables, a loader makes a saver of its own and tries to restore them.
void do_without_checkpoint(Model& model, LowerSummary& summary) {
  const Graph& graph = model.module->graph();
  if (!can_be_called(model)) {
    extend_init_op(model, mapped(model.listed_variables(), [&](const VariableNames& names) {
                     return graph.find_tensor(names.initializer).node;
                   }));
  }
  std::erase_if(model.collections, [](const Collection& collection) {
    return collection.key.ends_with("variables") || collection.key == "global_step" ||
           collection.key == "saveable_objects" || collection.key == "savers";
  });
  if (!any_node(graph, is_variable_node)) return;
  summary.notes.emplace_back(
      "there is no checkpoint, so the variables get their initial values (--checkpoint names "
      "trained ones)");
}

bool emits_stablehlo(const LowerOptions& options, const ModelDestination& destination) {
  if (!names_stablehlo(options.emit)) return false;
  if (options.devices != "cpu")
    fail_usage("--emit stablehlo takes no --devices; JAX's are taken in order");
  if (options.shard_update) fail_usage("lower --emit stablehlo takes no --shard-update");
  if (format_of(destination) != ModelFormat::kSavedModel)
    fail_usage("--emit stablehlo takes no file as its output, but a folder");
  return true;
}

// All devices run a cluster that has one replica.
int common_replicas(const LowerSummary& summary) {
  int replicas = 1;
  for (const LowerSummary::Cluster& cluster : summary.clusters) {
    if (cluster.replicas > 1 && replicas > 1 && cluster.replicas != replicas) {
      fail("--emit stablehlo takes clusters of one size, and these have {} and {} replicas",
           replicas, cluster.replicas);
    }
    replicas = std::max(replicas, cluster.replicas);
  }
  return replicas;
}

void write_for_xla(Model model, const ModelSource& source, const ModelDestination& destination,
                   const LowerOptions& options, LowerSummary& summary) {
  const int replicas = common_replicas(summary);
  ShardSummary written =
      emit_replicas(std::move(model), replicas, source, destination, options.instrumentation);
  std::ranges::move(written.notes, std::back_inserter(summary.notes));
  if (std::ranges::any_of(summary.clusters, [](const auto& c) { return c.cores_per_replica > 1; }))
    summary.notes.emplace_back("one device does the work of all of a replica's cores");
  summary.output = destination.path;
  summary.devices = Target::parse(Mesh::parse(std::to_string(replicas)), "cpu").devices;
  summary.loading_code = std::move(written.loading_code);
}

LowerSummary lower_model(const ModelSource& source, const ModelDestination& destination,
                         const LowerOptions& options) {
  const bool has_entry = !options.fetches.empty() || !options.targets.empty();
  if (!has_entry && !options.feeds.empty()) fail_usage("--feed needs --fetch or --target");
  if ((options.no_dropout || !options.batch.empty()) &&
      (options.fetches.empty() || !options.targets.empty()))
    fail_usage(
        "--batch and --no-dropout are for inference: they need --fetch, and take no --target");
  const bool is_for_xla = emits_stablehlo(options, destination);
  PassManager passes(options.instrumentation);
  LowerSummary summary;
  Model model;
  passes.time("read", [&] { model = read_model(source); });
  refuse_sharded_model(model);
  check_destination(model, destination);
  check_dump_folder(options.instrumentation.dump_dir, source, destination);
  check_checkpoint_as_read(model);
  Module& module = *model.module;
  passes.transform("upgrade-ops", module, [&] { upgrade_retired_ops(module); });
  passes.transform("call-gradients", module, [&] { call_gradient_functions(module); });
  if (has_entry) passes.transform("cut", module, [&] { keep_only_entry(model, options, summary); });

  std::vector<std::string> entry_points = nodes_named_by(model);
  std::erase_if(entry_points, [&](const std::string& name) { return !module.graph().find(name); });
  const Target target = lowering_target(module, options.devices);
  lower_tpu_module(module, target, options, saved_functions(model), passes, summary);
  check_entry_points_stay(model, entry_points);
  update_collections(model, has_entry);
  if (is_for_xla) {
    passes.report();
    write_for_xla(std::move(model), source, destination, options, summary);
    return summary;
  }
  const ModelFormat format = format_of(destination);
  const bool becomes_saved_model =
      format == ModelFormat::kSavedModel && model.format != ModelFormat::kSavedModel;
  if (format == ModelFormat::kSavedModel &&
      (becomes_saved_model || has_entry || model.checkpoint.empty())) {
    provide_for_variables(model, format);
    check_checkpoint(model);
  }
  if (becomes_saved_model && model.checkpoint.empty()) do_without_checkpoint(model, summary);
  // Each resource has a name of its own, so soft placement changes no result.
  add_device_check(model, target, format, DeviceSharing::kHarmless);
  passes.time("write", [&] {
    for (std::string& note : write_model(model, destination, options.instrumentation.while_copying))
      summary.notes.push_back(std::move(note));
  });
  passes.report();

  if (!model.other_meta_graphs.empty()) {
    summary.notes.push_back(fmt::format(
        "only the meta graph tagged {} is lowered (--tags picks another)", join(model.tags, ",")));
  }
  summary.output = destination.path;
  summary.devices = target.devices;
  if (can_be_called(model) || format != ModelFormat::kSavedModel) {
    summary.loading_code = loading_code(model, destination.path, format, target);
  }
  return summary;
}

}  // namespace

LowerSummary lower(const ModelSource& source, const ModelDestination& destination,
                   const LowerOptions& options) {
  LowerSummary summary;
  guard_errors(source.path, [&] { summary = lower_model(source, destination, options); });
  return summary;
}

}  // namespace graphshard
