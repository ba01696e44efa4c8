// The solver's picture of a plan is rough: it knows nothing of buckets, or of when tensors die. So
// its answers are only proposals, and the estimate of the partitioned program picks among them.
#include "autoshard/layout_search.h"

#include <cmath>

#include "sharding/experts.h"

namespace graphshard {
namespace {

// A mesh gets a full estimate only if the solver's time for it is within this factor of the best.
constexpr double kNearBestMesh = 1.1;
constexpr size_t kMostMeshesTried = 2;
constexpr int kMostLimitsTried = 3;
constexpr double kRoomWorthUsing = 1.1;
constexpr double kMarginOnRetry = 0.02;
// Limits the standard tensor-parallel plans that are tried: their count times the program's values.
constexpr size_t kValuesForUsualPlans = 50'000;

// Two meshes that differ only in the order of their axes are the same, unless hosts tell them
// apart.
std::vector<Mesh> meshes_for(const SearchTask& task, bool in_both_orders) {
  std::vector<Mesh> meshes = {task.fixed.mesh};
  const int devices = task.fixed.mesh.num_devices();
  const bool is_one_host = task.host_size() == devices;
  for (int minor = 2; task.open.mesh && minor < devices; ++minor) {
    if (devices % minor == 0 && (in_both_orders || !is_one_host || minor * minor >= devices))
      meshes.push_back(Mesh({{"data", devices / minor}, {"model", minor}}));
  }
  return meshes;
}

class LayoutSearch {
 public:
  LayoutSearch(ProgramFacts& facts, const SearchTask& task, const PlanDrafts& drafts,
               Contest& contest)
      : facts_(facts), task_(task), drafts_(drafts), contest_(contest) {}

  void run() {
    try_usual_plans();
    try_experts();
    for (Proposal& proposal : best_proposals(task_.most_bytes)) {
      follow(std::move(proposal));
      if (contest_.is_budget_spent() && contest_.fits(contest_.best())) break;
    }
    if (contest_.winner().given.ops.size() == task_.fixed.given.ops.size())
      try_shardings(Plan(contest_.winning_entry()));
  }

  // The solver counts the memory of a plain step, so it gets no limit here.
  void vary() {
    const Plan winner = contest_.winning_entry();
    const Mesh mesh = winner.step.stage_mesh(winner.mesh);
    if (mesh.num_devices() == 1) return;
    for (const Plan& plan : drafts_.with_other_heads(winner)) contest_.enter(plan);
    if (mesh.splitting_axes().size() > 2) return;
    Plan plan = drafts_.with_products_only(drafts_.regular(mesh, propose(mesh, {}).decided));
    plan = drafts_.with_sharding(std::move(plan), winner.update.sharding);
    plan.mesh = winner.mesh;
    plan.step = winner.step;
    plan.given.sequence_axes = winner.given.sequence_axes;
    contest_.enter(plan);
  }

 private:
  struct Proposal {
    Mesh mesh;
    Decided decided;
    double most_bytes;
  };

  Proposal propose(const Mesh& mesh, Limits limits) {
    const Target target = task_.target_with(mesh);
    const CostModel costs(task_.hardware, target);
    return {mesh, decide(drafts_.decisions(), facts_, costs, limits, task_.watcher), limits.bytes};
  }

  std::vector<Proposal> best_proposals(double most_bytes) {
    std::vector<Proposal> proposals;
    Limits limits{most_bytes};
    for (const Mesh& mesh : meshes_for(task_, false)) {
      const Decided& decided = proposals.emplace_back(propose(mesh, limits)).decided;
      if (decided.bytes <= most_bytes)
        limits.seconds = std::min(limits.seconds, decided.seconds * kNearBestMesh);
    }
    const auto rank = [&](const Proposal& proposal) {
      const bool is_over = proposal.decided.bytes > most_bytes;
      return std::pair(is_over, is_over ? proposal.decided.bytes : proposal.decided.seconds);
    };
    // Drop the meshes of two axes that are no better than the one of one axis.
    const auto plain = rank(proposals[0]);
    const auto brings_nothing = [&](const Proposal& proposal) {
      return rank(proposal) > std::pair(plain.first, plain.second * (1 - 1e-6));
    };
    proposals.erase(std::remove_if(proposals.begin() + 1, proposals.end(), brings_nothing),
                    proposals.end());
    std::ranges::stable_sort(proposals, {}, rank);
    const auto best = rank(proposals[0]);
    while (proposals.size() > kMostMeshesTried ||
           rank(proposals.back()) > std::pair(best.first, best.second * kNearBestMesh))
      proposals.pop_back();
    return proposals;
  }

  // Where the solver has misjudged the memory, it gets a limit that makes up for that.
  void follow(Proposal proposal) {
    for (int round = 1;; ++round) {
      const Score score = try_proposal(proposal);
      const bool fits = contest_.fits(score);
      const bool has_room = proposal.decided.was_limited && !contest_.is_budget_spent() &&
                            score.bytes * kRoomWorthUsing < task_.most_bytes;
      const bool is_hopeless = proposal.decided.bytes > proposal.most_bytes;
      if ((fits ? !has_room : is_hopeless) || round == kMostLimitsTried) return;
      const double margin = fits ? 1 : 1 - kMarginOnRetry * round * round;
      proposal = propose(proposal.mesh,
                         {proposal.decided.bytes * task_.most_bytes / score.bytes * margin});
    }
  }

