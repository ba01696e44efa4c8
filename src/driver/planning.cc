#include "driver/planning.h"

#include <limits>

#include "autoshard/fitting.h"
#include "autoshard/saved_layouts.h"
#include "backend/tensorflow/output_size.h"
#include "support/encoding.h"
#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

LayoutsFile read_layouts_file(const std::string& path) {
  return path.empty() ? LayoutsFile() : LayoutsFile::parse(read_text_file(path), path);
}

bool is_bare_count(std::string_view mesh) { return parse_integer(trim(mesh)).has_value(); }

// A file's mesh stands in for none, and for a bare count of as many devices.
Mesh mesh_of(const ShardOptions& options, const LayoutsFile& file) {
  std::optional<Mesh> in_file;
  if (file.mesh.number != 0)
    file.read(file.mesh, [&](std::string_view text) { in_file = Mesh::parse(text); });
  if (options.mesh.empty() && !in_file)
    fail_usage("--mesh is required, unless the file of --layouts has a mesh");
  if (options.mesh.empty()) return *in_file;
  const Mesh given = Mesh::parse(options.mesh);
  const bool yields =
      in_file && is_bare_count(options.mesh) && in_file->num_devices() == given.num_devices();
  return yields ? *in_file : given;
}

std::vector<KeyedInput> keyed_inputs(const Program& program, std::span<const EntryPoint> entries) {
  std::vector<KeyedInput> inputs;
  for (size_t e = 0; e < entries.size(); ++e) {
    for (size_t i = 0; i < entries[e].inputs.size(); ++i) {
      if (const std::string& key = entries[e].inputs[i].key; !key.empty())
        inputs.push_back({program.entries[e].function->args()[i]->output(), key});
    }
  }
  return inputs;
}

// Whether the plan holds anything that another mesh would not suit.
bool names_axes(const Plan& plan) {
  const auto splits = [](const auto& given) {
    return given.source.kind != LayoutSource::Kind::kUnused && !given.layout.is_replicated();
  };
  const GivenLayouts& given = plan.given;
  return !given.ops.empty() || !plan.update.axes.empty() || !given.sequence_axes.empty() ||
         std::ranges::any_of(given.tensors, splits) || std::ranges::any_of(given.variables, splits);
}

absl::flat_hash_set<const Node*> nameless_ops(const NamedOps& ops) {
  absl::flat_hash_set<const Node*> nameless;
  for (size_t i = 0; i < ops.nodes.size(); ++i) {
    if (!ops.has_own_name[i]) nameless.insert(ops.nodes[i]);
  }
  return nameless;
}

}  // namespace

Planner::Planner(const ShardOptions& options)
    : options_(options),
      file_(read_layouts_file(options.layouts_file)),
      mesh_(mesh_of(options, file_)),
      user_step_(options, file_, mesh_),
      stage_mesh_(user_step_.step().stage_mesh(mesh_)) {
  if (options.goal != "latency" && options.goal != "throughput")
    fail_usage("--goal takes latency or throughput, not '{}'", options.goal);
}

OpenChoices Planner::open_choices(const Plan& plan, UserLayouts& user) const {
  const auto is_stated = [](const auto& given) {
    return given.source.kind == LayoutSource::Kind::kModel && !given.layout.is_replicated();
  };
  const bool has_notes = !user.in_graph().notes().empty();
  OpenChoices open;
  open.mesh = is_bare_count(options_.mesh) && file_.mesh.number == 0 && !names_axes(plan) &&
              user_step_.named_axes() == 0 && !user_step_.gives_pipeline() && !has_notes;
  open.micro_batches =
      !user_step_.gives_micro_batches() && mesh_.axes().size() < AxisList::kMostAxes;
  open.recomputation = !plan.step.kept_share || user_step_.fits_recomputation();
  open.interleaving = !user_step_.gives_interleaving();
  const bool takes_stages = options_.emit == "tensorflow";
  if (!takes_stages) open.stage_axes = 0;
  if (open.mesh || !takes_stages) return open;
  // The model's own layouts were read for a mesh without stages.
  const bool is_settled = user_step_.gives_pipeline() || has_notes ||
                          std::ranges::any_of(plan.given.tensors, is_stated) ||
                          std::ranges::any_of(plan.given.variables, is_stated);
  open.stage_axes = is_settled ? 0 : ~user_step_.named_axes();
  if (const int data = batch_axis_of(mesh_); data >= 0) open.stage_axes &= ~(1U << data);
  return open;
}

Plan Planner::search(ProgramFacts& facts, const PassManager& passes) {
  SearchTask task = *task_;
  if (task.open.recomputation) task.fixed.step.kept_share.reset();
  task.nameless_ops = nameless_ops(NamedOps(facts, task.signatures));
  int problems = 0;
  if (passes.dumps()) {
    task.watcher = [&](const ChoiceProblem& problem, double most_bytes, const Picks& picks) {
      passes.dump_file(fmt::format("search-{}.json", ++problems),
                       problem.to_json(most_bytes, picks));
    };
  }
  SearchResult result = search_plan(facts, task);
  compared_ = std::move(result.compared);
  chosen_lines_ = outline_of(result.plan, facts.program(), task.inputs);
  return std::move(result.plan);
}

// The user's plan, with what its flags leave to be worked out.
Plan Planner::complete(ProgramFacts& facts) {
  if (options_.keep_report || !options_.reports.empty()) compared_ = standard_plans(facts, *task_);
  if (!user_step_.fits_recomputation()) return task_->fixed;
  Contest contest(facts, *task_);
  return with_least_recomputation(contest, task_->fixed);
}

Plan Planner::plan(Program& program, ProgramFacts& facts, std::span<const EntryPoint> entries,
                   UserLayouts& user, const Target& target, const Hardware& hardware,
                   const PassManager& passes) {
  Plan plan{mesh_, user.resolve(program, facts, entries), user.update_request(program),
            user_step_.resolve(program)};
  const bool is_for_xla = options_.emit != "tensorflow";
  task_ = SearchTask{
      .signatures = signature_numbers(entries),
      .inputs = keyed_inputs(program, entries),
      .fixed = plan,
      .open = {},
      .target = target,
      .hardware = hardware,
      .most_bytes = hardware.memory > 0 ? hardware.memory : std::numeric_limits<double>::infinity(),
      .may_choose_collectives = options_.collectives == "auto" && !is_for_xla,
      .aims_at_throughput = options_.goal == "throughput",
      .is_for_xla = is_for_xla,
      .check_output = is_for_xla ? nullptr : check_output_size};
  if (options_.auto_plan) {
    std::erase_if(plan.given.tensors, [](const auto& tensor) {
      return tensor.source.kind == LayoutSource::Kind::kBatch;
    });
    task_->fixed = plan;
    task_->open = open_choices(plan, user);
  }
  plan = options_.auto_plan ? search(facts, passes) : complete(facts);
  plan.step.variable_stages = settle_stages(facts, *task_, plan);
  if (!options_.save_layouts.empty())
    saved_text_ = layouts_text(plan, facts, task_->signatures, task_->inputs, user.rule_texts());
  return plan;
}

std::string Planner::flags_that_fit(ProgramFacts& facts) const {
  return graphshard::flags_that_fit(facts, *task_, task_->fixed);
}

}  // namespace graphshard
