#pragma once

#include <functional>

#include "autoshard/layout_problem.h"
#include "autoshard/recipe.h"

namespace graphshard {

// Turns decisions into plans. A plan gives layouts only to inputs and weights, and leaves the rest
// to propagation, so that it stays short.
class PlanDrafts {
 public:
  // `fixed` holds what the user gave.
  PlanDrafts(ProgramFacts& facts, std::span<const int> signatures,
             std::span<const KeyedInput> inputs, const Plan& fixed);

  const DecisionGraph& decisions() const { return folded_.graph; }
  const BatchProbe& probe() const { return probe_; }
  int num_multiplied_weights() const {
    return static_cast<int>(std::ranges::count(weight_uses_, WeightUse::kMultiplied));
  }

  // The inputs' rows and sequences, and the weights of products, split along their axes.
  Plan arranged(const Arrangement& arrangement) const;
  // Each axis keeps to the part that it mostly plays. Along those that split the batch, weights
  // that the decisions split are only stored so, and are gathered in buckets.
  Plan regular(const Mesh& mesh, const Decided& decided) const;
  // Inputs and weights just as they were decided.
  Plan literal(const Mesh& mesh, const Decided& decided) const;
  // The same plan, but embeddings, gains and biases only follow the weights of products.
  Plan with_products_only(Plan plan) const;
  // The same plan with its head split by columns, by rows, or not at all. Layers pair up,
  // but a model's head has no partner to settle that.
  std::vector<Plan> with_other_heads(const Plan& plan) const;
  // The same plan with other sharding of its state, but no less than the user asked for.
  Plan with_sharding(Plan plan, StateSharding sharding) const;
  // The same plan with one dimension of a variable split, unless the user or an op forbids that.
  Plan with_split(Plan plan, int variable, int dimension, AxisList axes) const;

  // How the decisions split each op of the work on the batch that is large enough to matter.
  std::vector<GivenLayouts::Op> ops(const Decided& decided) const;

 private:
  // What work on the batch does with a variable, or with a cast or another copy of it.
  enum class WeightUse : uint8_t { kNone, kOther, kMultiplied };

  struct AxisParts {
    uint32_t batch = 0;
    uint32_t weights = 0;
  };

  const Option& option_of(int decision, const Decided& decided) const {
    return decided.options[folded_.merged_into[decision]];
  }
  void find_weight_uses();
  void split_head_lengthwise(Plan& plan, AxisList axis) const;
  AxisParts find_parts(const Mesh& mesh, const Decided& decided) const;
  Plan start(const Mesh& mesh) const;
  void give_inputs(Plan& plan, const std::function<Layout(int)>& layout_of_input) const;
  void give_variables(Plan& plan, const Decided& decided, uint32_t stored_axes) const;
  StateSharding sharding_that_splits(int variable) const;
  void keep_unless_asked(int variable, UpdateRequest& update) const;

  ProgramFacts& facts_;
  std::span<const KeyedInput> inputs_;
  const Plan& fixed_;
  BatchProbe probe_;
  DecisionGraph full_;
  FoldedDecisions folded_;
  std::vector<WeightUse> weight_uses_;  // By container.
  // The last weight to be multiplied with in the forward pass.
  int head_ = Facts::kNoContainer;
};

}  // namespace graphshard