  Score try_proposal(const Proposal& proposal) {
    std::vector<GivenLayouts::Op> ops = drafts_.ops(proposal.decided);
    std::erase_if(ops, [&](const auto& op) { return task_.nameless_ops.contains(op.node); });
    const Plan regular = with_telling_names(drafts_.regular(proposal.mesh, proposal.decided));
    const Plan literal = with_telling_names(drafts_.literal(proposal.mesh, proposal.decided));
    // The search for the smallest plan has no budget, so its result does not depend on earlier
    // trials.
    const bool has_budget = proposal.most_bytes > 0;
    const Score first = contest_.enter_with_ops(regular, ops, has_budget);
    if (has_budget && contest_.is_budget_spent()) return first;
    contest_.enter(drafts_.with_products_only(regular));
    if (is_same(regular, literal)) return first;
    const Score second = contest_.enter_with_ops(literal, ops, has_budget);
    return contest_.is_better(second, first) ? second : first;
  }

  // In a mesh that the search chose, the axis that splits the batch is called `data`.
  Plan with_telling_names(Plan plan) const {
    uint32_t batch_axes = 0;
    for (const auto& tensor : plan.given.tensors) batch_axes |= tensor.layout.at(0).axes.mask();
    if (!task_.open.mesh || (batch_axes & 1U) != 0 || plan.mesh.num_devices() == 1) return plan;
    std::vector<Mesh::Axis> axes = plan.mesh.axes();
    axes[0].name = "model";
    if (axes.size() > 1) axes[1].name = batch_axes != 0 ? "data" : "model2";
    plan.mesh = Mesh(axes);
    plan.given.batch_axis = batch_axis_of(plan.mesh);
    return plan;
  }

  // From the most sharded state to the least. Stops at twice the memory that is acceptable, as less
  // sharding never halves it.
  void try_shardings(const Plan& plan) {
    for (const StateSharding sharding :
         {StateSharding::kWeights, StateSharding::kUpdate, StateSharding::kNone}) {
      const Score score = contest_.enter(drafts_.with_sharding(plan, sharding));
      if (score.bytes > 2 * std::max(task_.most_bytes, contest_.best().bytes)) return;
    }
  }

  // What people write by hand. For a large program, only the meshes whose weights' axis is nearest
  // to a host's usual size.
  void try_usual_plans() {
    constexpr double kUsualHost = 8;
    try_shardings(drafts_.arranged({task_.fixed.mesh}));
    std::vector<std::pair<Mesh, int>> places;
    for (const Mesh& mesh : meshes_for(task_, true)) {
      for (const int64_t axis : mesh.splitting_axes().to_vector()) {
        if (axis != batch_axis_of(mesh) || mesh.splitting_axes().size() == 1)
          places.emplace_back(mesh, axis);
      }
    }
    const auto oddness = [&](const std::pair<Mesh, int>& place) {
      return std::abs(std::log2(place.first.axes()[place.second].size / kUsualHost));
    };
    std::ranges::stable_sort(places, {}, oddness);
    const size_t affordable = 1 + kValuesForUsualPlans / (facts_.num_values() + 1);
    std::vector<Plan> plans;
    for (const auto& [mesh, axis] : std::span(places).first(std::min(places.size(), affordable)))
      plans.push_back(
          with_telling_names(drafts_.arranged({.mesh = mesh, .model = AxisList::of({axis})})));
    for (size_t i = 0, first_round = plans.size(); i < first_round; ++i) {
      for (Plan& other : drafts_.with_other_heads(plans[i])) plans.push_back(std::move(other));
    }
    for (const Plan& plan : std::span(plans).first(std::min(plans.size(), affordable)))
      try_shardings(plan);
  }

  // Data parallelism, with the stacks of experts split along the batch's axis. The solver knows
  // nothing of rows that go to their experts.
  void try_experts() {
    const std::vector<ExpertProduct> products = find_expert_products(facts_);
    const AxisList axes = task_.fixed.mesh.splitting_axes();
    if (products.empty() || axes.empty()) return;
    const Plan plain = drafts_.arranged({task_.fixed.mesh});
    Plan plan = plain;
    for (const ExpertProduct& product : products) {
      Value stack = product.stack;
      while (stack.node->num_inputs() == 1) stack = stack.node->input(0);
      if (const int variable = variable_number(*stack.node); variable >= 0)
        plan = drafts_.with_split(std::move(plan), variable, product.dimension, axes.first(1));
    }
    if (!is_same(plan, plain)) try_shardings(plan);
  }

  ProgramFacts& facts_;
  const SearchTask& task_;
  const PlanDrafts& drafts_;
  Contest& contest_;
};

}  // namespace

void search_layouts(ProgramFacts& facts, const SearchTask& task, const PlanDrafts& drafts,
                    Contest& contest) {
  LayoutSearch(facts, task, drafts, contest).run();
}

void vary_layouts(ProgramFacts& facts, const SearchTask& task, const PlanDrafts& drafts,
                  Contest& contest) {
  LayoutSearch(facts, task, drafts, contest).vary();
}

}  // namespace graphshard
