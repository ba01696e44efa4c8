#include "autoshard/search.h"

#include "autoshard/fitting.h"
#include "autoshard/layout_search.h"
#include "autoshard/recipe_search.h"
#include "autoshard/saved_layouts.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

constexpr std::array<std::pair<Family, const char*>, 4> kStandardPlans = {{
    {Family::kDataParallel, "data parallel"},
    {Family::kShardedWeights, "sharded weights"},
    {Family::kMegatron, "Megatron"},
    {Family::kMegatronWithStages, "Megatron with stages"},
}};

// The workload's bytes may be off by this much.
constexpr double kDoubtOfWorkload = 1.5;

bool is_unused(const GivenLayouts::Given<int>& variable) {
  return variable.source.kind == LayoutSource::Kind::kUnused;
}

bool leaves_all_open(const SearchTask& task) {
  const Plan& fixed = task.fixed;
  return task.open == OpenChoices() && fixed.given.tensors.empty() &&
         std::ranges::all_of(fixed.given.variables, is_unused) &&
         fixed.update.sharding == StateSharding::kNone && fixed.update.kept.empty();
}

SearchTask with_all_open(SearchTask task, int devices) {
  Plan fixed{Mesh({{"data", devices}}), {}, {}};
  fixed.given.variables = filtered(task.fixed.given.variables, is_unused);
  for (auto& variable : fixed.given.variables) variable.layout = {};
  task.target = task.target_with(fixed.mesh);
  task.fixed = std::move(fixed);
  task.open = {};
  return task;
}

// Such a model runs on its own mesh alone.
bool has_manual_regions(const ProgramFacts& facts) {
  bool has_any = false;
  facts.walk_nodes(facts.program().entries, [&](const Node& node, Node* /*owner*/) {
    has_any |= bounds_manual_region(node);
  });
  return has_any;
}

// The trials for one task.
class Search {
 public:
  Search(ProgramFacts& facts, const SearchTask& task, const PlanDrafts& drafts,
         const Workload& workload)
      : facts_(facts), task_(task), drafts_(drafts), workload_(workload) {}

  Plan best_plan() {
    // The solver goes first, as its budget counts all trials so far.
    if (may_be_plain(task_.most_bytes)) search_layouts(facts_, task_, drafts_, contest_);
    standard_plans();
    recipes_.explore(Family::kAny);
    if (!contest_.fits(contest_.best())) {
      Plan smallest = smallest_plan();
      if (!contest_.fits(contest_.enter(smallest))) return smallest;
    }
    if (!contest_.winner().step.is_plain()) refine();
    return with_split_tables();
  }

  const std::vector<ComparedPlan>& standard_plans() {
    if (std::exchange(has_compared_, true)) return compared_;
    for (const auto& [family, name] : kStandardPlans) {
      if (const std::optional<RecipeSearch::Found> found = recipes_.explore(family)) {
        compared_.push_back(
            {name, found->plan.mesh.to_string(),
             flags_of(found->plan, facts_.program(), task_.inputs, task_.most_bytes),
             found->score.seconds, found->score.bytes, contest_.fits(found->score)});
      }
    }
    return compared_;
  }

 private:
  bool may_be_plain(double most_bytes) const {
    return task_.fixed.step.is_plain() &&
           workload_.plain_bytes() <=
               kDoubtOfWorkload * most_bytes * task_.fixed.mesh.num_devices();
  }

