#include <cctype>

#include "analysis/compiled.h"
#include "backend/stablehlo/output_folder.h"
#include "backend/tensorflow/admin_signatures.h"
#include "backend/tensorflow/device_check.h"
#include "backend/tensorflow/output_model.h"
#include "backend/tensorflow/output_size.h"
#include "cost/collective_choice.h"
#include "cost/memory_limit.h"
#include "cost/model_work.h"
#include "driver/guard.h"
#include "driver/host_state.h"
#include "driver/planning.h"
#include "driver/planning_sizes.h"
#include "driver/replicas_for_xla.h"
#include "graphshard/shard.h"
#include "ir/call_graph.h"
#include "ir/diagnostics.h"
#include "local/passes.h"
#include "local/shapes.h"
#include "local/text.h"
#include "local/verifier.h"
#include "model/captures.h"
#include "model/checkpoint_index.h"
#include "model/edits/checkpoint_check.h"
#include "model/edits/input_defaults.h"
#include "model/edits/large_constants.h"
#include "model/edits/output_marks.h"
#include "model/edits/variable_sources.h"
#include "model/edits/weight_import.h"
#include "model/endpoints.h"
#include "model/model_reader.h"
#include "model/model_writer.h"
#include "ops/kernels.h"
#include "passes/gpu_implementations.h"
#include "passes/keep_repeats.h"
#include "passes/node_lists.h"
#include "passes/pass_manager.h"
#include "passes/reference_variables.h"
#include "passes/restructure.h"
#include "passes/unfuse.h"
#include "report/plan_report.h"
#include "report/side_files.h"
#include "report/summary.h"
#include "report/unsplit_work.h"
#include "sharding/import/device_pins.h"
#include "sharding/import/user_layouts.h"
#include "sharding/insert_reshards.h"
#include "sharding/text.h"
#include "sharding/training_state.h"
#include "spmd/partition.h"
#include "support/error.h"
#include "support/text.h"
#include "tpu/import/hidden_collectives.h"
#include "tpu/import/refusals.h"

namespace graphshard {
namespace {

// A signature's key may be any text, but the entry's name ends up in names of nodes.
std::string entry_name(std::string key) {
  for (char& c : key) c = std::isalnum(static_cast<unsigned char>(c)) != 0 ? c : '_';
  return "sharded_" + key;
}

void extract_entries(Program& program, std::span<const EntryPoint> entries) {
  for (const EntryPoint& entry : entries) {
    const std::vector<Feed> feeds = mapped(entry.inputs, &EntryPoint::Input::feed);
    const std::vector<Value> fetches = mapped(entry.outputs, &EntryPoint::Output::fetch);
    program.entries.push_back(
        {entry.key, extract_entry(*program.module, entry_name(entry.key), feeds, fetches),
         entry.is_signature || entry.key == kDefaultsEntry});
  }
}

// The entries and all that they reach; what several reach comes as often.
std::vector<Function*> functions_of(const Program& program) {
  std::vector<Function*> functions;
  for (const Entry& entry : program.entries) {
    const std::vector<Function*> reached = reachable_functions(entry.function->body().nodes());
    functions.insert(functions.end(), reached.begin(), reached.end());
    functions.push_back(entry.function);
  }
  return functions;
}

// What the entries do not reach need not be dumped or verified from here on.
void drop_other_functions(Program& program, std::span<Function* const> also_needed = {}) {
  std::vector<Function*> reached = functions_of(program);
  for (Function* function : also_needed) {
    std::ranges::copy(reachable_functions(function->body().nodes()), std::back_inserter(reached));
    reached.push_back(function);
  }
  const absl::flat_hash_set<const Function*> kept(reached.begin(), reached.end());
  for (Function* function : program.module->functions()) {
    if (!kept.contains(function)) program.module->remove_function(function);
  }
}

void refuse_gpu_only_ops(const Program& program) {
  for (Function* function : functions_of(program)) {
    for (const Node* node : function->body().nodes()) {
      if (!runs_only_on_gpus(node->op()) || is_compiled(*node)) continue;
      fail_at(*node,
              "TensorFlow runs this op only on GPUs: give --devices gpu, or export the model again "
              "where no GPU is visible");
    }
  }
}

Target target_of(const Mesh& mesh, const ShardOptions& options) {
  std::vector<std::string> tasks;
  if (!options.cluster_file.empty()) tasks = read_cluster_tasks(options.cluster_file);
  Target target = Target::parse(mesh, options.devices, tasks);
  if (!is_one_of(options.collectives, std::array{"auto", "dataflow", "nccl"}))
    fail_usage("--collectives takes auto, dataflow or nccl, not '{}'", options.collectives);
  target.uses_collective_ops = options.collectives == "nccl";
  target.uses_xla = options.xla || options.emit == "stablehlo";
  return target;
}

// Refuses the flags that go only with TensorFlow's output.
bool emits_stablehlo(const ShardOptions& options, const ModelDestination& destination) {
  if (!names_stablehlo(options.emit)) return false;
  const std::pair<std::string_view, bool> flags[] = {
      {"--pipeline", !options.pipeline.empty()},
      {"--cluster; JAX's processes share the mesh", !options.cluster_file.empty()},
      {"--collectives", options.collectives != "auto"},
      {"--admin-signatures", options.admin_signatures},
      {"--print", !options.prints.empty()},
      {"list of --devices; JAX's are taken in order",
       options.devices != "cpu" && options.devices != "gpu"},
      {"file as its output, but a folder",
       !options.dry_run && format_of(destination) != ModelFormat::kSavedModel}};
  for (const auto& [flag, is_given] : flags) {
    if (is_given) fail_usage("--emit stablehlo takes no {}", flag);
  }
  return true;
}

bool wants_report(const ShardOptions& options) {
  return options.keep_report || !options.reports.empty();
}

bool wants_estimates(const ShardOptions& options) {
  return options.auto_plan || !options.memory.empty() || !options.hardware.empty() ||
         options.dry_run || wants_report(options);
}

class ShardPipeline {
 public:
  ShardPipeline(const ModelDestination& destination, const ShardOptions& options)
      : destination_(destination),
        options_(options),
        is_for_xla_(emits_stablehlo(options, destination)),
        planner_(options),
        target_(target_of(planner_.mesh(), options)),
        user_layouts_(options, planner_.file(), planner_.stage_mesh()),
        passes_(options.instrumentation) {
    hardware_ = load_hardware(options.hardware, target_.has_gpus);
    if (!options.memory.empty()) hardware_.memory = parse_memory_size(options.memory);
  }

