#include "driver/planning.h"

#include <limits>

#include "autoshard/saved_layouts.h"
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

StepPlan step_of(const ShardOptions& options, const Mesh& mesh) {
  StepPlan step;
  const int64_t count = options.micro_batches.value_or(1);
  if (count < 1 || count > StepPlan::kMostMicroBatches) {
    fail_usage("--micro-batches takes a number from 1 to {}, not {}", StepPlan::kMostMicroBatches,
               count);
  }
  step.micro_batches = static_cast<int>(count);
  if (options.recompute) step.kept_share = 0;
  if (options.pipeline.empty()) return step;
  const int axis = mesh.find_axis(trim(options.pipeline));
  if (axis < 0) {
    fail_usage("--pipeline names the axis '{}', which the mesh {} does not have", options.pipeline,
               mesh.to_string());
  }
  if (mesh.axes()[axis].size > 1) step.stage_axis = axis;
  return step;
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
  return !given.ops.empty() || !plan.update.axes.empty() ||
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
      step_(step_of(options, mesh_)),
      stage_mesh_(step_.stage_mesh(mesh_)) {}

Plan Planner::plan(Program& program, ProgramFacts& facts, std::span<const EntryPoint> entries,
                   UserLayouts& user, const Target& target, const Hardware& hardware,
                   const PassManager& passes) {
  Plan plan{mesh_, user.resolve(program, facts, entries), user.update_request(program), step_};
  const std::vector<int> signatures = signature_numbers(entries);
  const std::vector<KeyedInput> inputs = keyed_inputs(program, entries);
  if (options_.auto_plan) {
    std::erase_if(plan.given.tensors, [](const auto& tensor) {
      return tensor.source.kind == LayoutSource::Kind::kBatch;
    });
    const bool is_mesh_open = is_bare_count(options_.mesh) && file_.mesh.number == 0 &&
                              !names_axes(plan) && user.in_graph().notes().empty();
    SearchTask task{.signatures = signatures,
                    .inputs = inputs,
                    .fixed = plan,
                    .may_choose_mesh = is_mesh_open,
                    .target = target,
                    .hardware = hardware,
                    .most_bytes = hardware.memory > 0 ? hardware.memory
                                                      : std::numeric_limits<double>::infinity(),
                    .nameless_ops = nameless_ops(NamedOps(facts, signatures))};
    int problems = 0;
    if (passes.dumps()) {
      task.watcher = [&](const ChoiceProblem& problem, double most_bytes, const Picks& picks) {
        passes.dump_file(fmt::format("search-{}.json", ++problems),
                         problem.to_json(most_bytes, picks));
      };
    }
    plan = search_plan(facts, task);
    chosen_lines_ = outline_of(plan, program, inputs);
  }
  if (!options_.save_layouts.empty())
    saved_text_ = layouts_text(plan, facts, signatures, inputs, user.rule_texts());
  return plan;
}

}  // namespace graphshard
