#include "passes/effect_order.h"

#include <queue>
#include <tuple>

#include "ir/traversal.h"
#include "ops/description.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

bool is_ordered(const Node& node) {
  if (has_regions(node)) return true;
  if (is_interface(node) || node.is("VarHandleOp")) return false;
  if (node.is("DisableCopyOnRead")) return false;  // Only a hint, and a node for each variable.
  const auto is_reference = [](Value input) { return is_ref(input.type()); };
  const bool acts = node.is_stateful() || std::ranges::any_of(node.inputs(), is_reference);
  return acts && !draws(declared_effect(node));
}

bool has_seeded_draw(const Node& node) {
  for (Function* region : regions_of(node)) {
    for (const Node* inner : region->body().nodes()) {
      if (has_seeded_draw(*inner)) return true;
    }
  }
  return node.is_stateful() && draws(declared_effect(node)) && is_seeded(node);
}

using Results = ResultSets::Set;

// The accesses to one variable, by the results that allow them. An access waits only for those
// that all its own results allow, which include all that the model makes it wait for.
class History {
 public:
  explicit History(const ResultSets& sets) : sets_(&sets) {}

  void wait_for_writes(Node& node, Results results) const {
    for (const Group& earlier : groups_) {
      if (sets_->includes(earlier.results, results) && earlier.write != nullptr)
        node.add_control(earlier.write);
    }
  }

  void read(Node& node, Results results) {
    wait_for_writes(node, results);
    group(results).reads.push_back(&node);
    group(results).last_access = ++time_;
  }

  void write(Node& node, Results results) {
    Group& own = group(results);
    for (Group& earlier : groups_) {
      earlier.plain_read = nullptr;
      if (!sets_->includes(earlier.results, results) || earlier.last_access < own.last_write)
        continue;
      if (earlier.write != nullptr && earlier.reads.empty()) node.add_control(earlier.write);
      for (Node* read : earlier.reads) node.add_control(read);
    }
    ++time_;
    own = {results, &node, {}, nullptr, time_, time_};
  }

  // A ReadVariableOp that no write has followed.
  Node*& plain_read(Results results) { return group(results).plain_read; }

 private:
  // Its last write, and what has come since.
  struct Group {
    Results results;
    Node* write = nullptr;
    absl::InlinedVector<Node*, 2> reads = {};
    Node* plain_read = nullptr;
    size_t last_write = 0;
    size_t last_access = 0;
  };

  Group& group(Results results) {
    const auto known = std::ranges::find(groups_, results, &Group::results);
    return known != groups_.end() ? *known : groups_.emplace_back(Group{results});
  }

  const ResultSets* sets_;
  absl::InlinedVector<Group, 1> groups_;
  size_t time_ = 0;
};

}  // namespace

void EffectOrder::Footprint::add(const Footprint& other) {
  reads.insert(reads.end(), other.reads.begin(), other.reads.end());
  writes.insert(writes.end(), other.writes.begin(), other.writes.end());
  has_other_effect |= other.has_other_effect;
}

void EffectOrder::Footprint::settle() {
  for (Variables* list : {&reads, &writes}) {
    if (list->size() < 2) continue;
    std::ranges::sort(*list);
    list->erase(std::unique(list->begin(), list->end()), list->end());
  }
}

bool EffectOrder::has_effect(const Node& node) const {
  if (!has_regions(node)) return declared_effect(node) != Effect::kReadsVariables;
  return std::ranges::any_of(regions_of(node), [&](Function* f) { return has_effects_.at(f); });
}

ResultSets& EffectOrder::sets_of(Function& region) {
  std::unique_ptr<ResultSets>& sets = sets_[&region];
  if (!sets) sets = std::make_unique<ResultSets>(region.results().size());
  return *sets;
}

void EffectOrder::note_needs(Function& entry, const std::vector<Node*>& order) {
  if (entry.results().size() < 2) return;
  ResultSets& sets = sets_of(entry);
  std::vector<Results> needs(entry.body().id_limit());
  for (size_t i = 0; i < entry.results().size(); ++i)
    needs[entry.results()[i]->id()] = sets.only(i);
  spread_needs(order, sets, needs);
  bool are_separate = false;
  std::vector<Results> allowed(needs.size(), ResultSets::kAll);
  for (Node* node : order) {
    Results& own = allowed[node->id()];
    for_each_source(*node,
                    [&](const Node& from) { own = sets.intersect(own, allowed[from.id()]); });
    const bool has_place = is_ordered(*node);
    const bool acts = has_place && has_effect(*node);
    const bool only_draws = !acts && has_seeded_draw(*node);
    if (only_draws) seeded_draws_[&entry].push_back(node);
    if (acts || only_draws) own = needs[node->id()];
    if (own != ResultSets::kAll && (only_draws || has_place)) allowed_by_[node] = own;
    // An input that a fetch does not need may be left out of the call.
    const bool is_needed_input = is_function_arg(*node) && needs[node->id()] != ResultSets::kNone;
    are_separate |= (is_needed_input ? needs[node->id()] : own) != ResultSets::kAll;
  }
  if (!are_separate) return;
  entry.set_attr(kSeparateResultsAttr, attr::boolean(true));
  note_guards(order, sets, needs);
  note_partly_awaited_draws(order, sets, needs);
}

