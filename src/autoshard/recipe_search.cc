#include "autoshard/recipe_search.h"

#include <cmath>

#include "autoshard/fitting.h"
#include "autoshard/recipe_space.h"

namespace graphshard {
namespace {

// The budget: so many values may pass through trials, which are at least and at most so many.
constexpr size_t kValuesForTrials = 800'000;
constexpr size_t kFewestTrials = 12;
constexpr size_t kMostTrials = 64;
// A search ends after so many trials in a row that bring nothing.
constexpr int kPatienceForStandardPlans = 2;
constexpr int kPatience = 6;
// How far off the rough model may be before any trial, and a forecast for each unit of its distance
// from the nearest trial.
constexpr double kDoubtOfSeconds = 1.4;
constexpr double kDoubtOfBytes = 3;
constexpr double kDoubtByDistance = 0.015;

bool is_plain(const Arrangement& arrangement, const Recipe& recipe) {
  return arrangement.stages.empty() && recipe.micro_batches == 1 && !recipe.kept_share;
}

bool admits(Family family, const Arrangement& arrangement) {
  if (family == Family::kAny) return true;
  const int data = batch_axis_of(arrangement.mesh);
  const bool splits_batch_by_default =
      arrangement.replicas() == (data < 0 ? AxisList() : AxisList::of({data}));
  if (!splits_batch_by_default || !arrangement.sequence.empty()) return false;
  if (!arrangement.stages.empty()) return family == Family::kMegatronWithStages;
  if (!arrangement.model.empty()) return family == Family::kMegatron;
  return family == Family::kDataParallel || family == Family::kShardedWeights;
}

bool admits(Family family, const Recipe& recipe) {
  if (family == Family::kAny) return true;
  if (recipe.shards_sequence || recipe.interleaving > 1) return false;
  if (family == Family::kDataParallel) return recipe.sharding == StateSharding::kNone;
  return (family == Family::kShardedWeights) == (recipe.sharding == StateSharding::kWeights);
}

template <typename Place>
double distance(const Place& a, const Place& b) {
  float sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::abs(a[i] - b[i]);
  return sum;
}

}  // namespace

// The trials' ratios to the rough model are averaged, with most weight by far on the nearest.
class RecipeSearch::Forecast {
 public:
  explicit Forecast(const Candidate& of) : candidate(of) {}

  void learn(const Trial& trial) {
    const double away = distance(candidate.place, trial.candidate.place);
    const bool is_same = trial.candidate.arrangement == candidate.arrangement &&
                         trial.candidate.recipe == candidate.recipe;
    is_done |= is_same || (!trial.score.exists() && shares_fault(trial.candidate, away));
    if (!trial.score.exists()) return;
    const RoughCost& rough = trial.candidate.rough;
    const double square = (away + 0.1) * (away + 0.1);
    const double weight = 1 / (square * square);
    const double other_bytes = std::max(trial.score.bytes - rough.state_bytes,
                                        rough.other_bytes / kDoubtOfBytes / kDoubtOfBytes);
    weights_ += weight;
    seconds_ratios_ += weight * trial.score.seconds / std::max(rough.seconds, 1e-12);
    bytes_ratios_ += weight * other_bytes / rough.other_bytes;
    nearest_ = std::min(nearest_, away);
  }

  Score expected() const {
    const RoughCost& rough = candidate.rough;
    if (weights_ == 0) return {rough.seconds, rough.state_bytes + rough.other_bytes};
    return {rough.seconds * seconds_ratios_ / weights_,
            rough.state_bytes + rough.other_bytes * bytes_ratios_ / weights_};
  }

  // As good as it may turn out to be.
  Score hoped() const {
    const double factor = 1 / (1 + kDoubtByDistance * nearest_);
    return {expected().seconds * factor, expected().bytes * factor * factor};
  }

  // Whether it is expected to fit well without its recomputation, which is always quicker.
  bool recomputes_in_vain(double most_bytes) const {
    constexpr double kMargin = 1.25;
    const double ratio = weights_ == 0 ? 1 : bytes_ratios_ / weights_;
    return candidate.recipe.kept_share &&
           candidate.rough.state_bytes + candidate.unrecomputed_bytes * ratio * kMargin <
               most_bytes;
  }

  Candidate candidate;
  bool is_done = false;

 private:
  // The model has too few layers for the stages, or the plan is much like one that failed.
  bool shares_fault(const Candidate& failed, double away) const {
    const auto runs = [](const Candidate& c) {
      return c.place[0] + std::log2(c.recipe.interleaving);
    };
    return away < 2 || (failed.place[0] > 0 && runs(candidate) >= runs(failed));
  }

