#pragma once

#include <array>

#include "autoshard/contest.h"
#include "autoshard/rough_model.h"

namespace graphshard {

// The standard plans, and all recipes.
enum class Family : uint8_t {
  kDataParallel,
  kShardedWeights,
  kMegatron,
  kMegatronWithStages,
  kAny
};

// Gives trials to the recipes that the rough model ranks best. Each trial shows how far that model
// is off, which corrects it for the recipes nearby.
class RecipeSearch {
 public:
  struct Found {
    Plan plan;
    Score score;
  };

  RecipeSearch(const SearchTask& task, const PlanDrafts& drafts, const Workload& workload,
               Contest& contest, size_t num_values);

  // The family's quickest plan that fits, or else its smallest; nothing if it has none.
  std::optional<Found> explore(Family family);
  // Tries the recipes next to the best so far, for as long as one of them is better.
  void climb();
  // Whether the program's trials take so long that few can be had.
  bool is_large() const;

 private:
  using Place = std::array<float, 10>;

  struct Candidate {
    int arrangement;
    Recipe recipe;
    RoughCost rough;
    double unrecomputed_bytes;  // `rough.other_bytes` without its recomputation.
    Place place;                // Recipes at near places behave alike.
  };
  struct Trial {
    Candidate candidate;
    Score score;
  };
  // A candidate, and what the trials say of the rough model there.
  class Forecast;

  Candidate candidate_for(int arrangement, const Recipe& recipe);
  std::vector<Candidate> list_candidates(Family family);
  void drop_hopeless(std::vector<Candidate>& candidates) const;
  const Forecast* most_promising(const std::vector<Forecast>& forecasts, const Trial* best) const;
  bool is_in(Family family, const Candidate& candidate) const;
  const Trial* best_trial(Family family) const;
  std::vector<Candidate> neighbours_of(const Candidate& centre);
  Plan plan_of(const Candidate& candidate);
  // Whether it is better than the family's best so far.
  bool try_out(const Candidate& candidate, Family family);

  const SearchTask& task_;
  const PlanDrafts& drafts_;
  const Workload& workload_;
  Contest& contest_;
  size_t most_trials_;
  std::vector<Arrangement> arrangements_;
  // By arrangement, once they are needed.
  std::vector<std::optional<RoughModel>> models_;
  std::vector<std::optional<Plan>> layouts_;
  std::deque<Trial> trials_;
};

}  // namespace graphshard