bool EffectOrder::writes(const Node& node) const {
  if (!has_regions(node))
    return node.is_stateful() && declared_effect(node) == Effect::kWritesVariables;
  return std::ranges::any_of(
      regions_of(node), [&](const Function* region) { return writing_regions_.contains(region); });
}

// If an op fails, the writes that wait for it do not happen. So it must still run before them when
// the control edges are gone, and only another result uses its value.
void EffectOrder::note_guards(const std::vector<Node*>& order, ResultSets& sets,
                              const std::vector<Results>& needs) const {
  std::vector<Results> guarded(needs.size());
  for (const Node* node : order) {
    if (writes(*node)) guarded[node->id()] = needs[node->id()];
  }
  std::vector<Results> by_data = guarded;
  spread_needs(order, sets, guarded);
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    Node& node = **at;
    Results& own = by_data[node.id()];
    if (is_function_result(node)) own = needs[node.id()];
    if (!sets.includes(own, guarded[node.id()]) && traits_of(node).fails != Fails::kNever &&
        !node.inputs().empty())
      sets.note(node, guarded[node.id()]);
    for (const Value input : node.inputs())
      by_data[input.node->id()] = sets.unite(by_data[input.node->id()], own);
  }
}

Results EffectOrder::results_allowing(const Node& node) const {
  return value_or(allowed_by_, &node, ResultSets::kAll);
}

void EffectOrder::note_epochs(const std::vector<Node*>& order) {
  if (order.empty()) return;
  // Twice the epoch, and one more from its first write on.
  std::vector<uint32_t> times(order[0]->graph().id_limit());
  for (Node* node : order) {
    uint32_t& time = times[node->id()];
    for_each_source(*node, [&](const Node& source) { time = std::max(time, times[source.id()]); });
    const bool is_write = writes(*node);
    const bool may_fail = time > 0 && !is_function_result(*node) && may_fail_by_values(*node);
    if (may_fail) time += time % 2;
    if ((may_fail || is_write) && time >= 2) node->set_attr(kEpochAttr, attr::integer(time / 2));
    if (!is_write) continue;
    time |= 1U;
    writing_regions_.insert(node->graph().function());
  }
}

// Keeps the draws that lead to one of the node's outputs.
void EffectOrder::keep_draws(Node& node, int output) {
  if (!has_seeded_draw(node)) return;
  std::vector<Node*>& kept = seeded_draws_[node.graph().function()];
  if (!is_one_of(&node, kept) && !(has_regions(node) && has_effect(node))) kept.push_back(&node);
  for (Function* region : regions_of(node)) {
    for (const Node* user :
         needed_in_order(region->body(), std::span(region->results()).subspan(output, 1))) {
      for (const Value input : user->inputs()) keep_draws(*input.node, input.index);
    }
  }
}

// A seeded op whose value is only waited for still moves on, which other calls may see.
void EffectOrder::note_awaited_draws(const std::vector<Node*>& needed) {
  const auto is_seeded_draw = [](const Node* node) { return has_seeded_draw(*node); };
  if (std::ranges::none_of(needed, is_seeded_draw)) return;
  absl::flat_hash_set<Value> used;
  std::vector<Value> awaited;
  for (auto at = needed.rbegin(); at != needed.rend(); ++at) {
    Node& node = **at;
    const auto is_used = [&](Value output) { return used.contains(output); };
    if (is_function_result(node) || is_ordered(node) ||
        std::ranges::any_of(node.outputs(), is_used)) {
      used.insert(node.inputs().begin(), node.inputs().end());
      continue;
    }
    awaited.insert(awaited.end(), node.inputs().begin(), node.inputs().end());
    if (node.num_outputs() > 0) awaited.push_back(node.output());
  }
  for (const Value value : awaited) {
    if (!used.contains(value)) keep_draws(*value.node, value.index);
  }
}

// The same holds for a conditional's value that one result uses, and another only waits for.
void EffectOrder::note_partly_awaited_draws(const std::vector<Node*>& order, ResultSets& sets,
                                            const std::vector<Results>& needs) {
  std::vector<Results> by_data(needs.size());
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    Node& node = **at;
    Results& own = by_data[node.id()];
    const auto is_awaited = [&](Use use) {
      return !use.is_control() && !sets.includes(own, needs[use.user->id()]);
    };
    if (has_regions(node) && node.num_outputs() == 1 &&
        std::ranges::any_of(node.uses(), is_awaited))
      keep_draws(node, 0);
    if (is_function_result(node) || is_ordered(node)) own = needs[node.id()];
    for (const Value input : node.inputs())
      by_data[input.node->id()] = sets.unite(by_data[input.node->id()], own);
  }
}

