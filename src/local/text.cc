#include "local/text.h"

#include "ir/diagnostics.h"
#include "local/devices.h"
#include "local/liveness.h"
#include "local/schedule.h"
#include "local/shapes.h"
#include "local/verifier.h"
#include "local/waves.h"
#include "sharding/program_text.h"
#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kShapesAttr = "_shapes";
constexpr std::string_view kWorkAttr = "_work";
constexpr std::string_view kIterationsAttr = "_iterations";
constexpr std::string_view kRoundAttr = "_round";
constexpr std::string_view kStepAttr = "_step";
constexpr std::string_view kTurnAttr = "_turn";
constexpr std::string_view kLiveAttr = "_live";
// On a function, as its results have no attrs in the text: the stage of each, or -1.
constexpr std::string_view kResultStagesAttr = "_result_stages";

void annotate_node(const LocalProgram& program, Node& node) {
  std::vector<StaticShape> shapes;
  for (const Value output : node.outputs()) {
    const auto found = program.shapes.find(output);
    if (found == program.shapes.end()) continue;
    shapes.resize(node.num_outputs());
    shapes[output.index] = StaticShape::of({found->second.begin(), found->second.end()});
  }
  if (!shapes.empty()) node.set_attr(kShapesAttr, attr::shapes(shapes));
  if (const auto found = program.work.find(&node); found != program.work.end()) {
    const auto& [operations, is_half, bytes, cpu_operations, scratch] = found->second;
    const double figures[] = {operations, is_half ? 1.0 : 0.0, bytes, cpu_operations, scratch};
    node.set_attr(kWorkAttr, attr::reals({std::begin(figures), std::end(figures)}));
  }
  if (const auto found = program.iterations.find(&node); found != program.iterations.end())
    node.set_attr(kIterationsAttr, attr::real(static_cast<float>(found->second)));
}

void annotate_region(const LocalProgram& program, Function& region, bool is_in_order) {
  const auto has_devices = [](const Node* result) { return result->has_attr(kDevicesAttr); };
  if (std::ranges::any_of(region.results(), has_devices)) {
    const auto place = [&](const Node* result) -> int64_t {
      return has_devices(result) ? devices_of(*result).place : -1;
    };
    region.set_attr(kResultStagesAttr, attr::integers(mapped(region.results(), place)));
  }
  const auto rounds = program.earliest_rounds.find(&region);
  for (Node* node : region.body().nodes()) {
    annotate_node(program, *node);
    // A node that came after the rounds has no earliest one.
    if (rounds != program.earliest_rounds.end() && node->id() < rounds->second.size() &&
        is_in_a_step(*node))
      node->set_attr(kRoundAttr, attr::integer(rounds->second[node->id()]));
  }
  const auto steps = program.schedules.find(&region);
  if (steps == program.schedules.end()) return;
  const LocalLiveness liveness(program, region);
  const auto annotate_ranges = [&](Node& node) {
    std::vector<int64_t> times;
    for (const Value result : node.outputs())
      times.insert(times.end(), {liveness.of(result).first, liveness.of(result).last});
    if (!times.empty()) node.set_attr(kLiveAttr, attr::integers(times));
  };
  for (Node* arg : region.args()) annotate_ranges(*arg);
  for (int s = 0; s < std::ssize(steps->second); ++s) {
    int turn = 0;
    for (Node* node : steps->second[s].nodes) {
      if (is_in_order || runs_in_waves(region)) node->set_attr(kTurnAttr, attr::integer(turn++));
      node->set_attr(kStepAttr, attr::integer(s));
      annotate_ranges(*node);
    }
  }
}

void read_node(LocalProgram& program, Node& node) {
  const std::vector<StaticShape> shapes = node.attr(kShapesAttr).shapes();
  for (int i = 0; i < std::ssize(shapes); ++i) {
    if (const auto& dims = shapes[i].dims)
      program.shapes[node.output(i)].assign(dims->begin(), dims->end());
  }
  if (std::vector<float> work = node.attr(kWorkAttr).reals(); !work.empty()) {
    work.resize(5);
    program.work[&node] = {work[0], work[1] != 0, work[2], work[3], work[4]};
  }
  if (node.has_attr(kIterationsAttr)) program.iterations[&node] = node.attr(kIterationsAttr).real();
}

void read_region(LocalProgram& program, Function& region) {
  constexpr int64_t kLastRound = INT32_MAX / 2;
  const std::vector<int64_t> stages = region.attr(kResultStagesAttr).integers();
  for (size_t i = 0;
       i < std::min(stages.size(), region.results().size()) && program.step.has_stages(); ++i) {
    if (stages[i] >= 0)
      set_devices(*region.results()[i],
                  {AxisList::of({program.step.stage_axis}), static_cast<int>(stages[i])});
  }
  std::map<int64_t, Step> steps;
  for (Node* node : region_order(region)) {
    read_node(program, *node);
    if (node->has_attr(kRoundAttr)) {
      std::vector<int>& rounds = program.earliest_rounds[&region];
      rounds.resize(region.body().id_limit());
      rounds[node->id()] = std::clamp<int64_t>(node->attr(kRoundAttr).integer(), 0, kLastRound);
    }
    if (!node->has_attr(kStepAttr)) continue;
    steps.try_emplace(node->attr(kStepAttr).integer(), Step{step_kind(*node), {}})
        .first->second.nodes.push_back(node);
  }
  for (auto& [number, step] : steps) {
    std::ranges::stable_sort(step.nodes, {},
                             [](const Node* node) { return node->attr(kTurnAttr).integer(); });
    program.schedules[&region].push_back(std::move(step));
  }
}

