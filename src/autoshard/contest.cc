#include "autoshard/contest.h"

#include "cost/collective_choice.h"
#include "cost/estimate.h"
#include "local/passes.h"
#include "local/shapes.h"
#include "spmd/partition.h"

namespace graphshard {
namespace {

// A plan that names single ops is harder to read, so it must be this much faster to win.
constexpr double kLeastGainOfOps = 0.02;
constexpr double kFarFromWinning = 1.25;

// Layouts refer to their mesh.
struct Propagated {
  Propagated(ProgramFacts& facts, const Plan& plan)
      : mesh(plan.step.mesh_in_time(plan.mesh)),
        layouts(
            facts, mesh,
            with_sharded_state(facts, plan.step.stage_mesh(plan.mesh), plan.given, plan.update)) {}

  Mesh mesh;
  Layouts layouts;
};

LocalProgram partition_on_trial(const ShardedProgram& sharded, const StepPlan& step,
                                const Target& target, const SearchTask& task) {
  return partition(sharded, target,
                   {.states_costs = true,
                    .is_trial = true,
                    .has_static_shapes = task.is_for_xla,
                    .gives_all_results = task.is_for_xla,
                    .step = step,
                    .hardware = task.hardware});
}

// The less, the plainer.
auto intricacy_of(const Plan& plan) {
  return std::tuple(plan.step.num_stages(plan.mesh), plan.step.interleaving,
                    -plan.step.kept_share.value_or(2), plan.step.micro_batches,
                    !plan.given.sequence_axes.empty(), plan.update.sharding);
}

}  // namespace

bool is_same(const Plan& a, const Plan& b) {
  const auto same = [](const auto& x, const auto& y) {
    return x.subject == y.subject && x.layout == y.layout;
  };
  const bool is_sharded = a.update.sharding != StateSharding::kNone;
  return a.step == b.step && a.update.sharding == b.update.sharding &&
         a.given.sequence_axes == b.given.sequence_axes &&
         a.mesh.to_string() == b.mesh.to_string() &&
         (!is_sharded || (a.update.axes == b.update.axes && a.update.kept == b.update.kept)) &&
         std::ranges::equal(a.given.tensors, b.given.tensors, same) &&
         std::ranges::equal(a.given.variables, b.given.variables, same);
}

std::vector<int> settle_stages(ProgramFacts& facts, const SearchTask& task, const Plan& plan) {
  const std::vector<int>& given = plan.step.variable_stages;
  if (!plan.step.has_stages() ||
      (given.size() == facts.program().variables.size() && !is_one_of(StepPlan::kOpen, given)))
    return given;
  const Propagated propagated(facts, plan);
  const ShardedProgram sharded = insert_reshards(propagated.layouts, task.signatures);
  const Target target = task.target_with(plan.mesh);
  LocalProgram trial = partition_on_trial(sharded, plan.step, target, task);
  for (const LocalPass& pass : rewriting_passes()) {
    pass.run(trial, target);
    if (pass.name == "assign-stages") break;
  }
  return trial.step.variable_stages;
}

struct Contest::Sharded {
  Sharded(ProgramFacts& facts, Plan of, const std::vector<int>& signatures)
      : plan(std::move(of)),
        propagated(facts, plan),
        program(insert_reshards(propagated.layouts, signatures)) {}

