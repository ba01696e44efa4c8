#pragma once

#include <limits>
#include <optional>

#include "autoshard/search_task.h"
#include "sharding/insert_reshards.h"

namespace graphshard {

// It is infinite for a plan that cannot be built.
struct Score {
  double seconds = std::numeric_limits<double>::infinity();
  double bytes = std::numeric_limits<double>::infinity();

  bool exists() const { return bytes < std::numeric_limits<double>::infinity(); }
};

// Estimates plans in full, each once, and keeps the quickest that fits, or else the smallest.
class Contest {
 public:
  Contest(ProgramFacts& facts, const SearchTask& task);
  ~Contest();

  Score enter(const Plan& plan);
  // Tries the plan with those of `ops` that propagation would split otherwise, and then without
  // them. It skips the second if that cannot win, or if the first is over the memory limit and the
  // budget is spent. The plan must have no micro-batches.
  Score enter_with_ops(const Plan& plan, std::vector<GivenLayouts::Op> ops, bool has_budget);

  double most_bytes() const { return task_.most_bytes; }
  bool fits(Score score) const { return score.exists() && score.bytes <= task_.most_bytes; }
  bool is_better(Score a, Score b) const {
    return fits(a) && fits(b) ? a.seconds < b.seconds : a.bytes < b.bytes;
  }
  // There must have been an entry. Its variables have the stages that its trial gave them.
  const Plan& winner() const { return *winner_; }
  // The same as it was entered, to make other plans of.
  const Plan& winning_entry() const { return *winning_entry_; }
  Score best() const { return best_; }
  // Whether the trials have taken so long that optional ones of the solver's plans should be
  // skipped.
  bool is_budget_spent() const;

 private:
  struct Outcome {
    Score score = {};
    std::vector<int> variable_stages = {};
  };

  struct Sharded;

  Outcome try_out(const StepPlan& step, const Mesh& mesh, const ShardedProgram& sharded);
  Score enter(const Plan& plan, const std::function<Outcome()>& trial);
  Score offer(const Plan& plan, const Outcome& outcome);

  ProgramFacts& facts_;
  const SearchTask& task_;
  std::vector<std::pair<Plan, Outcome>> tried_;
  std::optional<Plan> winner_;
  std::optional<Plan> winning_entry_;
  Score best_;
  // The last plan's, which one that only recomputes or interleaves otherwise can use again.
  std::unique_ptr<Sharded> last_;
  size_t values_partitioned_ = 0;
};

// Whether two plans are equal, leaving aside the splits that they give single ops.
bool is_same(const Plan& a, const Plan& b);

// The stage of each variable, as the plan's signatures have it. Raises what building them would.
std::vector<int> settle_stages(ProgramFacts& facts, const SearchTask& task, const Plan& plan);

}  // namespace graphshard
