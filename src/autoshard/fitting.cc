#include "autoshard/fitting.h"

#include <bit>

#include "support/text.h"

namespace graphshard {
namespace {

// A power of two, so that a layouts file holds each share exactly.
constexpr int kShareSteps = 32;

// The least power of two that leaves a device's micro-batches one row each.
int most_micro_batches(ProgramFacts& facts, const SearchTask& task, const Plan& plan) {
  double rows = 1;
  for (const KeyedInput& input : task.inputs) {
    const Dims& sizes = facts.of(input.value).dims;
    if (!sizes.empty()) rows = std::max(rows, facts.symbols().estimate(sizes[0]));
  }
  const Mesh mesh = plan.step.stage_mesh(plan.mesh);
  if (const int axis = batch_axis_of(mesh); axis >= 0) rows /= mesh.axes()[axis].size;
  rows = std::clamp<double>(std::ceil(rows), 1, StepPlan::kMostMicroBatches);
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
}

// Leaves the plan with the fewest micro-batches that fit, in powers of two. False if none do.
bool fit_micro_batches(Contest& contest, Plan& plan, int most) {
  const auto fits_in = [&](int count) {
    Plan other = plan;
    other.step.micro_batches = count;
    return contest.fits(contest.enter(other));
  };
  int count = plan.step.micro_batches;
  if (fits_in(count)) return true;
  if (most <= count || !fits_in(most)) return false;
  do {
    count = static_cast<int>(std::bit_ceil(static_cast<unsigned>(count) + 1));
  } while (!fits_in(count));
  plan.step.micro_batches = count;
  return true;
}

std::string flags_between(const Plan& given, const Plan& other) {
  std::vector<std::string> flags;
  if (other.update.sharding != given.update.sharding) {
    flags.emplace_back(other.update.sharding == StateSharding::kUpdate ? "--shard-update"
                                                                       : "--shard-weights");
  }
  if (other.step.micro_batches != given.step.micro_batches)
    flags.push_back(fmt::format("--micro-batches {}", other.step.micro_batches));
  if (other.step.kept_share != given.step.kept_share) flags.emplace_back("--recompute");
  return join(flags, " ");
}

}  // namespace

// Memory grows about in step with the share, so each guess is where the line between the two
// nearest trials meets the limit.
Plan with_least_recomputation(Contest& contest, Plan plan, int most_guesses) {
  struct Bound {
    int steps;
    Score score;
  };
  const auto bound_at = [&](int steps) {
    plan.step.kept_share.reset();
    if (steps < kShareSteps) plan.step.kept_share = static_cast<double>(steps) / kShareSteps;
    return Bound{steps, contest.enter(plan)};
  };
  const auto first_guess = static_cast<int>(plan.step.kept_share.value_or(0) * kShareSteps);
  Bound over = bound_at(kShareSteps);
  if (contest.fits(over.score)) return plan;
  Bound within = bound_at(first_guess);
  if (!contest.fits(within.score)) return plan;
  for (int round = 0; round < most_guesses && over.steps - within.steps > 1; ++round) {
    // Halving ends it where memory grows in jumps.
    constexpr int kGuessesByLine = 3;
    const double part = round < kGuessesByLine ? (contest.most_bytes() - within.score.bytes) /
                                                     (over.score.bytes - within.score.bytes)
                                               : 0.5;
    const int more = static_cast<int>(part * (over.steps - within.steps));
    const Bound next = bound_at(within.steps + std::max(more, 1));
    (contest.fits(next.score) ? within : over) = next;
  }
  bound_at(within.steps);
  return plan;
}

// What costs least time is tried first.
std::string flags_that_fit(ProgramFacts& facts, const SearchTask& task, const Plan& plan) {
  Contest contest(facts, task);
  const int most = most_micro_batches(facts, task, plan);
  for (const bool recomputes : {false, true}) {
    for (const StateSharding sharding :
         {StateSharding::kNone, StateSharding::kUpdate, StateSharding::kWeights}) {
      if (sharding < plan.update.sharding) continue;
      Plan other = plan;
      other.update.sharding = sharding;
      if (recomputes) other.step.kept_share = 0;
      if (fit_micro_batches(contest, other, most)) return flags_between(plan, other);
    }
  }
  return "";
}

}  // namespace graphshard
