// Walks the local program once, by its schedule, for one device of each stage.
#include "cost/estimate.h"

#include "analysis/result_sets.h"
#include "cost/gpu_collectives.h"
#include "cost/ledger.h"
#include "cost/op_runner.h"
#include "cost/pipeline_loop.h"
#include "local/devices.h"
#include "local/schedule.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

constexpr double kMostTimes = 1e18;
// TensorFlow's allocator for GPUs hands out multiples of this.
constexpr double kGpuGranule = 256;

// A GPU gets only its own part of such an input, which stays on the host.
bool is_split_input(const Node& arg) {
  const auto is_slice = [](Use use) { return use.user->is("Slice"); };
  return std::ranges::any_of(arg.uses(), [&](Use use) {
    return use.user->is("EnsureShape") && std::ranges::any_of(use.user->uses(), is_slice);
  });
}

// What the walk gathers in the body of a loop of micro-batches.
struct MicroBatchLoop {
  double count;
  int first_tick;
  std::vector<PipelineLoop::Task> tasks = {};
  std::vector<PipelineLoop::Transfer> transfers = {};
  std::vector<LiveRanges::Copies> stored = {};
};

// Where the walk is.
struct Context {
  int stage;  // That runs the region, or kAllStages if its steps say which.
  double times = 1;
  bool is_recomputed = false;
  bool is_entry = false;
  MicroBatchLoop* loop = nullptr;
};

class EntryWalk {
 public:
  EntryWalk(const LocalProgram& local, const CostModel& cost)
      : local_(local),
        cost_(cost),
        memory_(cost.hardware().is_cpu ? 0 : kGpuGranule),
        ledger_(local.step.num_stages(local.mesh), memory_),
        clocks_(ledger_.clocks()),
        ops_(local, cost, memory_) {}

  Ledger& run(Function& entry) {
    const Context at{.stage = clocks_.size() > 1 ? kAllStages : 0, .is_entry = true};
    ledger_.set_stage(at.stage);
    // The caller keeps its inputs until the call ends.
    std::vector<Held> inputs;
    for (Node* arg : entry.args()) {
      const double bytes = local_.bytes_of(arg->output()).value_or(0);
      const bool is_elsewhere = !cost_.hardware().is_cpu && is_split_input(*arg);
      const double own = is_elsewhere ? 0 : bytes / cost_.sharers(cost_.mesh().splitting_axes());
      inputs.push_back({bytes, memory_.allocate(own, {arg->name(), {}, nullptr})});
      memory_.hold(inputs.back().buffer);
    }
    run_region(entry, inputs, at);
    return ledger_;
  }

 private:
  // One run of a region.
  struct Run {
    Frame& frame;
    const Context& at;
    ReadyTimes ready = {};
  };

  int stage_of(const Node& node, const Context& at) const {
    if (at.stage != kAllStages) return at.stage;
    const DeviceSet devices = devices_of(node);
    if (!devices.axes.empty()) return devices.place;
    return node.has_attr(kOnceAttr) ? 0 : kAllStages;
  }