  // A step that updates a few rows takes about as long whatever a table's size, so time alone would
  // leave a copy of it on each device. A large one is split unless that takes much longer.
  Plan with_split_tables() {
    constexpr double kLargeTable = 32 << 20;
    constexpr double kMostSlowdown = 1.05;
    constexpr double kSecondsNotWorthACopy = 1e-3;
    Plan winner = contest_.winner();
    const AxisList axes = winner.step.stage_mesh(winner.mesh).splitting_axes();
    Plan split = winner;
    facts_.walk_nodes(facts_.program().entries, [&](Node& node, Node* /*owner*/) {
      if (traits_of(node).work != Work::kUpdatesRows || axes.empty()) return;
      const int table = variable_number(*node.input(0).node);
      if (table >= 0 && drafts_.probe().is_table(table) &&
          facts_.symbols().estimate_elements(facts_.element(table).dims) *
                  byte_size(facts_.program().variables[table].type) >=
              kLargeTable)
        split = drafts_.with_split(std::move(split), table, 0, axes);
    });
    if (is_same(split, winner)) return winner;
    const Score best = contest_.best();
    split.given.ops = task_.fixed.given.ops;
    const Score score = contest_.enter(split);
    const bool pays = contest_.fits(score) && score.bytes < best.bytes &&
                      score.seconds <= best.seconds * kMostSlowdown + kSecondsNotWorthACopy;
    return pays ? split : winner;
  }

  void refine() {
    recipes_.climb();
    if (!recipes_.is_large()) vary_layouts(facts_, task_, drafts_, contest_);
    if (task_.open.recomputation && contest_.winner().step.kept_share)
      with_least_recomputation(contest_, contest_.winning_entry(),
                               recipes_.is_large() ? 1 : INT32_MAX);
  }

  // This ignores the limit, so that a rerun with the size that is reported finds the same plan.
  Plan smallest_plan() const {
    SearchTask task = task_;
    task.most_bytes = 0;
    task.hardware.memory = 1;
    Search search(facts_, task, drafts_, workload_);
    search.recipes_.explore(Family::kAny);
    search.recipes_.climb();
    if (search.may_be_plain(search.contest_.best().bytes))
      search_layouts(facts_, task, drafts_, search.contest_);
    return search.contest_.winner();
  }

  ProgramFacts& facts_;
  const SearchTask& task_;
  const PlanDrafts& drafts_;
  const Workload& workload_;
  Contest contest_ = {facts_, task_};
  RecipeSearch recipes_ = {task_, drafts_, workload_, contest_, facts_.num_values()};
  std::vector<ComparedPlan> compared_;
  bool has_compared_ = false;
};

// The program and the devices, without what the user gave.
class Survey {
 public:
  Survey(ProgramFacts& facts, const SearchTask& task)
      : facts_(facts), task_(with_all_open(task, task.fixed.mesh.num_devices())) {}

  const Workload& workload() const { return workload_; }
  Search& search() { return search_; }

  std::vector<ComparedPlan> compare() {
    if (has_manual_regions(facts_)) return {};
    const SearchTask alone = with_all_open(task_, 1);
    std::vector<ComparedPlan> plans = Search(facts_, alone, drafts_, workload_).standard_plans();
    for (ComparedPlan& plan : plans) plan.name = "one device";
    if (task_.fixed.mesh.num_devices() > 1)
      std::ranges::copy(search_.standard_plans(), std::back_inserter(plans));
    return plans;
  }

 private:
  ProgramFacts& facts_;
  SearchTask task_;
  PlanDrafts drafts_ = {facts_, task_.signatures, task_.inputs, task_.fixed};
  Workload workload_ = measure_workload(facts_, drafts_, task_.inputs, task_.hardware);
  Search search_ = {facts_, task_, drafts_, workload_};
};

}  // namespace

SearchResult search_plan(ProgramFacts& facts, const SearchTask& task) {
  Survey survey(facts, task);
  if (leaves_all_open(task)) return {survey.search().best_plan(), survey.compare()};
  const PlanDrafts drafts(facts, task.signatures, task.inputs, task.fixed);
  return {Search(facts, task, drafts, survey.workload()).best_plan(), survey.compare()};
}

std::vector<ComparedPlan> standard_plans(ProgramFacts& facts, const SearchTask& task) {
  return Survey(facts, task).compare();
}

}  // namespace graphshard
