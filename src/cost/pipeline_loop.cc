#include "cost/pipeline_loop.h"

#include <absl/container/flat_hash_set.h>

#include <map>

namespace graphshard {
namespace {

// Beyond the greatest lag. Further micro-batches each take what the last of these did.
constexpr int kMostPlayed = 512;
constexpr int kMostSpans = 4096;

int lag_of(const PipelineLoop::Task& task) {
  return static_cast<int>(task.node->attr(kLagAttr).integer());
}

}  // namespace

PipelineLoop::PipelineLoop(const Node& loop, std::vector<Task> tasks,
                           const std::vector<Transfer>& transfers)
    : micro_batches_(static_cast<int>(loop.attr(kMicroBatchesAttr).integer())),
      tasks_(std::move(tasks)),
      hops_(tasks_.size()) {
  std::ranges::stable_sort(tasks_, {}, lag_of);
  lags_ = mapped(tasks_, lag_of);
  for (size_t k = 0; k < tasks_.size(); ++k) task_numbers_[tasks_[k].node] = k;
  Function& body = *regions_of(loop)[0];
  for (int i = 0; i < num_carried(loop); ++i) {
    twins_[body.results()[i]] = body.args()[i];
    twins_[body.args()[i]] = body.results()[i];
  }
  for (const auto& [node, cost] : transfers) {
    const std::vector<size_t> takers = tasks_reached(node, /*is_forward=*/true);
    for (const size_t source : tasks_reached(node, /*is_forward=*/false)) {
      for (const size_t taker : takers) add_hop(source, taker, cost);
    }
  }
}

// The nearest tasks that a node's values come from or go to, in this iteration or another.
std::vector<size_t> PipelineLoop::tasks_reached(Node* start, bool is_forward) const {
  std::vector<size_t> found;
  std::vector<Node*> open = {start};
  absl::flat_hash_set<const Node*> seen = {start};
  const auto reach = [&](Node* node) {
    if (!seen.insert(node).second) return;
    const auto task = task_numbers_.find(node);
    task == task_numbers_.end() ? open.push_back(node) : found.push_back(task->second);
  };
  while (!open.empty()) {
    const Node* node = open.back();
    open.pop_back();
    if (Node* twin = value_or(twins_, node)) reach(twin);
    if (is_forward) {
      for (const Use use : node->uses()) reach(use.user);
    } else {
      for (const Value input : node->inputs()) reach(input.node);
    }
  }
  return found;
}

void PipelineLoop::add_hop(size_t source, size_t taker, CostModel::CollectiveCost cost) {
  // What a later task gives is of an earlier micro-batch, and has long been there.
  if (source >= taker) return;
  std::vector<Hop>& hops = hops_[taker];
  const auto known = std::ranges::find(hops, source, &Hop::source);
  if (known == hops.end()) return hops.push_back({source, cost});
  known->cost.latency = std::max(known->cost.latency, cost.latency);
  known->cost.transfer += cost.transfer;
}

PipelineLoop::Ends PipelineLoop::ends_of_tasks(int count, const std::vector<double>& overheads,
                                               StageClocks& clocks) const {
  Ends ends(tasks_.size(), std::vector<double>(count));
  // Until when each hop's link is busy.
  auto sent = mapped(hops_, [](const auto& hops) { return std::vector<double>(hops.size()); });
  for (int t = 0; t < count + lags_.back(); ++t) {
    for (int stage = 0; stage < clocks.size(); ++stage) clocks.work(stage, overheads[stage]);
    for (size_t k = 0; k < tasks_.size() && lags_[k] <= t; ++k) {
      const int m = t - lags_[k];
      if (m >= count) continue;
      const int stage = tasks_[k].stage;
      for (size_t h = 0; h < hops_[k].size(); ++h) {
        const auto& [source, cost] = hops_[k][h];
        sent[k][h] = std::max(sent[k][h], ends[source][m]) + cost.transfer;
        clocks.idle_until(stage, sent[k][h] + cost.latency);
      }
      clocks.work(stage, tasks_[k].seconds);
      ends[k][m] = clocks.now(stage);
    }
  }
  return ends;
}

// Over the later half of the iterations in which all tasks work, and for the slowest task.
double PipelineLoop::period_of(const Ends& ends) const {
  constexpr int kMeasured = kMostPlayed / 2;
  double period = 0;
  for (size_t k = 0; k < tasks_.size(); ++k) {
    const size_t last = ends[k].size() - 1 - lags_[k];
    period = std::max(period, (ends[k][last] - ends[k][last - kMeasured]) / kMeasured);
  }
  return period;
}

void PipelineLoop::play(const std::vector<double>& overheads, StageClocks& clocks,
                        std::vector<Estimate::Span>& spans) const {
  const int count = std::min(micro_batches_, lags_.back() + kMostPlayed);
  const Ends ends = ends_of_tasks(count, overheads, clocks);
  const double skipped_seconds =
      count < micro_batches_ ? (micro_batches_ - count) * period_of(ends) : 0;
  clocks.work(kAllStages, skipped_seconds);
  add_spans(ends, skipped_seconds, spans);
}

// Where there are too many, the first and the last micro-batches get spans of their own.
void PipelineLoop::add_spans(const Ends& ends, double skipped_seconds,
                             std::vector<Estimate::Span>& spans) const {
  const int count = static_cast<int>(ends[0].size());
  const int at_each_end = std::clamp<int>(kMostSpans / 2 / std::ssize(tasks_), 1, kMostPlayed / 4);
  std::map<int, Estimate::Span> middles;
  for (size_t k = 0; k < tasks_.size(); ++k) {
    const Task& task = tasks_[k];
    const std::string_view kind = task.node->attr(kTaskAttr).string();
    const auto span_of = [&](int m, bool is_late) {
      const double end = ends[k][m] + (is_late ? skipped_seconds : 0);
      return Estimate::Span{task.stage,
                            kind,
                            end - task.seconds,
                            end,
                            m + (is_late ? micro_batches_ - count : 0),
                            task.recomputed_seconds};
    };
    const int first_late = std::max(at_each_end, count - at_each_end);
    for (int m = 0; m < std::min(at_each_end, count); ++m) spans.push_back(span_of(m, false));
    for (int m = first_late; m < count; ++m) spans.push_back(span_of(m, true));
    if (first_late == at_each_end) continue;
    const Estimate::Span own{task.stage, Estimate::Span::kSteady, span_of(at_each_end, false).start,
                             span_of(first_late - 1, true).end};
    Estimate::Span& middle = middles.try_emplace(task.stage, own).first->second;
    middle.start = std::min(middle.start, own.start);
    middle.end = std::max(middle.end, own.end);
  }
  for (const auto& [stage, middle] : middles) spans.push_back(middle);
}

}  // namespace graphshard
