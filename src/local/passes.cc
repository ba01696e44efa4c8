#include "local/passes.h"

#include "local/bucketing.h"
#include "local/devices.h"
#include "local/fusion.h"
#include "local/hoisting.h"
#include "local/host_steps.h"
#include "local/host_work.h"
#include "local/memory_order.h"
#include "local/micro_batches/loops.h"
#include "local/micro_batches/time_axis.h"
#include "local/pacing.h"
#include "local/quantized_operands.h"
#include "local/recompute/recompute.h"
#include "local/stages/assignment.h"
#include "local/stages/pipeline.h"
#include "local/write_phases.h"
#include "support/error.h"

namespace graphshard {
namespace {

void pass_device_values(Node& owner) {
  const std::vector<Function*> regions = regions_of(owner);
  std::vector<DataType> invariants = owner.attr("Tin").types();
  for (Function* region : regions) {
    for (Node* node : region->body().nodes()) {
      if (has_regions(*node)) pass_device_values(*node);
    }
    for (Node* node : region->body().nodes()) {
      if (!is_rematerialized(*node) || node->is("Const")) continue;
      owner.add_input(owner.graph().add_copy(*node, node->name())->output());
      invariants.push_back(node->output().type());
      for (Function* each : regions) each->add_arg("outer", invariants.back());
      region->body().replace_all_uses(node, region->args().back());
      region->body().remove(node);
    }
  }
  owner.set_attr("Tin", attr::types(invariants));
}

// A loop or a conditional that each device runs alone stands in a function that all devices share.
void capture_device_values(Function& region) {
  for (Node* node : region.body().nodes()) {
    if (!has_regions(*node)) continue;
    if (spans_devices(*node)) {
      for (Function* inner : regions_of(*node)) capture_device_values(*inner);
    } else {
      pass_device_values(*node);
    }
  }
}

// Only a region that the devices run together has steps that the emitter sees.
void slice_at_sources(LocalProgram& program, Function& region, bool is_entry) {
  slice_at_source(program.schedules.at(&region), is_entry);
  for (const Node* node : region.body().nodes()) {
    if (!has_regions(*node) || !spans_devices(*node)) continue;
    for (Function* inner : regions_of(*node)) slice_at_sources(program, *inner, false);
  }
}

// A program that was read from text has no steps for a function that needs none.
LocalProgram& require_schedule(LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    const auto needs_step = [](const Node* node) { return is_in_a_step(*node); };
    if (program.schedules[region].empty() && std::ranges::any_of(region_order(*region), needs_step))
      fail("the pass takes a program that has been through `schedule`");
  }
  return program;
}

constexpr LocalPass kRewritingPasses[] = {
    {"hoist-collectives", "Take collectives out of loops",
     [](LocalProgram& program, const Target&) { move_collectives_out_of_loops(program); }},
    {"separate-time", "Part the collectives over micro-batches from those over devices",
     [](LocalProgram& program, const Target&) { separate_time_from_devices(program); }},
    {"assign-stages", "Give each node and each variable a stage of the pipeline", assign_stages},
    {"loop-micro-batches", "Turn the micro-batches into loops, and their sums into accumulators",
     loop_over_micro_batches},
    {"recompute", "Compute activations again in the backward pass, in place of keeping them",
     [](LocalProgram& program, const Target& target) {
       recompute_activations(program, target.has_gpus);
     }},
    {"pipeline-loops", "Have the stages of such a loop work on different micro-batches",
     pipeline_loops},
    {"order-writes", "Put barriers between writes and the ops that may fail",
     [](LocalProgram& program, const Target&) { separate_writes_from_failures(program); }},
};

constexpr LocalPass kSchedulingPasses[] = {
    {"unquantize-loop-operands", "Pass quantized tensors into loops as plain integers",
     [](LocalProgram& program, const Target&) { unquantize_loop_operands(program); },
     /*changes_estimates=*/false},
    {"place-host-work", "For GPUs, mark what must run on their hosts",
     [](LocalProgram& program, const Target& target) {
       if (target.has_gpus) mark_host_work(program);
     },
     /*changes_estimates=*/false},
    {"discount-fusion", "For XLA, take the tensors within its fused kernels out of the ops' work",
     [](LocalProgram& program, const Target& target) {
       if (target.uses_xla) discount_fused_tensors(program);
     }},
    {"capture-device-values",
     "Pass variables and the device's place into the loops that each device runs alone",
     [](LocalProgram& program, const Target&) {
       for (const Entry& entry : program.entries) capture_device_values(*entry.function);
     }},
    {"insert-transfers", "Send and receive the values that pass between device sets",
     [](LocalProgram& program, const Target&) { insert_transfers(program); }},
    {"bucket-collectives", "Gather weights and sum gradients in buckets, a few at a time",
     [](LocalProgram& program, const Target& target) {
       bucket_collectives(program, target.has_gpus);
     }},
    {"schedule", "Cut each function into steps: segments, collectives and joint nodes",
     [](LocalProgram& program, const Target& target) {
       schedule(program);
       if (target.has_gpus) {
         for (auto& [region, steps] : program.schedules) separate_host_steps(steps);
       }
       if (target.is_one_site() || is_per_device(program)) return;
       for (const Entry& entry : program.entries) slice_at_sources(program, *entry.function, true);
     }},
    {"split-collectives", "For GPUs, cut the collective steps that exceed a bucket",
     [](LocalProgram& program, const Target& target) {
       if (target.has_gpus) split_collective_steps(require_schedule(program));
     },
     /*changes_estimates=*/true, /*takes_schedule=*/true},
    {"order-for-memory", "Put the nodes in an order that keeps few bytes live",
     [](LocalProgram& program, const Target& target) {
       order_for_memory(require_schedule(program), target.has_gpus);
     },
     /*changes_estimates=*/true, /*takes_schedule=*/true},
    {"chain-kernels", "For GPUs, add the control edges that keep each segment in its order",
     [](LocalProgram& program, const Target& target) {
       // The edges would cut XLA's clusters, which have an order of their own.
       if (target.has_gpus && !target.uses_xla) chain_kernels(require_schedule(program));
     },
     /*changes_estimates=*/false, /*takes_schedule=*/true},
};

}  // namespace

std::span<const LocalPass> rewriting_passes() { return kRewritingPasses; }
std::span<const LocalPass> scheduling_passes() { return kSchedulingPasses; }

void run_local_passes(std::span<const LocalPass> passes, LocalProgram& program,
                      const Target& target) {
  for (const LocalPass& pass : passes) pass.run(program, target);
}

}  // namespace graphshard