  ShardSummary run(const ModelSource& source, const ConstantNames& moved = {}) {
    passes_.time("read", [&] { read(source, moved); });
    tidy();
    if (!target_.has_gpus) refuse_gpu_only_ops(program_);
    if (moved.empty() && !is_for_xla_ && output_format() == ModelFormat::kSavedModel) {
      const ConstantNames large = constants_past_limit(program_, entries_, target_);
      if (!large.empty()) {
        weights_.reset();
        return ShardPipeline(destination_, options_).run(source, large);
      }
    }
    infer_shapes();
    if (has_tensorflow_gpus()) passes_.time("keep-pins", [&] { keep_pins(); });
    choose_layouts();
    if (passes_.verifies()) layouts_->verify();
    make_local_program();
    if (options_.collectives == "auto" && !is_for_xla_) choose_collectives();
    if (!is_for_xla_) check_output_size(local_, target_);
    if (has_estimates()) passes_.time("estimate", [&] { estimate_signatures(); });
    if (!options_.dry_run) emit_and_write();
    summarize();
    summary_.chosen = planner_.chosen_lines();
    if (!options_.save_layouts.empty())
      write_layouts(planner_.saved_text(), options_, destination_.force, summary_);
    if (wants_report(options_)) passes_.time("report", [&] { report(source); });
    passes_.report();
    return std::move(summary_);
  }

  ShardSummary run_for_replicas(Model model, int replicas, const ModelSource& source) {
    model_ = std::move(model);
    passes_.time("find-entries", [&] { prepare(source, {}); });
    tidy();
    infer_shapes();
    choose_layouts();
    make_local_program();
    spread_over_replicas(local_, replicas);
    if (passes_.verifies()) verify_local_program(local_);
    target_.mesh = local_.mesh;
    emit_and_write();
    passes_.report();
    return std::move(summary_);
  }

 private:
  // The summary gives the cost of micro-batches, stages and recomputation.
  bool has_estimates() const { return wants_estimates(options_) || !step_.is_plain(); }

  bool has_tensorflow_gpus() const { return target_.has_gpus && !is_for_xla_; }

  // By number; none stands for all. The saver grows with the devices, and only TensorFlow runs it.
  std::vector<int> partitioned_entries() const {
    if (options_.dry_run) return signature_numbers(entries_);
    std::vector<int> numbers;
    for (int e = 0; is_for_xla_ && e < std::ssize(model_.signatures); ++e) numbers.push_back(e);
    return numbers;
  }