void write_step_plan(const StepPlan& step, const Mesh& mesh, Node& header) {
  if (step.kept_share)
    header.set_attr("kept_share", attr::real(static_cast<float>(*step.kept_share)));
  if (!step.has_stages()) return;
  header.set_attr("pipeline", attr::string(mesh.axes()[step.stage_axis].name));
  header.set_attr("stages", attr::integer(step.num_stages(mesh)));
  if (step.interleaving > 1) header.set_attr("interleaving", attr::integer(step.interleaving));
}

// Returns the mesh of all devices.
Mesh read_step_plan(const Node& header, LocalProgram& program) {
  StepPlan& step = program.step;
  Mesh mesh = program.mesh.without_time_axis();
  step.micro_batches = program.mesh.num_shards(program.mesh.time_axis());
  if (header.has_attr("kept_share")) step.kept_share = header.attr("kept_share").real();
  if (!header.has_attr("pipeline")) return mesh;
  step.stage_axis = mesh.find_axis(header.attr("pipeline").string());
  const int64_t stages = header.attr("stages").integer();
  step.interleaving = static_cast<int>(
      std::clamp<int64_t>(header.attr("interleaving").integer(), 1, Mesh::kMostDevices));
  if (step.stage_axis < 0 || stages < 2 || stages > Mesh::kMostDevices ||
      !is_one_of(mesh.axes()[step.stage_axis].size, std::array<int64_t, 2>{1, stages}))
    fail_at(header, "its pipeline needs an axis of the mesh, and a number of stages");
  return mesh.with_size(step.stage_axis, static_cast<int>(stages));
}

void read_stage(const Node& node, const Mesh& mesh, LocalProgram& program) {
  StepPlan& step = program.step;
  if (!step.has_stages()) return;
  const int64_t stage = node.has_attr("stage") ? node.attr("stage").integer() : StepPlan::kOpen;
  if (stage < StepPlan::kOpen || stage >= step.num_stages(mesh))
    fail_at(node, "there is no stage {}", stage);
  step.variable_stages.push_back(static_cast<int>(stage));
  if (stage != StepPlan::kOpen && step.num_stages(program.mesh) > 1)
    program.variables.back().devices = {AxisList::of({step.stage_axis}), static_cast<int>(stage)};
}

}  // namespace

void annotate(LocalProgram& program, const Target& target) {
  infer_local_shapes(program);
  write_header(*program.module, kLocalProgramOp, program.mesh, join(target.devices, ","),
               program.entries);
  write_step_plan(program.step, target.mesh, *program.module->graph().nodes()[0]);
  for (int v = 0; v < std::ssize(program.variables); ++v) {
    const auto& [variable, layout, devices] = program.variables[v];
    Node& node = write_variable(*program.module, variable);
    node.set_attr("layout", attr::string(spell_layout(layout, program.mesh)));
    const int stage = devices.axes.empty() ? program.step.stage_of(v) : devices.place;
    if (stage != StepPlan::kOpen) node.set_attr("stage", attr::integer(stage));
  }
  for (Function* region : regions_in(program)) annotate_region(program, *region, target.has_gpus);
}

void remove_annotations(const LocalProgram& program) {
  remove_header(*program.module, program.entries);
  for (Function* region : regions_in(program)) {
    if (region->attr(kResultStagesAttr).present()) region->remove_attr(kResultStagesAttr);
    for (Node* node : region->body().nodes()) {
      for (const auto key :
           {kShapesAttr, kWorkAttr, kIterationsAttr, kRoundAttr, kStepAttr, kTurnAttr, kLiveAttr})
        node->remove_attr(key);
    }
  }
}

TargetedProgram read_annotations(Module& module) {
  const std::vector<Node*> top = module.graph().nodes();
  if (top.empty() || !top[0]->is(kLocalProgramOp))
    fail("the pass takes a local program, such as `shard --dump-dir` writes after `partition`");
  const Node& header = *top[0];
  const Program described = read_header(module);
  LocalProgram program{{&module, [](Module*) {}},
                       Mesh::parse_with_time(header.attr("mesh").string()),
                       described.entries};
  const Mesh mesh = read_step_plan(header, program);
  for (const Variable& variable : described.variables) {
    const Node& node = *top[1 + program.variables.size()];
    program.variables.push_back(
        {variable, read_layout(node, node.attr("layout").string(), Facts::of(variable.shape).dims,
                               program.mesh)});
    read_stage(node, mesh, program);
  }
  const std::string_view devices = header.attr("devices").string();
  Target target = Target::parse(mesh, devices.empty() ? "cpu" : devices);
  program.hardware = load_hardware("", target.has_gpus);
  for (Function* region : regions_in(program)) read_region(program, *region);
  remove_annotations(program);
  verify_local_program(program);
  return {std::move(program), std::move(target)};
}

}  // namespace graphshard
