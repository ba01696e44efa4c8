#include "passes/effect_order.h"

#include <algorithm>
#include <deque>
#include <map>

#include "ops/description.h"

namespace graphshard {
namespace {

Effect declared_effect(const Node& node) {
  const OpRow* row = find_op_row(node.op());
  return row == nullptr ? Effect::kDefault : row->effect;
}

bool is_ordered(const Node& node) {
  if (has_regions(node)) return true;
  if (is_function_arg(node) || is_function_result(node) || node.is("VarHandleOp")) return false;
  if (node.is("DisableCopyOnRead")) return false;  // Only a hint, and a node for each variable.
  const auto is_reference = [](Value input) { return is_ref(input.type()); };
  const bool acts =
      node.is_stateful() || std::any_of(node.inputs().begin(), node.inputs().end(), is_reference);
  if (!acts) return false;
  const Effect effect = declared_effect(node);
  return effect != Effect::kDrawsNumbers && effect != Effect::kDrawsOnce;
}

// The accesses to one variable since its last write.
struct History {
  Node* write = nullptr;
  std::vector<Node*> reads;
  Node* plain_read = nullptr;
};

}  // namespace

bool EffectOrder::has_effect(const Node& node) const {
  if (!has_regions(node))
    return is_ordered(node) && declared_effect(node) != Effect::kReadsVariables;
  const std::vector<Function*> regions = regions_of(node);
  return std::any_of(regions.begin(), regions.end(),
                     [&](Function* f) { return has_effects_.at(f); });
}

void EffectOrder::note_needs(Function& entry, const std::vector<Node*>& order) {
  if (entry.results().size() < 2) return;
  std::vector<uint64_t> needs(entry.body().id_limit());
  uint64_t all = 0;
  for (size_t i = 0; i < entry.results().size(); ++i)
    all |= needs[entry.results()[i]->id()] = result_bit(i);
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    const uint64_t own = needs[(*at)->id()];
    for (const Value input : (*at)->inputs()) needs[input.node->id()] |= own;
    for (const Node* control : (*at)->controls()) needs[control->id()] |= own;
    if (own != all && is_ordered(**at)) needed_by_[*at] = own;
  }
}

void EffectOrder::note_and_unlink(Function& region, const std::vector<Node*>& needed) {
  std::vector<int> waiting(region.body().id_limit(), -1);
  std::deque<Node*> ready;
  std::deque<Node*> ready_effects;
  const auto release = [&](Node* node) {
    (has_effect(*node) ? ready_effects : ready).push_back(node);
  };
  for (Node* node : needed) {
    waiting[node->id()] = node->num_inputs() + static_cast<int>(node->controls().size());
    if (waiting[node->id()] == 0) release(node);
  }
  std::vector<Node*>& sequence = sequences_[&region];
  bool has_effects = false;
  while (!ready.empty() || !ready_effects.empty()) {
    has_effects |= ready.empty();
    std::deque<Node*>& queue = ready.empty() ? ready_effects : ready;
    Node* node = queue.front();
    queue.pop_front();
    if (is_ordered(*node)) sequence.push_back(node);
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
  return found;
}

EffectOrder::Footprint EffectOrder::footprint_of(Node& node,
                                                 const std::vector<Variable>& variables) {
  Footprint footprint;
  for (Function* region : regions_of(node)) {
    link(*region, variables);
    const Footprint& inner = footprints_[region];
    footprint.reads.insert(inner.reads.begin(), inner.reads.end());
    footprint.writes.insert(inner.writes.begin(), inner.writes.end());
    footprint.has_other_effect |= inner.has_other_effect;
  }
  if (has_regions(node)) return footprint;
  const Effect effect = declared_effect(node);
  footprint.has_other_effect =
      effect != Effect::kReadsVariables && effect != Effect::kWritesVariables;
  for (const Value input : node.inputs()) {
    if (input.type() != DataType::kResource) continue;
    const int64_t variable = input.node->attr(kVariableAttr).integer();
    if (!input.node->has_attr(kVariableAttr) || variables[variable].is_opaque) {
      footprint.has_other_effect = true;
    } else {
      (effect == Effect::kReadsVariables ? footprint.reads : footprint.writes).insert(variable);
    }
  }
  return footprint;
}

void EffectOrder::link(Function& region, const std::vector<Variable>& variables) {
  Footprint all;
  std::map<int64_t, History> histories;
  Node* last_other = nullptr;
  for (Node* node : sequences_.at(&region)) {
    if (node->is_removed()) continue;
    const Footprint own = footprint_of(*node, variables);
    if (node->is("ReadVariableOp") && !own.reads.empty()) {
      Node*& same = histories[*own.reads.begin()].plain_read;
      if (same != nullptr) {
        region.body().replace_all_uses(node, same);
        region.body().remove(node);
        continue;
      }
      same = node;
    }
    for (const int64_t variable : own.reads) {
      if (own.writes.contains(variable)) continue;
      History& history = histories[variable];
      if (history.write != nullptr) node->add_control(history.write);
      history.reads.push_back(node);
    }
    for (const int64_t variable : own.writes) {
      History& history = histories[variable];
      if (history.write != nullptr && history.reads.empty()) node->add_control(history.write);
      for (Node* read : history.reads) node->add_control(read);
      history = {node, {}, nullptr};
    }
    // A failed assertion must still keep the updates behind it from happening.
    const bool acts = own.has_other_effect || !own.writes.empty();
    if (acts && last_other != nullptr) node->add_control(last_other);
    if (own.has_other_effect) last_other = node;
    all.reads.insert(own.reads.begin(), own.reads.end());
    all.writes.insert(own.writes.begin(), own.writes.end());
  }
  for (Node* effect : effects(region)) {
    Node* result = region.add_control_result(effect);
    if (const auto needs = needed_by_.find(effect); needs != needed_by_.end()) {
      result->set_attr(kNeededByAttr, attr::integer(static_cast<int64_t>(needs->second)));
    }
  }
  all.has_other_effect = last_other != nullptr;
  footprints_[&region] = std::move(all);
}

}  // namespace graphshard