  std::optional<ModelFormat> output_format() const {
    return options_.dry_run ? std::nullopt : std::optional(format_of(destination_));
  }

  void read(const ModelSource& source, const ConstantNames& moved) {
    check_side_paths(options_, destination_);
    check_dump_folder(options_.instrumentation.dump_dir, source, destination_);
    const bool imports_weights = is_safetensors(source.checkpoint);
    model_ = read_model({source.path, imports_weights ? "" : source.checkpoint, source.tags});
    prepare(source, moved);
  }

  void prepare(const ModelSource& source, const ConstantNames& moved) {
    const bool imports_weights = is_safetensors(source.checkpoint);
    refuse_sharded_model(model_);
    remove_device_check(model_.module->graph());
    if (!options_.dry_run) check_destination(model_, destination_);
    check_side_files_spare(model_, options_, destination_.force);
    // A dry run needs no weights, and they may not have been downloaded.
    if (options_.dry_run && source.checkpoint.empty() && !model_.checkpoint.empty() &&
        !has_data_files(model_.checkpoint)) {
      model_.checkpoint.clear();
      summary_.notes.emplace_back(
          "the checkpoint's data is missing, which only a dry run can do without");
    }
    merge_mirrored_variables(model_);
    if (!imports_weights && !options_.weight_names.empty())
      fail_usage("--weight-name needs a --checkpoint of safetensors");
    weights_.emplace(model_, imports_weights ? source.checkpoint : "", options_.weight_names);
    std::ranges::copy(weights_->notes(), std::back_inserter(summary_.notes));
    if (!options_.dry_run) weights_->write(destination_, options_.instrumentation.while_copying);
    gradients_.take_from(*model_.module);
    choose_signatures(model_, options_.entries);
    if (output_format() == ModelFormat::kSavedModel) endpoints_ = describe_endpoints(model_);
    provide_for_variables(model_, output_format());
    check_checkpoint(model_);
    move_constants_to_checkpoint(model_, moved);
    if (!moved.empty())
      summary_.notes.emplace_back(
          "large constants are in a checkpoint in assets/, as the graph would pass 2 GiB");
    if (options_.admin_signatures) add_free_signature(model_);
    entries_ = find_entry_points(model_, options_.entries);
    unlisted_ops_.describe(model_, entries_);
  }

  void tidy() {
    Module& module = *model_.module;
    program_.module = &module;
    const std::vector<Function*> for_gpus =
        has_tensorflow_gpus() ? gpu_implementations(module) : std::vector<Function*>();
    bool has_batcher = false;
    passes_.transform("extract-entries", module, [&] {
      relax_variable_shapes(module.graph());
      extract_entries(program_, entries_);
      state_planning_sizes(program_, entries_, options_.entries);
      for (Function* function : functions_of(program_)) {
        refuse_unlowered(*function);
        has_batcher |= any_node(function->body(), is_batcher);
        user_layouts_.in_graph().collect(*function);
      }
      for (Node* node : module.graph().nodes()) module.graph().remove(node);
      if (passes_.inspects()) drop_other_functions(program_, for_gpus);
    });
    if (has_batcher) {
      summary_.notes.emplace_back(
          "a BatchFunction's body is split, so calls are no longer joined into batches: have the "
          "server do that");
    }
    passes_.transform("build-regions", module, [&] {
      build_regions(program_, for_gpus);
      if (passes_.inspects()) drop_other_functions(program_);
      user_layouts_.mark_tensors(program_, entries_);
    });
    passes_.transform("simplify", module, [&] {
      simplify_program(program_);
      if (is_for_xla_) keep_repeated_rows(program_);
      // Given a mask, Keras 2's implementations for GPUs are conditionals with large gradients.
      if (!for_gpus.empty()) separate_optionals(program_);
      if (passes_.inspects()) drop_other_functions(program_);
    });
  }

  void infer_shapes() {
    passes_.transform("infer-shapes", *model_.module, [&] {
      place_host_state(program_, model_, entries_, user_layouts_, planner_.mesh());
      restructure(program_, facts_);
    });
  }

  void keep_pins() {
    const DevicePins pins = keep_host_pins(
        program_, *facts_, [&](int variable) { return user_layouts_.splits(program_, variable); });
    if (pins.moves_variables) facts_.emplace(program_);
    summary_.notes.insert(summary_.notes.end(), pins.notes.begin(), pins.notes.end());
  }

