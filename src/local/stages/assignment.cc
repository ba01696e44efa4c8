#include "local/stages/assignment.h"

#include "ir/diagnostics.h"
#include "local/effects.h"
#include "local/micro_batches/time_axis.h"
#include "local/region_builder.h"
#include "local/shapes.h"
#include "local/stages/balance.h"
#include "local/stages/region_stages.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// By a measure that is the same for all hardware.
double weight_of(Function& region, const LocalProgram& program, const Hardware& reference) {
  double seconds = 0;
  for (Node* node : region.body().nodes()) seconds += seconds_of(*node, program, reference);
  return seconds;
}

// A step may stand in a loop that repeats it, and all layers in a loop over time. Returns the most
// layers that were found.
size_t settle_layers(Function& region, VariableHomes& homes, const LocalProgram& program,
                     const Target& target, const Hardware& reference) {
  const size_t stages = program.step.num_stages(target.mesh);
  const std::vector<Layer> layers = find_layers(region, Sweep(region), program, stages);
  size_t most = layers.size();
  const double total = weight_of(region, program, reference);
  for (Node* node : region.body().nodes()) {
    if (!has_regions(*node) || 2 * seconds_of(*node, program, reference) <= total ||
        (layers.size() >= stages && !any_within({node}, is_device_write)))
      continue;
    const auto weight = [&](Function* inner) { return weight_of(*inner, program, reference); };
    Function& heaviest = *std::ranges::max(regions_of(*node), {}, weight);
    most = std::max(most, settle_layers(heaviest, homes, program, target, reference));
  }
  const std::vector<int> layer_stages = balance_stages(layers, program, target);
  for (size_t i = 0; i < layers.size(); ++i) {
    for (const int variable : layers[i].variables) homes.settle(variable, layer_stages[i]);
  }
  return most;
}

// Each stage that uses a tied weight sums its own terms over time, and sends them once.
Value sum_on_each_stage(Node& sum, Value term, LocalProgram& program) {
  Node& adder = *term.node;
  const auto is_elsewhere = [&](Value input) {
    return devices_holding(input) != devices_of(adder);
  };
  const auto is_like_term = [&](Value input) {
    return program.bytes_of(input) == program.bytes_of(term);
  };
  const bool is_parted = (adder.is("AddN") || adder.is("AddV2")) && adder.uses().size() == 1 &&
                         std::ranges::any_of(adder.inputs(), is_elsewhere) &&
                         std::ranges::all_of(adder.inputs(), is_like_term);
  if (is_parted) {
    for (int i = 0; i < adder.num_inputs(); ++i)
      adder.set_input(i, sum_on_each_stage(sum, adder.input(i), program));
    return term;
  }
  Node* own = add_twin(program, sum, sum.graph());
  own->add_input(term);
  if (const DeviceSet holders = devices_holding(term); !holders.axes.empty())
    set_devices(*own, holders);
  return own->output();
}

void sum_where_terms_are(Function& region, LocalProgram& program) {
  for (Node* sum : region.body().nodes()) {
    if (!sum->is(kAllReduceOp) || !is_along_time(*sum, program.mesh) ||
        reduction_of(*sum) != Reduction::kAdd)
      continue;
    region.body().replace_uses(sum->output(), sum_on_each_stage(*sum, sum->input(0), program));
    remove_node(program, *sum);
  }
}

void refuse_sent_handles(Function& region) {
  for (Node* node : region.body().nodes()) {
    for (int i = 0; i < node->num_inputs(); ++i) {
      const Value input = node->input(i);
      if (input.type() == DataType::kResource &&
          !devices_holding(input).includes(devices_taking(*node, i)))
        fail_at(*node, "--pipeline cannot cut this model: two stages would share the resource '{}'",
                input.node->origin().node);
    }
  }
}

}  // namespace

void assign_stages(LocalProgram& program, const Target& target) {
  const StepPlan& step = program.step;
  if (!step.has_stages() || step.num_stages(program.mesh) > 1) return;
  infer_local_shapes(program);
  const int stages = step.num_stages(target.mesh);
  const Hardware reference = load_hardware("cpu", /*has_gpus=*/false);
  std::vector<std::pair<double, Function*>> signatures;
  for (const Entry& entry : program.entries) {
    if (entry.is_signature)
      signatures.emplace_back(-weight_of(*entry.function, program, reference), entry.function);
  }
  std::ranges::stable_sort(signatures, {}, [](const auto& signature) { return signature.first; });
  VariableHomes homes(program);
  size_t layers = 0;
  for (const auto& [weight, function] : signatures)
    layers = std::max(layers, settle_layers(*function, homes, program, target, reference));
  if (layers < static_cast<size_t>(stages) * step.interleaving) {
    fail(
        "--pipeline {} asks for {} stages{}, but the model has only {} layer(s): more stages than "
        "layers cannot be filled",
        target.mesh.axes()[step.stage_axis].name, stages,
        step.interleaving > 1 ? fmt::format(" of {} runs each", step.interleaving) : "", layers);
  }
  for (const auto& [weight, function] : signatures)
    assign_region_stages(*function, homes, program, target);
  homes.settle_rest(stages);
  for (const Entry& entry : program.entries) {
    if (!entry.is_signature) assign_region_stages(*entry.function, homes, program, target);
  }
  for (Function* region : regions_in(program)) {
    sum_where_terms_are(*region, program);
    refuse_sent_handles(*region);
  }
  for (int v = 0; v < std::ssize(program.variables); ++v) {
    if (!program.variables[v].variable.is_opaque)
      program.variables[v].devices = devices_of_stage(step, homes.of(v));
  }
  program.mesh = program.mesh.with_size(step.stage_axis, stages);
}

}  // namespace graphshard
