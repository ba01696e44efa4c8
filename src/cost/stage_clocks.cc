#include "cost/stage_clocks.h"

namespace graphshard {

std::span<StageClocks::Clock> StageClocks::clocks_of(int stage) {
  return stage == kAllStages ? std::span(clocks_) : std::span(clocks_).subspan(stage, 1);
}

double StageClocks::now(int stage) const {
  return stage == kAllStages ? std::ranges::max(clocks_, {}, &Clock::now).now : clocks_[stage].now;
}

void StageClocks::work(int stage, double seconds) {
  for (Clock& clock : clocks_of(stage)) {
    clock.now += seconds;
    clock.busy += seconds;
  }
}

void StageClocks::idle_until(int stage, double time) {
  for (Clock& clock : clocks_of(stage)) clock.now = std::max(clock.now, time);
}

void ReadyTimes::add(const Step& step, std::vector<double> times) {
  for (const Node* node : step.nodes) rows_[node] = times_.size();
  times_.push_back(std::move(times));
}

void ReadyTimes::note(const Step& step, double time) { add(step, {time}); }

void ReadyTimes::note(const Step& step, int stage, const StageClocks& clocks) {
  if (stage != kAllStages) return note(step, clocks.now(stage));
  std::vector<double> times;
  for (int s = 0; s < clocks.size(); ++s) times.push_back(clocks.now(s));
  add(step, std::move(times));
}

double ReadyTimes::of(const Node& node, int stage) const {
  const auto row = rows_.find(&node);
  if (row == rows_.end()) return 0;
  const std::vector<double>& times = times_[row->second];
  if (times.size() == 1) return times[0];
  // Each stage then goes on from its own time.
  return stage == kAllStages ? 0 : times[stage];
}

double ReadyTimes::of_sources(const Step& step, int stage) const {
  double latest = 0;
  for (const Node* node : step.nodes)
    for_each_source(*node, [&](const Node& from) { latest = std::max(latest, of(from, stage)); });
  return latest;
}

}  // namespace graphshard
