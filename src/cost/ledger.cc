#include "cost/ledger.h"

namespace graphshard {

void Ledger::tick(const Origin& origin) {
  memory_.tick();
  ticks_.push_back({stage(), origin});
}

void Ledger::compute(double seconds, double operations) {
  ticks_.back().compute_seconds += seconds;
  ticks_.back().operations += operations;
  clocks_.work(stage(), seconds);
}

void Ledger::start(Estimate::Collective collective) {
  ticks_.back().collective_seconds += collective.seconds;
  collectives_.push_back(std::move(collective));
}

void Ledger::wait_for_collective(double seconds) {
  ticks_.back().waiting_seconds += seconds;
  clocks_.work(stage(), seconds);
}

void Ledger::add_spans_since(const StageClocks& before) {
  for (int stage = 0; stage < clocks_.size(); ++stage) {
    const double seconds = clocks_.busy(stage) - before.busy(stage);
    if (seconds <= 0) continue;
    const double end = clocks_.now(stage);
    std::vector<Estimate::Span>& spans = other_spans_[stage];
    // A gap that no drawing could show is closed.
    constexpr double kLeastGap = 1e-3;
    if (spans.empty() || end - seconds - spans.back().end > kLeastGap * end)
      spans.push_back({stage, Estimate::Span::kOther, end - seconds, end});
    spans.back().end = end;
  }
}

double Ledger::recomputed_seconds_since(size_t tick) const {
  double seconds = 0;
  for (const Tick& each : std::span(ticks_).subspan(tick))
    seconds += each.recomputed_op.empty() ? 0 : each.compute_seconds;
  return seconds;
}

void Ledger::strike_out(const Mark& from, const Mark& to) {
  for (size_t i = from.tick; i < to.tick; ++i) ticks_[i] = {ticks_[i].stage, ticks_[i].origin};
  for (size_t i = from.collective; i < to.collective; ++i) collectives_[i].op = {};
}

void Ledger::add_times(Estimate& estimate) const {
  std::vector<Estimate::Stage>& stages = estimate.stages;
  for (const Tick& tick : ticks_) {
    const bool is_recomputed = !tick.recomputed_op.empty();
    const std::span<Estimate::Stage> all(stages);
    for (Estimate::Stage& stage : tick.stage == kAllStages ? all : all.subspan(tick.stage, 1)) {
      stage.compute_seconds += tick.compute_seconds;
      stage.collective_seconds += tick.collective_seconds;
      stage.overlap_seconds += tick.collective_seconds - tick.waiting_seconds;
      stage.recomputed_seconds += is_recomputed ? tick.compute_seconds : 0;
      (is_recomputed ? estimate.recomputed_operations : estimate.operations) += tick.operations;
    }
    if (is_recomputed)
      estimate.recomputed.push_back({tick.origin, tick.recomputed_op, tick.compute_seconds});
  }
  for (Estimate::Stage& stage : stages) {
    if (stages.size() > 1)
      stage.idle_seconds = std::max(0.0, clocks_.now(kAllStages) - stage.busy_seconds());
  }
  static_cast<Times&>(estimate) = std::ranges::max(stages, {}, &Estimate::Stage::busy_seconds);
}

// The stage's idle time is spread evenly, as a loop's iterations are drawn as one.
void Ledger::add_moments(int stage, Estimate& estimate) const {
  constexpr size_t kMostListed = 32;
  const std::vector<double> live = memory_.bytes_by_tick(stage);
  const double busy = estimate.stages[stage].busy_seconds();
  const double stretch = busy > 0 ? estimate.seconds() / busy : 1;
  double seconds = 0;
  for (size_t i = 0; i < ticks_.size(); ++i) {
    const Tick& tick = ticks_[i];
    if (i == 0 || i + 1 == ticks_.size() || live[i] != live[i - 1])
      estimate.timeline.push_back({seconds * stretch, live[i], tick.origin});
    if (tick.stage == stage || tick.stage == kAllStages)
      seconds += tick.compute_seconds + tick.waiting_seconds;
  }
  const auto peak = static_cast<int>(std::ranges::max_element(live) - live.begin());
  estimate.at_peak = memory_.largest_at(peak, stage, kMostListed);
}

Estimate Ledger::finish(const std::vector<int64_t>& variable_bytes,
                        const std::vector<int>& stages) {
  std::erase_if(collectives_, [](const Estimate::Collective& e) { return e.op.empty(); });
  Estimate estimate;
  estimate.collectives = std::move(collectives_);
  estimate.spans = std::move(spans_);
  for (const std::vector<Estimate::Span>& others : other_spans_)
    estimate.spans.insert(estimate.spans.end(), others.begin(), others.end());
  estimate.stages.resize(clocks_.size());
  add_times(estimate);
  const std::vector<double> peaks = memory_.peak_by_stage(clocks_.size());
  for (size_t device = 0; device < stages.size(); ++device) {
    const auto variables = static_cast<double>(variable_bytes[device]);
    estimate.variable_bytes.push_back(variables);
    estimate.peak_bytes.push_back(variables + peaks[stages[device]]);
    double& fullest = estimate.stages[stages[device]].peak_bytes;
    fullest = std::max(fullest, estimate.peak_bytes.back());
  }
  add_moments(stages[std::ranges::max_element(estimate.peak_bytes) - estimate.peak_bytes.begin()],
              estimate);
  return estimate;
}

}  // namespace graphshard
