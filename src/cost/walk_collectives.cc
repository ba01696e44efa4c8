// How the walk goes through the steps of a region, and what their collectives take.
#include "analysis/result_sets.h"
#include "cost/entry_walk.h"
#include "local/devices.h"
#include "local/schedule.h"

namespace graphshard {

// A CPU's cores do its collectives too.
void EntryWalk::run_in_turn(Function& region, Run& run) {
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
void EntryWalk::run_overlapped(Function& region, Run& run) {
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
void EntryWalk::keep_constants(Function& region, const Context& at) {
  for (Node* node : region.body().nodes()) {
    if (!is_rematerialized(*node) || node->output().type() == DataType::kInt32) continue;
    ledger_.set_stage(stage_of(*node, at));
    memory_.allocate_for_good(local_.bytes_of(node->output()).value_or(0), node->origin());
  }
}

void EntryWalk::land(const Step& step, double arrival, GpuCollectives& buffers) {
  ledger_.tick(step.nodes[0]->origin());
  buffers.land(step);
  if (!step.nodes[0]->is(kSendRecvOp))
    ledger_.wait_for_collective(std::max(0.0, arrival - clocks_.now(ledger_.stage())));
  clocks_.idle_until(ledger_.stage(), arrival);
}

EntryWalk::Start EntryWalk::start_collectives(const Step& step, Run& run) {
  const Node& first = *step.nodes[0];
  const int stage = stage_of(first, run.at);
  run.frame.advance_to(run.frame.time_of(first));
  ledger_.set_stage(stage);
  ledger_.tick(first.origin());
  Estimate::Collective all{first.op(), axes_of(first), 0, run.at.times, 0, {}, stage};
  all.region = first.graph().function();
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

double EntryWalk::operand_bytes(const Node& collective, const Frame& frame) const {
  const Value operand = collective.input(0);
  return local_.bytes_of(operand).value_or(collective.is(kSendRecvOp) ? frame[operand].bytes
                                                                      : declared_bytes(collective));
}

// They set out when the sender has their operands, whatever the receiver is doing. Their latency
// keeps neither a core nor a link busy.
EntryWalk::Start EntryWalk::start_transfers(const Step& step, Run& run) {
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

void EntryWalk::define_shared_results(const std::vector<Node*>& nodes, Frame& frame) {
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
    ledger_.tick(nodes[0]->origin());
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

}  // namespace graphshard
