#include "cost/entry_walk.h"

#include "local/devices.h"
#include "local/host_work.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// TensorFlow's allocator for GPUs hands out multiples of this.
constexpr double kGpuGranule = 256;

// A GPU gets only its own part of such an input, which stays on the host.
bool is_split_input(const Node& arg, const Mesh& mesh) {
  const auto is_slice = [](Use use) { return use.user->is("Slice"); };
  return std::ranges::any_of(arg.uses(), [&](Use use) {
    if (use.user->has_attr(kMicroBatchesAttr) && !use.is_control() && mesh.num_devices() > 1)
      return is_split_input(*regions_of(*use.user)[0]->args()[use.input], mesh);
    return use.user->is("EnsureShape") && std::ranges::any_of(use.user->uses(), is_slice);
  });
}

}  // namespace

EntryWalk::EntryWalk(const LocalProgram& local, const CostModel& cost)
    : local_(local),
      cost_(cost),
      memory_(cost.hardware().is_cpu ? 0 : kGpuGranule),
      ledger_(local.step.num_stages(local.mesh), memory_),
      clocks_(ledger_.clocks()),
      ops_(local, cost, memory_) {}

Ledger& EntryWalk::run(Function& entry) {
  const Context at{.stage = clocks_.size() > 1 ? kAllStages : 0, .is_entry = true};
  ledger_.set_stage(at.stage);
  // The caller keeps its inputs until the call ends.
  std::vector<Held> inputs;
  for (Node* arg : entry.args()) {
    const double bytes = local_.bytes_of(arg->output()).value_or(0);
    const bool is_elsewhere = !cost_.hardware().is_cpu && is_split_input(*arg, cost_.mesh());
    const double own = is_elsewhere ? 0 : bytes / cost_.sharers(cost_.mesh().splitting_axes());
    inputs.push_back({bytes, memory_.allocate(own, {arg->name(), {}, nullptr})});
    memory_.hold(inputs.back().buffer);
  }
  run_region(entry, inputs, at);
  return ledger_;
}

int EntryWalk::stage_of(const Node& node, const Context& at) const {
  if (at.stage != kAllStages) return at.stage;
  const DeviceSet devices = devices_of(node);
  if (!devices.axes.empty()) return devices.place;
  return node.has_attr(kOnceAttr) ? 0 : kAllStages;
}

// The results come with a reference each. `on_entry` runs once the region holds its arguments.
std::vector<Held> EntryWalk::run_region(Function& region, const std::vector<Held>& args,
                                        const Context& at, const std::function<void()>& on_entry) {
  Frame frame(local_, region, memory_);
  for (size_t i = 0; i < args.size(); ++i) frame.define(region.args()[i]->output(), args[i]);
  if (on_entry) on_entry();
  Run run{frame, at};
  cost_.hardware().is_cpu ? run_in_turn(region, run) : run_overlapped(region, run);
  ledger_.set_stage(at.stage);
  std::vector<Held> results;
  for (const Node* result : region.results()) {
    results.push_back(frame[result->input(0)]);
    memory_.hold(results.back().buffer);
  }
  frame.advance_to(INT32_MAX);
  return results;
}

// A segment, or a joint node.
void EntryWalk::run_nodes(const Step& step, Run& run) {
  Context at = run.at;
  at.stage = stage_of(*step.nodes[0], run.at);
  at.is_entry = false;
  const auto run_all = [&] {
    for (Node* node : step.nodes) run_node(*node, run.frame, at);
  };
  if (run.at.stage != kAllStages) return run_all();
  // Each stage enters a loop or a conditional of all of them as soon as it can.
  if (at.stage != kAllStages || step.kind == Step::Kind::kSegment)
    clocks_.idle_until(at.stage, run.ready.of_sources(step, at.stage));
  const StageClocks before = clocks_;
  const size_t spans = ledger_.spans().size();
  run_all();
  run.ready.note(step, at.stage, clocks_);
  if (run.at.is_entry && ledger_.spans().size() == spans) ledger_.add_spans_since(before);
}

void EntryWalk::run_node(Node& node, Frame& frame, Context at) {
  frame.advance_to(frame.time_of(node));
  at.is_recomputed = at.is_recomputed || node.has_attr(kRecomputedAttr);
  ledger_.set_stage(at.stage);
  ledger_.tick(node.origin());
  if (at.is_recomputed) ledger_.note_recomputed(node.op());
  if (node.is(kLoopOp))
    return node.has_attr(kMicroBatchesAttr) ? run_micro_batches(node, frame, at)
                                            : run_loop(node, frame, at);
  if (node.is("Case"))
    return at.loop != nullptr && is_task(node) ? run_task(node, frame, at)
                                               : run_conditional(node, frame, at);
  const OpWork work = ops_.run(node, frame, node.origin());
  ledger_.compute(cost_.seconds(work) * at.times, work.operations * at.times);
  if (at.loop != nullptr && traits_of(node).stores.operand >= 0) note_store(node, frame, at);
  if (at.loop != nullptr && node.has_attr(kAtSourceAttr)) note_early_rows(node, frame, at);
}

}  // namespace graphshard
