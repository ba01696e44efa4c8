#include "autoshard/plan_drafts.h"

#include <array>

namespace graphshard {
namespace {

constexpr LayoutSource kFromSearch = {LayoutSource::Kind::kSearch};

Layout only_along(const Layout& layout, uint32_t axes) {
  Layout rest;
  for (const auto& [d, split] : layout.cuts()) rest.set(d, {split.axes.among(axes)});
  return rest;
}

// The batch's axes come first.
void split_batch(Layout& layout, int dimension, uint32_t batch_axes) {
  if (dimension < 0) return;
  AxisList axes = AxisList::of_mask(batch_axes);
  for (const int64_t axis : layout.at(dimension).axes.to_vector())
    axes.push_back(static_cast<int>(axis));
  layout.set(dimension, {axes});
}

}  // namespace

PlanDrafts::PlanDrafts(ProgramFacts& facts, std::span<const int> signatures,
                       std::span<const KeyedInput> inputs, const Plan& fixed)
    : facts_(facts),
      inputs_(inputs),
      fixed_(fixed),
      probe_(facts, inputs),
      full_(find_decisions(facts, entries_numbered(facts.program(), signatures), inputs,
                           fixed.given, probe_)),
      folded_(fold_repeats(full_, facts)) {
  find_weight_uses();
}

// The flows are in the order of the ops that take them.
void PlanDrafts::find_weight_uses() {
  const Mesh one_device({});
  std::vector<int> weights = mapped(full_.decisions, &Decision::container);
  weight_uses_.resize(facts_.containers().size(), WeightUse::kNone);
  for (const DecisionGraph::Flow& flow : full_.flows) {
    const int weight = weights[flow.from.decision];
    const Decision& user = full_.decisions[flow.to.decision];
    if (weight == Facts::kNoContainer || !facts_.containers().is_variable(weight) ||
        user.kind == Decision::Kind::kContainer || flow.to.decision == 0)
      continue;
    if (user.node == nullptr || user.is_update) {
      if (flow.to.tensor == 0) weights[flow.to.decision] = weight;
    } else if (weight_uses_[weight] != WeightUse::kMultiplied) {
      const bool multiplies = unsplit_operations(*user.node, facts_, one_device) > 0;
      weight_uses_[weight] = multiplies ? WeightUse::kMultiplied : WeightUse::kOther;
      if (multiplies) head_ = weight;
    }
  }
}

Plan PlanDrafts::start(const Mesh& mesh) const {
  Plan plan{mesh, fixed_.given, fixed_.update, fixed_.step};
  plan.given.batch_axis = batch_axis_of(mesh);
  for (auto& [variable, layout, source] : plan.given.variables) {
    if (source.kind == LayoutSource::Kind::kUnused)
      layout = parked_layout(facts_.element(variable).static_shape(), mesh);
  }
  return plan;
}

// Layouts go by keys, so the inputs of several signatures that share one must agree.
void PlanDrafts::give_inputs(Plan& plan, const std::function<Layout(int)>& layout_of_input) const {
  absl::flat_hash_map<std::string_view, Layout> by_key;
  for (int i = 0; i < std::ssize(inputs_); ++i) {
    Layout& layout = by_key.try_emplace(inputs_[i].key, layout_of_input(i)).first->second;
    while (!layout.is_replicated() &&
           layout.cuts().back().dimension >= facts_.of(inputs_[i].value).rank())
      layout.set(layout.cuts().back().dimension, {});
  }
  for (int i = 0; i < std::ssize(inputs_); ++i) {
    if (!full_.decisions[full_.inputs[i]].given)
      plan.given.tensors.push_back({inputs_[i].value, by_key[inputs_[i].key], kFromSearch});
  }
}

void PlanDrafts::give_variables(Plan& plan, const Decided& decided, uint32_t stored_axes) const {
  StateSharding sharding = StateSharding::kNone;
  std::vector<int> replicated_weights;
  for (int d = 0; d < std::ssize(full_.decisions); ++d) {
    const int variable = full_.decisions[d].container;
    if (variable == Facts::kNoContainer || !facts_.containers().is_variable(variable) ||
        full_.decisions[d].given)
      continue;
    const Layout stored = as_layout(option_of(d, decided).splits);
    if (probe_.is_slot(variable)) {
      if ((stored.split_axes() & plan.update.axes.mask()) != 0)
        sharding = std::max(sharding, StateSharding::kUpdate);
      continue;
    }
    if ((stored.split_axes() & stored_axes) == 0) {
      replicated_weights.push_back(variable);
    } else {
      sharding = std::max(sharding, sharding_that_splits(variable));
    }
    const Layout used = only_along(stored, ~stored_axes);
    // A variable that is given a replicated layout is never sharded, not even by the user's flag.
    if (!used.is_replicated() ||
        (stored_axes == 0 && fixed_.update.sharding < sharding_that_splits(variable) &&
         !full_.decisions[d].sizes.empty()))
      plan.given.variables.push_back({variable, used, kFromSearch});
  }
  plan = with_sharding(std::move(plan), sharding);
  for (const int variable : replicated_weights) keep_unless_asked(variable, plan.update);
}

StateSharding PlanDrafts::sharding_that_splits(int variable) const {
  return probe_.is_slot(variable) || probe_.is_table(variable) ? StateSharding::kUpdate
                                                               : StateSharding::kWeights;
}

// Exempts a variable from the sharding that the search added, but not from the user's own.
void PlanDrafts::keep_unless_asked(int variable, UpdateRequest& update) const {
  const StateSharding least = sharding_that_splits(variable);
  if (fixed_.update.sharding < least && least <= update.sharding) update.kept.push_back(variable);
}

Plan PlanDrafts::with_sharding(Plan plan, StateSharding sharding) const {
  plan.update.kept = fixed_.update.kept;
  plan.update.sharding = plan.update.axes.empty() ? fixed_.update.sharding
                                                  : std::max(sharding, fixed_.update.sharding);
  for (const Decision& decision : full_.decisions) {
    if (decision.container != Facts::kNoContainer && decision.given)
      keep_unless_asked(decision.container, plan.update);
  }
  return plan;
}

Plan PlanDrafts::arranged(const Arrangement& arrangement) const {
  StepPlan step = fixed_.step;
  if (!arrangement.stages.empty()) step.stage_axis = arrangement.stages[0];
  const Mesh mesh = step.stage_mesh(arrangement.mesh);
  Plan plan = start(mesh);
  if (plan.update.axes.empty()) plan.update.axes = arrangement.state_axes();
  if (plan.update.axes.empty()) plan.update.axes = mesh.splitting_axes();
  give_inputs(plan, [&](int input) {
    Layout layout;
    const Dims& sizes = facts_.of(inputs_[input].value).dims;
    if (!sizes.empty() && !sizes[0].is(1)) layout.set(0, {arrangement.batch()});
    if (sizes.size() > 1 && !sizes[1].is(1)) layout.set(1, {arrangement.sequence});
    return layout;
  });
  if (const AxisList model = arrangement.model; !model.empty()) {
    give_variables(plan, decide_for_few_collectives(decisions(), facts_, mesh, model[0]),
                   ~model.mask());
    plan = with_products_only(std::move(plan));
    split_head_lengthwise(plan, model);
  }
  plan.mesh = arrangement.mesh;
  plan.step = std::move(step);
  return plan;
}

// The products of the batch with weights vote, by their work. An axis that splits neither splits
// something else of the inputs, such as an image's rows.
PlanDrafts::AxisParts PlanDrafts::find_parts(const Mesh& mesh, const Decided& decided) const {
  enum Part : uint8_t { kBatchPart, kWeightsPart, kOtherPart };
  std::array<std::array<double, 3>, AxisList::kMostAxes> votes{};
  for (size_t d = 0; d < decisions().decisions.size(); ++d) {
    const Decision& decision = decisions().decisions[d];
    if (decision.node == nullptr || decision.node->num_inputs() < 2) continue;
    Node& node = *decision.node;
    const Rule& rule = facts_.rule(node);
    const Assignment& splits = decided.options[d].splits;
    const double operations = unsplit_operations(node, facts_, mesh);
    const int weights = probe_.holds_batch(node.input(0)) ? 1 : 0;
    if (probe_.batch_factor(node) == kWhole || probe_.holds_batch(node.input(weights))) continue;
    for (int factor = 0; factor < std::ssize(splits); ++factor) {
      const Part part = factor == probe_.batch_factor(node)       ? kBatchPart
                        : rule.dimension_of(weights, factor) >= 0 ? kWeightsPart
                                                                  : kOtherPart;
      for (const int64_t axis : splits[factor].axes.to_vector())
        votes[axis][part] += decision.runs * (operations + 1);
    }
  }
  AxisParts parts;
  for (const int64_t axis : mesh.splitting_axes().to_vector()) {
    const auto winner = std::ranges::max_element(votes[axis]);
    if (winner == &votes[axis][kBatchPart]) parts.batch |= 1U << axis;
    if (winner == &votes[axis][kWeightsPart]) parts.weights |= 1U << axis;
  }
  return parts;
}

Plan PlanDrafts::regular(const Mesh& mesh, const Decided& decided) const {
  const AxisParts parts = find_parts(mesh, decided);
  Plan plan = start(mesh);
  if (plan.update.axes.empty()) plan.update.axes = mesh.splitting_axes().among(~parts.weights);
  give_inputs(plan, [&](int input) {
    Layout layout = only_along(as_layout(option_of(full_.inputs[input], decided).splits),
                               ~(parts.batch | parts.weights));
    split_batch(layout, probe_.batch_dimension(inputs_[input].value), parts.batch);
    return layout;
  });
  give_variables(plan, decided, plan.update.axes.mask());
  return plan;
}

Plan PlanDrafts::literal(const Mesh& mesh, const Decided& decided) const {
  Plan plan = start(mesh);
  give_inputs(plan,
              [&](int input) { return as_layout(option_of(full_.inputs[input], decided).splits); });
  uint32_t axes = ~find_parts(mesh, decided).weights;
  for (const auto& tensor : plan.given.tensors) axes |= tensor.layout.at(0).axes.mask();
  if (plan.update.axes.empty()) plan.update.axes = mesh.splitting_axes().among(axes);
  give_variables(plan, decided, 0);
  return plan;
}

Plan PlanDrafts::with_products_only(Plan plan) const {
  std::erase_if(plan.given.variables, [&](const auto& given) {
    return given.source.kind == LayoutSource::Kind::kSearch &&
           weight_uses_[given.subject] == WeightUse::kOther;
  });
  return plan;
}

// A head that is replicated, or whose logits are summed, takes the fewest collectives. But with a
// vocabulary, either takes far more work.
void PlanDrafts::split_head_lengthwise(Plan& plan, AxisList axis) const {
  if (head_ == Facts::kNoContainer) return;
  const Dims& sizes = facts_.element(head_).dims;
  if (sizes.size() != 2 || sizes[0] == sizes[1]) return;
  const int longer = sizes[0].scale > sizes[1].scale ? 0 : 1;
  auto& variables = plan.given.variables;
  const auto is_head = [&](const auto& given) { return given.subject == head_; };
  if ((probe_.unsplit_dimensions(head_) >> longer & 1U) != 0 ||
      std::ranges::any_of(fixed_.given.variables, is_head))
    return;
  std::erase_if(variables, is_head);
  variables.push_back({head_, {}, kFromSearch});
  variables.back().layout.set(longer, {axis});
}

Plan PlanDrafts::with_split(Plan plan, int variable, int dimension, AxisList axes) const {
  const auto is_it = [&](const auto& given) { return given.subject == variable; };
  if (dimension >= std::min(facts_.element(variable).rank(), 64) ||
      (probe_.unsplit_dimensions(variable) >> dimension & 1U) != 0 ||
      std::ranges::any_of(fixed_.given.variables, is_it))
    return plan;
  std::erase_if(plan.given.variables, is_it);
  plan.given.variables.push_back({variable, {}, kFromSearch});
  plan.given.variables.back().layout.set(dimension, {axes});
  return plan;
}

std::vector<Plan> PlanDrafts::with_other_heads(const Plan& plan) const {
  const auto& given = plan.given.variables;
  const auto head = std::ranges::find(given, head_, &GivenLayouts::Given<int>::subject);
  if (head == given.end() || head->source.kind != LayoutSource::Kind::kSearch ||
      head->layout.cuts().size() != 1)
    return {};
  const Layout::Cut& cut = head->layout.cuts()[0];
  std::vector<Plan> plans;
  for (const int d : {facts_.element(head_).rank() - 1, 0}) {
    if (d == cut.dimension || (probe_.unsplit_dimensions(head_) >> std::min(d, 63) & 1U) != 0)
      continue;
    Layout other;
    other.set(d, cut.split);
    plans.emplace_back(plan).given.variables[head - given.begin()].layout = other;
  }
  auto& rest = plans.emplace_back(plan).given.variables;
  rest.erase(rest.begin() + (head - given.begin()));
  return plans;
}

std::vector<GivenLayouts::Op> PlanDrafts::ops(const Decided& decided) const {
  constexpr double kSmallestShare = 1.0 / 64;
  // For each folded decision, its largest tensor of the batch; 0 if it is not for the plan to
  // split.
  std::vector<double> sizes;
  for (const Decision& decision : decisions().decisions) {
    sizes.push_back(0);
    if (decision.node == nullptr || decision.is_update || decision.given ||
        !may_be_given(*decision.node, facts_))
      continue;
    for (int t = 0; t < std::ssize(facts_.rule(*decision.node).tensors); ++t) {
      const Value value = tensor_of(*decision.node, t);
      if (probe_.has_weights() && !probe_.holds_batch(value)) continue;
      sizes.back() = std::max(sizes.back(), facts_.total_bytes(value));
    }
  }
  double total = 0;
  double squares = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    total += decisions().decisions[d].runs * sizes[d];
    squares += decisions().decisions[d].runs * sizes[d] * sizes[d];
  }
  // Half of all bytes, or so, lie in tensors of about `squares / total`.
  std::vector<GivenLayouts::Op> ops;
  for (int d = 0; d < std::ssize(full_.decisions); ++d) {
    if (sizes[folded_.merged_into[d]] * total > kSmallestShare * squares)
      ops.push_back({full_.decisions[d].node, option_of(d, decided).splits, kFromSearch});
  }
  return ops;
}

}  // namespace graphshard