void EffectOrder::note_and_unlink(Function& region, const std::vector<Node*>& needed) {
  note_epochs(needed);
  note_awaited_draws(needed);
  const ResultSets& sets = sets_of(region);
  struct Ready {
    Node* node;
    bool is_ordered;
  };
  std::vector<int> waiting(region.body().id_limit(), -1);
  std::vector<Ready> ready;
  ready.reserve(needed.size());
  // Those that more results allow come first, so that the others may wait for them.
  std::priority_queue<std::tuple<int, int, Node*>> ready_effects;
  int turn = 0;
  const auto release = [&](Node* node) {
    const bool ordered = is_ordered(*node);
    if (!ordered || !has_effect(*node)) return ready.push_back({node, ordered});
    ready_effects.emplace(sets.size(results_allowing(*node)), --turn, node);
  };
  for (Node* node : needed) {
    waiting[node->id()] = node->num_inputs() + static_cast<int>(node->controls().size());
    if (waiting[node->id()] == 0) release(node);
  }
  std::vector<Node*>& sequence = sequences_[&region];
  bool has_effects = false;
  for (size_t next = 0; next < ready.size() || !ready_effects.empty(); ++next) {
    if (next == ready.size()) {
      has_effects = true;
      ready.push_back({std::get<Node*>(ready_effects.top()), true});
      ready_effects.pop();
    }
    const auto [node, ordered] = ready[next];
    if (ordered) sequence.push_back(node);
    for (const Use use : node->uses()) {
      if (--waiting[use.user->id()] == 0) release(use.user);
    }
  }
  has_effects_[&region] = has_effects;
  for (Node* node : region.body().nodes()) {
    node->clear_controls();
    if (waiting[node->id()] < 0) region.body().remove(node);
  }
}

std::vector<Node*> EffectOrder::effects(const Function& region) const {
  std::vector<Node*> found = sequences_.at(&region);
  std::erase_if(found, [&](const Node* node) { return node->is_removed() || !has_effect(*node); });
  if (const auto drawn = seeded_draws_.find(&region); drawn != seeded_draws_.end())
    found.insert(found.end(), drawn->second.begin(), drawn->second.end());
  return found;
}

EffectOrder::Footprint EffectOrder::footprint_of(Node& node,
                                                 const std::vector<Variable>& variables) {
  Footprint footprint;
  for (Function* region : regions_of(node)) {
    link(*region, variables, !node.is(kLoopOp));
    footprint.add(footprints_[region]);
  }
  if (has_regions(node)) {
    footprint.settle();
    return footprint;
  }
  const Effect effect = declared_effect(node);
  footprint.has_other_effect = !uses_variables(effect);
  for (const Value input : node.inputs()) {
    if (input.type() != DataType::kResource) continue;
    const int variable = variable_number(*input.node);
    if (variable < 0 || variables[variable].is_opaque) {
      footprint.has_other_effect = true;
    } else {
      (effect == Effect::kReadsVariables ? footprint.reads : footprint.writes).push_back(variable);
    }
  }
  footprint.settle();
  return footprint;
}

void EffectOrder::link(Function& region, const std::vector<Variable>& variables, bool is_branch) {
  Footprint all;
  absl::flat_hash_map<int64_t, History> histories;
  histories.reserve(std::min(variables.size(), sequences_.at(&region).size()));
  const ResultSets& sets = sets_of(region);
  const auto history_of = [&](int64_t variable) -> History& {
    return histories.try_emplace(variable, sets).first->second;
  };
  History others(sets);
  for (Node* node : sequences_.at(&region)) {
    if (node->is_removed()) continue;
    const Footprint own = footprint_of(*node, variables);
    const Results results = results_allowing(*node);
    if (node->is("ReadVariableOp") && !own.reads.empty()) {
      Node*& same = history_of(*own.reads.begin()).plain_read(results);
      if (same != nullptr) {
        region.body().replace_all_uses(node, same);
        region.body().remove(node);
        continue;
      }
      same = node;
    }
    for (const int64_t variable : own.reads) {
      if (std::ranges::binary_search(own.writes, variable)) continue;
      history_of(variable).read(*node, results);
    }
    for (const int64_t variable : own.writes) history_of(variable).write(*node, results);
    // A failed assertion must still keep the updates behind it from happening.
    if (own.has_other_effect) {
      others.write(*node, results);
    } else if (!own.writes.empty()) {
      others.wait_for_writes(*node, results);
    }
    // What waits for a conditional waits only for its control results, and a write must not pass a
    // read.
    if (is_branch && !has_effect(*node)) region.add_control_result(node);
    all.add(own);
  }
  for (Node* effect : effects(region)) {
    Node* result = region.add_control_result(effect);
    if (has_separate_results(region)) sets.note(*result, results_allowing(*effect));
  }
  all.settle();
  footprints_[&region] = std::move(all);
}

}  // namespace graphshard