  void choose_layouts() {
    std::optional<Plan> plan;
    passes_.time("plan", [&] {
      plan = planner_.plan(program_, *facts_, entries_, user_layouts_, target_, hardware_, passes_);
    });
    target_.mesh = plan->mesh;
    step_ = plan->step;
    if (is_for_xla_ && step_.has_stages()) fail_usage("--emit stablehlo takes no pipeline");
    mesh_in_time_ = step_.mesh_in_time(target_.mesh);
    passes_.time("propagate", [&] {
      GivenLayouts given = with_sharded_state(*facts_, step_.stage_mesh(target_.mesh),
                                              std::move(plan->given), plan->update);
      if (plan->update.sharding > user_layouts_.asked_sharding())
        given.update.source = {LayoutSource::Kind::kSearch};
      layouts_.emplace(*facts_, mesh_in_time_, given);
    });
  }

  // Dumps show a program's tables as attrs, which no pass may see.
  void make_local_program() {
    if (passes_.dumps()) {
      describe_program(program_, mesh_in_time_, join(target_.devices, ","));
      annotate(*layouts_);
    }
    passes_.transform("insert-reshards", *model_.module, [&] {
      sharded_.emplace(insert_reshards(*layouts_, partitioned_entries()));
      if (passes_.dumps()) annotate(*sharded_);
    });
    passes_.convert("partition", *model_.module, [&]() -> Module& {
      if (passes_.dumps()) remove_annotations(program_);
      local_ = partition(*sharded_, target_,
                         {.states_costs = has_estimates() || passes_.dumps(),
                          .has_static_shapes = is_for_xla_,
                          .gives_all_results = is_for_xla_,
                          .step = step_,
                          .hardware = hardware_});
      if (passes_.dumps()) annotate(local_, target_);
      return *local_.module;
    });
    for (const LocalPass& pass : rewriting_passes()) run_local_pass(pass);
    if (options_.admin_signatures && !options_.dry_run)
      edit_local_program([&] { fill_free_entry(local_); });
    for (const LocalPass& pass : scheduling_passes()) run_local_pass(pass);
    if (passes_.dumps()) remove_annotations(local_);
  }

  void edit_local_program(const std::function<void()>& edit) {
    if (passes_.dumps()) remove_annotations(local_);
    edit();
    if (passes_.dumps()) annotate(local_, target_);
  }

  void run_local_pass(const LocalPass& pass) {
    passes_.transform(pass.name, *local_.module,
                      [&] { edit_local_program([&] { pass.run(local_, target_); }); });
    if (passes_.verifies()) verify_local_program(local_);
  }

  void choose_collectives() {
    // A dry run's program has only the signatures.
    std::vector<int> signatures = signature_numbers(entries_);
    if (options_.dry_run) std::iota(signatures.begin(), signatures.end(), 0);
    target_.uses_collective_ops = prefers_nccl(local_, signatures, target_, hardware_);
    if (target_.uses_collective_ops) {
      summary_.notes.emplace_back(
          "collectives use NCCL, which is estimated to be faster here; --collectives dataflow "
          "uses copies");
    }
  }

  void estimate_signatures() {
    infer_local_shapes(local_);
    // A dry run's program has only the signatures.
    estimates_ = estimate(local_, CostModel(hardware_, target_),
                          options_.dry_run ? std::vector<int>() : signature_numbers(entries_));
    if (options_.auto_plan) {
      check_found_plan(estimates_, hardware_.memory, local_, assumed_sizes(*facts_, entries_));
    } else if (!options_.memory.empty()) {
      check_given_plan(estimates_, hardware_.memory, local_, assumed_sizes(*facts_, entries_),
                       [&] { return planner_.flags_that_fit(*facts_); });
    }
  }

  void emit_and_write() {
    const Compilation compilation{model_, entries_, *facts_,     *sharded_,
                                  local_, target_,  destination_};
    backend_ = is_for_xla_
                   ? stablehlo_backend()
                   : tensorflow_backend(gradients_, unlisted_ops_, options_.admin_signatures);
    passes_.convert("emit", *local_.module, [&]() -> Module& {
      collectives_ = backend_->emit(compilation);
      if (endpoints_) model_.collections.push_back(*endpoints_);
      sort_by_key(model_.collections);
      return *model_.module;
    });
    passes_.time("write", [&] {
      for (std::string& note : backend_->write(compilation, options_.instrumentation.while_copying))
        summary_.notes.push_back(std::move(note));
    });
    summary_.output = destination_.path;
    summary_.loading_code = is_for_xla_
                                ? stablehlo_loading_code(destination_.path)
                                : loading_code(model_, destination_.path, format_of(destination_),
                                               target_, options_.cluster_file);
  }