  double weights_ = 0;
  double seconds_ratios_ = 0;
  double bytes_ratios_ = 0;
  double nearest_ = 8;
};

RecipeSearch::RecipeSearch(const SearchTask& task, const PlanDrafts& drafts,
                           const Workload& workload, Contest& contest, size_t num_values)
    : task_(task),
      drafts_(drafts),
      workload_(workload),
      contest_(contest),
      most_trials_(std::clamp(kValuesForTrials / (num_values + 1), kFewestTrials, kMostTrials)),
      arrangements_(list_arrangements(task, workload)),
      models_(arrangements_.size()),
      layouts_(arrangements_.size()) {}

bool RecipeSearch::is_large() const { return most_trials_ < kMostTrials / 2; }

RecipeSearch::Candidate RecipeSearch::candidate_for(int arrangement, const Recipe& recipe) {
  const Arrangement& parts = arrangements_[arrangement];
  std::optional<RoughModel>& model = models_[arrangement];
  if (!model) {
    const Target target = task_.target_with(parts.mesh);
    model.emplace(workload_, parts, CostModel(task_.hardware, target));
  }
  const auto doublings = [&](AxisList axes) { return std::log2(parts.size(axes)); };
  // Whether a plan does a thing at all matters more than how much.
  const auto and_any = [](double amount) { return amount > 0 ? amount + 1 : 0; };
  const bool has_minor_stages = !parts.stages.empty() && parts.stages[0] > 0;
  const std::array<double, std::tuple_size_v<Place>> measures = {
      and_any(doublings(parts.stages)),
      and_any(doublings(parts.model)),
      and_any(doublings(parts.sequence)),
      and_any(doublings(parts.shards) / 2),
      has_minor_stages ? 0.5 : 0,
      std::pow(static_cast<int>(recipe.sharding), 2.0),
      recipe.shards_sequence ? 1.0 : 0,
      and_any(std::log2(recipe.micro_batches) / 2),
      and_any(std::log2(recipe.interleaving) / 2),
      recipe.kept_share ? 3 - 3 * *recipe.kept_share : 0};
  Recipe unrecomputed = recipe;
  unrecomputed.kept_share.reset();
  Candidate candidate{
      arrangement, recipe, model->cost_of(recipe), model->cost_of(unrecomputed).other_bytes, {}};
  std::ranges::copy(measures, candidate.place.begin());
  return candidate;
}

std::vector<RecipeSearch::Candidate> RecipeSearch::list_candidates(Family family) {
  std::vector<Candidate> candidates;
  for (int a = 0; a < std::ssize(arrangements_); ++a) {
    if (!admits(family, arrangements_[a])) continue;
    for (const Recipe& recipe : list_recipes(arrangements_[a], task_, workload_)) {
      if (admits(family, recipe)) candidates.push_back(candidate_for(a, recipe));
    }
  }
  drop_hopeless(candidates);
  return candidates;
}

// Those that are surely slower than one that surely fits, or surely larger than one that does not.
void RecipeSearch::drop_hopeless(std::vector<Candidate>& candidates) const {
  Score least;
  for (const Candidate& candidate : candidates) {
    const RoughCost& rough = candidate.rough;
    const double most_bytes = rough.state_bytes + rough.other_bytes * kDoubtOfBytes;
    least.bytes = std::min(least.bytes, most_bytes);
    if (most_bytes <= task_.most_bytes) least.seconds = std::min(least.seconds, rough.seconds);
  }
  std::erase_if(candidates, [&](const Candidate& candidate) {
    const RoughCost& rough = candidate.rough;
    return rough.seconds > least.seconds * kDoubtOfSeconds ||
           rough.state_bytes + rough.other_bytes / kDoubtOfBytes >
               std::max(least.bytes, task_.most_bytes);
  });
}

// Until a plan fits, it goes by what is expected. A plain plan has nothing to tune, so others must
// be expected to beat it too.
const RecipeSearch::Forecast* RecipeSearch::most_promising(const std::vector<Forecast>& forecasts,
                                                           const Trial* best) const {
  const bool hopes = best != nullptr && contest_.fits(best->score) &&
                     !is_plain(arrangements_[best->candidate.arrangement], best->candidate.recipe);
  const Forecast* chosen = nullptr;
  Score to_beat = best != nullptr ? best->score : Score();
  for (const Forecast& forecast : forecasts) {
    const Score score = hopes ? forecast.hoped() : forecast.expected();
    if (forecast.is_done || !contest_.is_better(score, to_beat)) continue;
    if (task_.open.recomputation && forecast.recomputes_in_vain(task_.most_bytes)) continue;
    chosen = &forecast;
    to_beat = score;
  }
  return chosen;
}

bool RecipeSearch::is_in(Family family, const Candidate& candidate) const {
  return admits(family, arrangements_[candidate.arrangement]) && admits(family, candidate.recipe);
}

const RecipeSearch::Trial* RecipeSearch::best_trial(Family family) const {
  const Trial* best = nullptr;
  for (const Trial& trial : trials_) {
    if (is_in(family, trial.candidate) &&
        contest_.is_better(trial.score, best != nullptr ? best->score : Score()))
      best = &trial;
  }
  return best;
}

Plan RecipeSearch::plan_of(const Candidate& candidate) {
  const Arrangement& arrangement = arrangements_[candidate.arrangement];
  std::optional<Plan>& layouts = layouts_[candidate.arrangement];
  if (!layouts) layouts = drafts_.arranged(arrangement);
  const Recipe& recipe = candidate.recipe;
  Plan plan = drafts_.with_sharding(*layouts, recipe.sharding);
  if (recipe.shards_sequence && plan.given.sequence_axes.empty())
    plan.given.sequence_axes = arrangement.model;
  plan.step.micro_batches = recipe.micro_batches;
  plan.step.interleaving = recipe.interleaving;
  plan.step.kept_share = recipe.kept_share;
  return plan;
}

bool RecipeSearch::try_out(const Candidate& candidate, Family family) {
  trials_.push_back({candidate, contest_.enter(plan_of(candidate))});
  return best_trial(family) == &trials_.back();
}

std::optional<RecipeSearch::Found> RecipeSearch::explore(Family family) {
  std::vector<Forecast> forecasts;
  for (const Candidate& candidate : list_candidates(family)) forecasts.emplace_back(candidate);
  // Each standard plan may take an eighth of the budget, and climbing gets the last quarter.
  const bool is_standard = family != Family::kAny;
  const size_t end = is_standard ? trials_.size() + std::max<size_t>(most_trials_ / 8, 2)
                                 : std::max(trials_.size() + 3, most_trials_ * 3 / 4);
  const int patience = is_standard ? kPatienceForStandardPlans : kPatience;
  size_t learnt = 0;
  for (int misses = 0; misses < patience && trials_.size() < end;) {
    for (; learnt < trials_.size(); ++learnt) {
      for (Forecast& forecast : forecasts) forecast.learn(trials_[learnt]);
    }
    const Forecast* next = most_promising(forecasts, best_trial(family));
    if (next == nullptr) break;
    misses = try_out(next->candidate, family) ? 0 : misses + 1;
  }
  const Trial* best = best_trial(family);
  if (best == nullptr) return std::nullopt;
  Plan plan = plan_of(best->candidate);
  // In a large program, the winner's recomputation is all that is worth more trials.
  if (is_standard && !is_large() && task_.open.recomputation && plan.step.kept_share &&
      contest_.fits(best->score))
    plan = with_least_recomputation(contest_, plan);
  return Found{plan, contest_.enter(plan)};
}

// On the same arrangement, the nearest on each side that differ in one choice.
std::vector<RecipeSearch::Candidate> RecipeSearch::neighbours_of(const Candidate& centre) {
  std::map<std::pair<size_t, bool>, Candidate> nearest;
  for (const Recipe& recipe : list_recipes(arrangements_[centre.arrangement], task_, workload_)) {
    const Candidate other = candidate_for(centre.arrangement, recipe);
    std::vector<size_t> choices;
    for (size_t i = 0; i < centre.place.size(); ++i) {
      if (other.place[i] != centre.place[i]) choices.push_back(i);
    }
    if (choices.size() != 1) continue;
    const std::pair side(choices[0], other.place[choices[0]] > centre.place[choices[0]]);
    Candidate& known = nearest.try_emplace(side, other).first->second;
    if (distance(other.place, centre.place) < distance(known.place, centre.place)) known = other;
  }
  return mapped(nearest, [](const auto& entry) { return entry.second; });
}

void RecipeSearch::climb() {
  // A neighbour gets a trial unless it is expected to be this much worse.
  constexpr double kWorthTrying = 1.1;
  for (const Trial* best = best_trial(Family::kAny); best != nullptr;) {
    for (const Candidate& candidate : neighbours_of(best->candidate)) {
      Forecast forecast(candidate);
      for (const Trial& trial : trials_) forecast.learn(trial);
      const Score expected = forecast.expected();
      const Score at_best = {expected.seconds / kWorthTrying, expected.bytes / kWorthTrying};
      if (!forecast.is_done && trials_.size() < most_trials_ &&
          contest_.is_better(at_best, best->score) && try_out(candidate, Family::kAny))
        break;
    }
    best = best == best_trial(Family::kAny) ? nullptr : best_trial(Family::kAny);
  }
}

}  // namespace graphshard