  // The results come with a reference each. `on_entry` runs once the region holds its arguments.
  std::vector<Held> run_region(Function& region, const std::vector<Held>& args, const Context& at,
                               const std::function<void()>& on_entry = {}) {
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

  // A CPU's cores do its collectives too.
  void run_in_turn(Function& region, Run& run) {
    for (const Step& step : local_.schedules.at(&region)) {
      if (step.kind != Step::Kind::kCollective) {
        run_nodes(step, run);
        continue;
      }
      const auto [ready, seconds] = start_collectives(step, run);
      clocks_.idle_until(ledger_.stage(), ready);
      ledger_.wait_for_collective(seconds);
      define_shared_results(step.nodes, run.frame);
      if (run.at.stage == kAllStages) run.ready.note(step, ledger_.stage(), clocks_);
    }
  }

  // A GPU computes while its links carry one collective after another.
  void run_overlapped(Function& region, Run& run) {
    const std::vector<Step>& steps = local_.schedules.at(&region);
    const std::vector<Flight> flights = plan_flights(region, steps);
    const std::vector<std::vector<size_t>> due = flights_due(flights);
    keep_constants(region, run.at);
    struct Links {
      GpuCollectives buffers;
      double busy_until = 0;
    };
    const Links idle{
        {local_, run.frame, memory_, cost_.uses_collective_ops() && !has_separate_results(region)}};
    std::map<int, Links> links;
    const auto links_for = [&](const Step& step) -> Links& {
      ledger_.set_stage(stage_of(*step.nodes[0], run.at));
      return links.try_emplace(ledger_.stage(), idle).first->second;
    };
    std::vector<double> arrivals(steps.size());
    for (size_t s = 0; s <= steps.size(); ++s) {
      for (const size_t earlier : due[s]) {
        GpuCollectives& buffers = links_for(steps[earlier]).buffers;
        ledger_.tick(steps[earlier].nodes[0]->origin());
        buffers.pass_halfway(steps[earlier]);
        if (flights[earlier].landing == s) land(steps[earlier], arrivals[earlier], buffers);
      }
      if (s == steps.size()) break;
      Links& own = links_for(steps[s]);
      if (steps[s].kind == Step::Kind::kCollective) {
        const auto [ready, seconds] = start_collectives(steps[s], run);
        arrivals[s] = own.busy_until = std::max(own.busy_until, ready) + seconds;
        own.buffers.start(steps[s]);
        if (run.at.stage == kAllStages) run.ready.note(steps[s], arrivals[s]);
      } else {
        run_nodes(steps[s], run);
        if (steps[s].nodes[0]->has_attr(kOpensWritesAttr))
          for (auto& [stage, each] : links) each.buffers.note_barrier();
      }
      // What the step was the last to need is free before the next collective lands.
      run.frame.finish_step(s);
    }
    for (auto& [stage, each] : links) each.buffers.finish();
  }

  // A GPU keeps even the smallest constants in its memory, but for int32 ones.
  void keep_constants(Function& region, const Context& at) {
    for (Node* node : region.body().nodes()) {
      if (!is_rematerialized(*node) || node->output().type() == DataType::kInt32) continue;
      ledger_.set_stage(stage_of(*node, at));
      memory_.allocate_for_good(local_.bytes_of(node->output()).value_or(0), node->origin());
    }
  }

  void land(const Step& step, double arrival, GpuCollectives& buffers) {
    ledger_.tick(step.nodes[0]->origin());
    buffers.land(step);
    if (!step.nodes[0]->is(kSendRecvOp))
      ledger_.wait_for_collective(std::max(0.0, arrival - clocks_.now(ledger_.stage())));
    clocks_.idle_until(ledger_.stage(), arrival);
  }

  struct Start {
    double ready;  // The time from which they can run.
    double seconds;
  };

  Start start_collectives(const Step& step, Run& run) {
    const Node& first = *step.nodes[0];
    const int stage = stage_of(first, run.at);
    run.frame.advance_to(run.frame.time_of(first));
    ledger_.set_stage(stage);
    ledger_.tick(first.origin());
    Estimate::Collective all{first.op(), axes_of(first), 0, run.at.times, 0, {}, stage};
    all.micro_batches = run.at.loop == nullptr ? 1 : run.at.loop->count;
    for (const Node* node : step.nodes) {
      all.bytes += operand_bytes(*node, run.frame);
      all.origins.push_back(node->origin());
    }
    Start start{};
    if (first.is(kSendRecvOp)) {
      start = start_transfers(step, run);
    } else {
      const auto [latency, transfer] =
          cost_.collective(kind_of_collective(first), all.axes, all.bytes);
      start = {clocks_.now(stage), (latency + transfer) * run.at.times};
    }
    all.seconds = start.seconds;
    ledger_.start(std::move(all));
    return start;
  }

  double operand_bytes(const Node& collective, const Frame& frame) const {
    const Value operand = collective.input(0);
    return local_.bytes_of(operand).value_or(
        collective.is(kSendRecvOp) ? frame[operand].bytes : declared_bytes(collective));
  }

  // They set out when the sender has their operands, whatever the receiver is doing. Their latency
  // keeps neither a core nor a link busy.
  Start start_transfers(const Step& step, Run& run) {
    const Context& at = run.at;
    Start all{};
    for (Node* node : step.nodes) {
      const DeviceSet from{axes_of(*node), static_cast<int>(node->attr("source").integer())};
      const auto [latency, transfer] =
          cost_.transfer(from, devices_of(*node), operand_bytes(*node, run.frame));
      const double sent = run.ready.of(*node->input(0).node, from.place);
      all.ready = std::max(all.ready, sent + latency * at.times);
      all.seconds += transfer * at.times;
      if (at.loop == nullptr) continue;
      const double each = at.times / at.loop->count;
      at.loop->transfers.push_back({node, {latency * each, transfer * each}});
    }
    return all;
  }

  void define_shared_results(const std::vector<Node*>& nodes, Frame& frame) {
    using Kind = ReshardStep::Kind;
    const Kind kind = kind_of_collective(*nodes[0]);
    const double devices = cost_.mesh().num_shards(axes_of(*nodes[0]));
    const double sharers = cost_.sharers(axes_of(*nodes[0]));
    const double growth = kind == Kind::kAllGather       ? devices
                          : kind == Kind::kReduceScatter ? 1 / devices
                                                         : 1;
    const bool is_one_result = kind == Kind::kAllGather || kind == Kind::kAllReduce;
    // Within one process, a sum is written over one of its terms.
    if (cost_.sharers(cost_.mesh().splitting_axes()) == cost_.mesh().num_devices() &&
        (kind == Kind::kAllReduce || kind == Kind::kReduceScatter)) {
      frame.advance_to(frame.time_of(*nodes[0]) + 1);
      tick({0, 0, nodes[0]->origin()});
    }
    for (Node* node : nodes) {
      const double given =
          node->is(kSendRecvOp) ? operand_bytes(*node, frame) : declared_bytes(*node);
      const double bytes = local_.bytes_of(node->output()).value_or(given * growth);
      const double own = bytes / (is_one_result ? sharers : 1);
      const bool stays_put = kind == Kind::kPermute && sharers == devices;
      frame.define(node->output(), {bytes, stays_put ? frame[node->input(0)].buffer
                                                     : memory_.allocate(own, node->origin())});
      // What comes from another memory lies there in pieces before it is joined or summed.
      if (sharers < devices && kind != Kind::kPermute)
        memory_.allocate_briefly(std::max(bytes, given) / sharers, node->origin());
    }
  }

  // A segment, or a joint node.
  void run_nodes(const Step& step, Run& run) {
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

  void run_node(Node& node, Frame& frame, Context at) {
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
  }

  // A list from outside the loop keeps a value of each micro-batch, and a ring those of a few.
  void note_store(const Node& node, const Frame& frame, const Context& at) {
    const LiveRanges::Buffer list = frame[node.input(0)].buffer;
    const int operand = traits_of(node).stores.operand;
    if (operand == 0 || memory_.was_made_since(list, at.loop->first_tick)) return;
    double others = at.loop->count - 1;
    if (node.has_attr(kDelayAttr))
      others = std::min(others, static_cast<double>(node.attr(kDelayAttr).integer()));
    at.loop->stored.push_back({frame[node.input(operand)].buffer, others, at.stage});
  }

  // Each operand takes an op, on the stage that it is for.
  void pass_operands(const Node& owner, const Context& at) {
    if (at.stage != kAllStages)
      return ledger_.compute(cost_.seconds({}) * owner.num_inputs() * at.times);
    for (const Node* arg : regions_of(owner)[0]->args()) {
      ledger_.set_stage(stage_of(*arg, at));
      ledger_.tick(owner.origin());
      ledger_.compute(cost_.seconds({}) * at.times);
    }
  }

  void define_results(Node& owner, const std::vector<Held>& results, Frame& frame) {
    for (const Value output : owner.outputs()) {
      const Held& result = results[output.index];
      frame.define(output, {local_.bytes_of(output).value_or(result.bytes), result.buffer});
      memory_.release(result.buffer);
    }
  }

  // One iteration stands for all, with the lists as long as they are in the last.
  void run_loop(Node& loop, Frame& frame, Context at) {
    const double count = local_.iterations.at(&loop);
    at.times = std::min(at.times * count, kMostTimes);
    pass_operands(loop, at);
    const size_t first_kept = memory_.num_kept();
    const int first_tick = memory_.now() + 1;
    const std::vector<Held> results =
        run_region(*regions_of(loop)[0], frame.all(loop.inputs()), at,
                   [&] { frame.advance_to(frame.time_of(loop) + 1); });
    memory_.repeat_kept(first_kept, first_tick, count);
    define_results(loop, results, frame);
  }

  // One iteration in which all tasks work stands for all micro-batches.
  void run_micro_batches(Node& loop, Frame& frame, Context at) {
    const StageClocks before = clocks_;
    MicroBatchLoop own{static_cast<double>(loop.attr(kMicroBatchesAttr).integer()), 0};
    at.times = std::min(at.times * own.count, kMostTimes);
    at.loop = &own;
    pass_operands(loop, at);
    own.first_tick = memory_.now() + 1;
    const std::vector<Held> operands = later_operands(loop, frame, at);
    const std::vector<Held> results = run_region(*regions_of(loop)[0], operands, at, [&] {
      for (const Held& operand : operands) memory_.release(operand.buffer);
    });
    memory_.keep_copies(own.stored, own.first_tick);
    define_results(loop, results, frame);
    if (own.tasks.empty()) return;
    std::vector<double> overheads;
    for (int stage = 0; stage < clocks_.size(); ++stage)
      overheads.push_back((clocks_.busy(stage) - before.busy(stage)) / own.count);
    for (const PipelineLoop::Task& task : own.tasks) overheads[task.stage] -= task.seconds;
    clocks_ = before;
    PipelineLoop(loop, std::move(own.tasks), own.transfers)
        .play(overheads, clocks_, ledger_.spans());
  }

  // After the first iteration a carried tensor is one that the body has made, whatever stood for it
  // at first. Each comes with a reference.
  std::vector<Held> later_operands(Node& loop, Frame& frame, const Context& at) {
    Function& body = *regions_of(loop)[0];
    std::vector<Held> operands = frame.all(loop.inputs());
    std::vector<int> renewed;
    for (int i = 0; i < num_carried(loop); ++i) {
      const Value next = body.results()[i]->input(0);
      const std::optional<double> bytes = local_.bytes_of(next);
      if (!bytes || next.type() == DataType::kVariant || next.node == body.args()[i]) continue;
      operands[i] = {*bytes};
      renewed.push_back(i);
    }
    for (const Held& operand : operands) memory_.hold(operand.buffer);
    frame.advance_to(frame.time_of(loop) + 1);
    ledger_.tick(loop.origin());
    for (const int i : renewed) {
      ledger_.set_stage(stage_of(*body.args()[i], at));
      const Origin origin = body.results()[i]->input(0).node->origin();
      memory_.hold(operands[i].buffer = memory_.allocate(operands[i].bytes, origin));
    }
    ledger_.set_stage(at.stage);
    return operands;
  }

  void run_task(Node& task, Frame& frame, const Context& at) {
    const int stage = std::max(at.stage, 0);
    const double began = clocks_.busy(stage);
    const auto first_tick = static_cast<size_t>(memory_.now());
    pass_operands(task, at);
    // It is lowered, and so lets go of its operands, unless a segment's call holds them.
    const std::vector<Held> results =
        run_region(*regions_of(task).back(), frame.all(task.inputs().subspan(1)), at,
                   [&] { frame.advance_to(frame.time_of(task) + 2); });
    define_results(task, results, frame);
    at.loop->tasks.push_back({&task, stage, (clocks_.busy(stage) - began) / at.loop->count,
                              ledger_.recomputed_seconds_since(first_tick) / at.loop->count});
  }

  // The time is the slowest branch's, and the memory the fullest one's.
  void run_conditional(Node& conditional, Frame& frame, const Context& at) {
    pass_operands(conditional, at);
    const std::vector<Held> operands = frame.all(conditional.inputs().subspan(1));
    std::vector<Held> outputs(conditional.num_outputs(), {0});
    std::vector<double> made_bytes(outputs.size());
    const Ledger::Mark start = ledger_.mark();
    std::pair slowest(start, start);
    for (Function* branch : regions_of(conditional)) {
      clocks_ = start.clocks;
      const Ledger::Mark begun = ledger_.mark();
      const std::vector<Held> results = run_region(*branch, operands, at);
      for (size_t i = 0; i < results.size(); ++i) {
        outputs[i].bytes = std::max(outputs[i].bytes, results[i].bytes);
        if (memory_.was_made_since(results[i].buffer, static_cast<int>(begun.tick))) {
          made_bytes[i] = std::max(made_bytes[i], memory_.bytes_of(results[i].buffer));
        } else if (results[i].buffer != LiveRanges::kNone) {
          outputs[i].buffer = results[i].buffer;
        }
      }
      for (const Held& result : results) memory_.release(result.buffer);
      std::pair faster(begun, ledger_.mark());
      if (clocks_.now(at.stage) > slowest.second.clocks.now(at.stage)) std::swap(faster, slowest);
      ledger_.strike_out(faster.first, faster.second);
    }
    clocks_ = slowest.second.clocks;
    ledger_.tick(conditional.origin());
    for (const Value output : conditional.outputs()) {
      Held& held = outputs[output.index];
      ledger_.set_stage(stage_of(*regions_of(conditional)[0]->results()[output.index], at));
      if (made_bytes[output.index] > 0)
        held.buffer = memory_.allocate(made_bytes[output.index], conditional.origin());
      frame.define(output, held);
    }
  }

  const LocalProgram& local_;
  const CostModel& cost_;
  LiveRanges memory_;
  Ledger ledger_;
  StageClocks& clocks_;
  OpRunner ops_;
};

}  // namespace

std::vector<Estimate> estimate(const LocalProgram& program, const CostModel& cost,
                               const std::vector<int>& entries) {
  const std::vector<int64_t> variable_bytes = variable_bytes_by_device(program, program.mesh);
  std::vector<int> stages(variable_bytes.size());
  for (int device = 0; program.step.has_stages() && device < std::ssize(stages); ++device)
    stages[device] = program.mesh.coordinate(device, program.step.stage_axis);
  std::vector<Estimate> estimates;
  for (int e = 0; e < std::ssize(program.entries); ++e) {
    if (!entries.empty() && !is_one_of(e, entries)) continue;
    EntryWalk walk(program, cost);
    estimates.push_back(walk.run(*program.entries[e].function).finish(variable_bytes, stages));
  }
  return estimates;
}

}  // namespace graphshard