  Plan plan;
  Propagated propagated;
  ShardedProgram program;
};

Contest::Contest(ProgramFacts& facts, const SearchTask& task) : facts_(facts), task_(task) {}
Contest::~Contest() = default;

bool Contest::is_budget_spent() const {
  constexpr size_t kValuesForTrials = 400'000;
  return values_partitioned_ > kValuesForTrials;
}

Contest::Outcome Contest::try_out(const StepPlan& step, const Mesh& mesh,
                                  const ShardedProgram& sharded) {
  values_partitioned_ += facts_.num_values();
  Target target = task_.target_with(mesh);
  LocalProgram trial;
  try {
    trial = partition_on_trial(sharded, step, target, task_);
    for (const std::span<const LocalPass> passes : {rewriting_passes(), scheduling_passes()}) {
      for (const LocalPass& pass : passes) {
        if (pass.changes_estimates) pass.run(trial, target);
      }
    }
    if (task_.may_choose_collectives) {
      std::vector<int> entries(trial.entries.size());
      std::iota(entries.begin(), entries.end(), 0);
      target.uses_collective_ops = prefers_nccl(trial, entries, target, task_.hardware);
    }
    if (task_.check_output) task_.check_output(trial, target);
  } catch (const Error&) {
    // Such as more stages than layers. If no plan is left, building the first says why.
    return {};
  }
  infer_local_shapes(trial);
  Score score{0, 0};
  for (const Estimate& call : estimate(trial, CostModel(task_.hardware, target))) {
    score.seconds += task_.aims_at_throughput ? call.seconds_between_calls : call.seconds();
    score.bytes = std::max(score.bytes, call.fullest_bytes());
  }
  return {score, trial.step.variable_stages};
}

Score Contest::offer(const Plan& plan, const Outcome& outcome) {
  const Score score = outcome.score;
  const auto is_plainer = [&] {
    return !is_better(best_, score) && intricacy_of(plan) < intricacy_of(*winner_);
  };
  if (!winner_ || is_better(score, best_) || is_plainer()) {
    winner_ = winning_entry_ = plan;
    if (score.exists()) winner_->step.variable_stages = outcome.variable_stages;
    best_ = score;
  }
  return score;
}

Score Contest::enter(const Plan& plan, const std::function<Outcome()>& trial) {
  for (const auto& [other, outcome] : tried_) {
    if (is_same(other, plan)) return offer(plan, outcome);
  }
  tried_.emplace_back(plan, trial());
  return offer(plan, tried_.back().second);
}

Score Contest::enter(const Plan& plan) {
  return enter(plan, [&] {
    Plan layouts = plan;
    layouts.step.kept_share.reset();
    layouts.step.interleaving = 1;
    if (last_ == nullptr || !is_same(last_->plan, layouts))
      last_ = std::make_unique<Sharded>(facts_, std::move(layouts), task_.signatures);
    return try_out(plan.step, plan.mesh, last_->program);
  });
}

Score Contest::enter_with_ops(const Plan& plan, std::vector<GivenLayouts::Op> ops,
                              bool has_budget) {
  Propagated propagated(facts_, plan);
  Layouts& layouts = propagated.layouts;
  Plan detailed = plan;
  detailed.given.ops.insert(detailed.given.ops.end(), ops.begin(), ops.end());
  layouts.give_ops(detailed.given.ops);
  const ShardedProgram sharded = insert_reshards(layouts, task_.signatures);
  Outcome outcome = try_out(plan.step, plan.mesh, sharded);
  const absl::flat_hash_set<const Node*> needed(sharded.forced_ops.begin(),
                                                sharded.forced_ops.end());
  std::erase_if(ops, [&](const GivenLayouts::Op& op) { return !needed.contains(op.node); });
  if (ops.empty()) return enter(plan, [&] { return outcome; });
  detailed.given.ops = plan.given.ops;
  detailed.given.ops.insert(detailed.given.ops.end(), ops.begin(), ops.end());
  outcome.score.seconds *= 1 + kLeastGainOfOps;
  const Score score = offer(detailed, outcome);
  const Score at_best = {score.seconds / kFarFromWinning, score.bytes / kFarFromWinning};
  if (is_better(best_, at_best) || (has_budget && is_budget_spent() && !fits(score))) return score;
  layouts.give_ops(plan.given.ops);
  const Score plain = enter(plan, [&] {
    return try_out(plan.step, plan.mesh, insert_reshards(layouts, task_.signatures));
  });
  return is_better(score, plain) ? score : plain;
}

}  // namespace graphshard