  void summarize_signature(int entry) {
    const std::string& key = entries_[entry].key;
    const auto number = static_cast<int>(summary_.signatures.size());
    summary_.signatures.push_back(key);
    if (options_.dry_run || !step_.is_plain()) {
      summarize_collectives(key, estimates_[number], local_, summary_);
    } else {
      summarize_collectives(key, collectives_[entry], local_, summary_);
    }
    if (!has_estimates()) return;
    Function& global = *program_.entries[entry].function;
    summarize_estimate(key, estimates_[number], seconds_at_peak(*facts_, global, hardware_),
                       hardware_, summary_);
    // A dry run's program has only the signatures.
    summarize_barriers(key, local_, options_.dry_run ? number : entry, global, estimates_[number],
                       summary_);
  }

  void summarize() {
    if (options_.auto_plan) summary_.goal = options_.goal;
    summarize_program(local_, target_, summary_);
    summarize_unsplit_work(*layouts_, *sharded_, summary_);
    for (size_t e = 0; e < entries_.size(); ++e) {
      if (!entries_[e].is_signature) continue;
      summarize_signature(static_cast<int>(e));
      for (const EntryPoint::Input& input : entries_[e].inputs) {
        if (input.key.empty() || input.feed.shape.dims) continue;
        summary_.notes.push_back(
            fmt::format("the input '{}' has an unknown rank, so it is split only from the first "
                        "tensor whose batch is known: --input-shape pins it",
                        input.key));
      }
    }
    summarize_comparison(planner_.compared(), hardware_, summary_);
    for (std::string& note : user_layouts_.in_graph().notes())
      summary_.notes.push_back(std::move(note));
  }

  void report(const ModelSource& source) {
    PlanReport plan{source.path,
                    target_.mesh,
                    hardware_,
                    facts_->symbols().estimate(Dim::unknown()),
                    summary_,
                    local_,
                    tabulate_tensors(*facts_, *layouts_, *sharded_)};
    for (int e = 0; e < std::ssize(entries_); ++e) {
      if (entries_[e].is_signature)
        plan.signatures.push_back({e, entries_[e].key, &estimates_[plan.signatures.size()]});
    }
    write_reports(report_json(plan), options_, destination_.force, summary_);
  }

  const ModelDestination& destination_;
  const ShardOptions& options_;
  bool is_for_xla_;
  Planner planner_;
  Target target_;
  UserLayouts user_layouts_;
  PassManager passes_;
  Model model_;
  std::optional<WeightImport> weights_;
  std::optional<Collection> endpoints_;
  std::vector<EntryPoint> entries_;
  GradientLibrary gradients_;
  UnlistedOps unlisted_ops_;
  Program program_{nullptr};
  std::optional<ProgramFacts> facts_;
  StepPlan step_;
  Mesh mesh_in_time_ = Mesh({});
  std::optional<Layouts> layouts_;
  std::optional<ShardedProgram> sharded_;
  Hardware hardware_;
  std::vector<Estimate> estimates_;  // For each signature, if they are wanted.
  LocalProgram local_;
  std::unique_ptr<Backend> backend_;
  std::vector<std::vector<EmittedCollective>> collectives_;  // For each entry.
  ShardSummary summary_;
};

}  // namespace

bool names_stablehlo(std::string_view emit) {
  if (emit != "tensorflow" && emit != "stablehlo")
    fail_usage("--emit takes tensorflow or stablehlo, not '{}'", emit);
  return emit == "stablehlo";
}

ShardSummary emit_replicas(Model model, int replicas, const ModelSource& source,
                           const ModelDestination& destination,
                           const Instrumentation& instrumentation) {
  ShardOptions options;
  options.mesh = kMeshOfOneReplica;
  options.emit = "stablehlo";
  options.instrumentation = instrumentation;
  // The numbers of its dumps would begin anew.
  options.instrumentation.dump_dir.clear();
  return ShardPipeline(destination, options).run_for_replicas(std::move(model), replicas, source);
}

ShardSummary shard(const ModelSource& source, const ModelDestination& destination,
                   const ShardOptions& options) {
  ShardPipeline pipeline(destination, options);
  ShardSummary summary;
  guard_errors(source.path, [&] { summary = pipeline.run(source); });
  return summary;
}

}  // namespace graphshard
