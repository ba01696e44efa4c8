#include "local/recompute/ladder.h"

namespace graphshard {
namespace {

// Prices double from 2 on.
constexpr int kPrices = 12;

CutProblem::Answer answer_at(const CutProblem& problem, int rung) {
  return problem.solve(rung == 0 ? 0 : 1U << static_cast<unsigned>(rung));
}

// Adds the answers above rung `low`, whose own is the ladder's last, up to `top`, that of `high`.
void climb(const CutProblem& problem, int low, int high, CutProblem::Answer top, Ladder& ladder) {
  if (top.kept_bytes >= ladder.back().kept_bytes) return;
  if (high == low + 1) return ladder.push_back(std::move(top));
  const int middle = (low + high) / 2;
  climb(problem, low, middle, answer_at(problem, middle), ladder);
  climb(problem, middle, high, std::move(top), ladder);
}

}  // namespace

const Ladder& Ladders::of(CutProblem problem) {
  const auto [entry, is_new] = known_.try_emplace(std::move(problem));
  auto& [key, ladder] = *entry;
  if (is_new) {
    ladder.push_back(answer_at(key, 0));
    climb(key, 0, kPrices, answer_at(key, kPrices), ladder);
  }
  return ladder;
}

size_t Budget::add_block(int stage, const Ladder& ladder, double runs) {
  add_fixed(stage, runs * ladder.front().kept_bytes);
  double time_per_byte = 0;
  for (size_t rung = 1; rung < ladder.size(); ++rung) {
    const double saved = ladder[rung - 1].kept_bytes - ladder[rung].kept_bytes;
    time_per_byte = std::max(time_per_byte, (ladder[rung].time - ladder[rung - 1].time) / saved);
    steps_.push_back({time_per_byte, first_answers_.size(), stage, in_flight_[stage] * runs * saved,
                      &ladder[rung]});
  }
  first_answers_.push_back(&ladder.front());
  return first_answers_.size() - 1;
}

std::vector<const CutProblem::Answer*> Budget::choose(double share) const {
  std::vector<Step> steps = steps_;
  std::ranges::stable_sort(steps, {}, &Step::time_per_byte);
  const double limit = share * std::ranges::max(kept_);
  std::vector<double> kept = kept_;
  std::vector<const CutProblem::Answer*> answers = first_answers_;
  for (const Step& step : steps) {
    if (share > 0 && kept[step.stage] <= limit) continue;
    kept[step.stage] -= step.saved_bytes;
    answers[step.block] = step.answer;
  }
  return answers;
}

}  // namespace graphshard
