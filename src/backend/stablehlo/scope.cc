#include "backend/stablehlo/scope.h"

#include "backend/stablehlo/collectives.h"
#include "backend/stablehlo/control_flow.h"
#include "backend/stablehlo/obstacles.h"
#include "local/devices.h"
#include "local/effects.h"
#include "local/schedule.h"
#include "local/stand_ins.h"
#include "local/write_phases.h"
#include "ops/stablehlo/translation.h"
#include "ops/traits.h"
#include "passes/node_lists.h"
#include "stablehlo/uneven.h"

namespace graphshard::hlo {
namespace {

Tensor with_failure(EntryState& entry, X before, X holds, const Node& node,
                    std::string_view message) {
  return minimum(before, select(all(holds), EntryState::kNoFailure,
                                entry.code.integer(entry.check_number(node, message))));
}

// Copying a list through the arms would cost more than to join them.
bool touches_container(const Node& node) {
  return has_trait(node, kStepResource) || is_one_of(DataType::kVariant, node.output_types()) ||
         is_one_of(DataType::kVariant, types_of(node.inputs()));
}

}  // namespace

// It changes nothing until the translation has ended, as that may have to begin again.
class Scope::NodeOp : public Op {
 public:
  NodeOp(const Scope& scope, const Node& own, const OpenArm* arm)
      : Op(own, scope.entry.code), scope_(scope), entry_(scope.entry), arm_(arm) {}

  Item item(int operand) override {
    if (operand >= size()) invalid("it has no operand {}", operand);
    if (!node.has_attr(kRecomputedAttr)) return find(node.input(operand));
    if (held_back_.empty()) held_back_ = held_back();
    return held_back_[operand];
  }

  void require(X holds, std::string_view message) override {
    if (holds.size() == 0 || is_surely_true(holds)) return;
    set_state(EntryState::kFailureSlot,
              with_failure(entry_, state(EntryState::kFailureSlot).tensor, holds, node, message));
  }
  Tensor is_sound() override {
    return equal(state(EntryState::kFailureSlot).tensor, EntryState::kNoFailure);
  }

  int own_slot() override { return entry_.slot_of(node); }
  int counter_slot(std::string_view name) override { return entry_.counter_slot(name); }
  int gradient_number(std::string_view source) override { return entry_.gradient_number(source); }
  Tensor entropy() override { return state(entry_.entropy_slot()).tensor; }
  Item state(int slot) override {
    return written.contains(slot) ? written.at(slot) : find({nullptr, slot});
  }
  void set_state(int slot, Item value) override { written[slot] = std::move(value); }

  bool outlives_call(int slot) override { return slot <= std::ssize(entry_.program.variables); }
  bool has_value(int slot) override {
    if (entry_.starts_with_value(slot) || scope_.has_written(slot)) return true;
    if (entry_.entry.is_signature && outlives_call(slot)) {
      unsupported(
          "the variable '{}' has no value from the checkpoint, or from an initialiser that XLA can "
          "run",
          entry_.program.variables.at(slot - 1).variable.name);
    }
    return false;
  }

  std::map<int, Item> written;

 private:
  Item find(Value key) const {
    if (scope_.is_parted_.contains(key)) {
      if (arm_ == nullptr) throw Diverges();
      if (const auto found = arm_->values.find(key); found != arm_->values.end())
        return found->second;
    }
    return key ? scope_.value(key) : scope_.state(key.index);
  }

  // XLA would merge a recomputation with its original, or run it before the gradient that it waits
  // for.
  Items held_back() const {
    Items items = mapped(node.inputs(), [&](Value input) { return find(input); });
    const auto is_recomputed = [](Value input) { return input.node->has_attr(kRecomputedAttr); };
    if (node.controls().empty() && std::ranges::any_of(node.inputs(), is_recomputed)) return items;
    for (Node* earlier : node.controls()) items.push_back(find(earlier->output()));
    std::vector<Tensor*> held;
    for (Item& item : items) {
      if (item.is(Item::Kind::kTensor) && !item.tensor.known) held.push_back(&item.tensor);
    }
    if (held.empty()) return items;
    const Tensors before = mapped(held, [](const Tensor* x) { return *x; });
    for (Tensor* x : held) x->id = code.fresh(x->type, x->shape).id;
    code.define(mapped(held, [](const Tensor* x) { return *x; }), "optimization_barrier", before);
    return items;
  }

  const Scope& scope_;
  EntryState& entry_;
  const OpenArm* arm_;
  Items held_back_;
};

Items write_case(Code& code, X index, std::vector<Arm>& arms) {
  const Items forms = mapped(span_of(0, std::ssize(arms[0].results)), [&](int64_t r) {
    return common_form(code, mapped(arms, [&](const Arm& arm) {
                         return Offer{&arm.results[r], &arm.lanes};
                       }));
  });
  std::vector<Region> regions;
  for (Arm& arm : arms) {
    const Code::Within within(code, arm.block, code.lanes());
    for (size_t r = 0; r < forms.size(); ++r) arm.results[r] = conformed(arm.results[r], forms[r]);
    regions.push_back(Code::close(arm.block, {}, tensors_in(arm.results)));
  }
  Items results = mapped(forms, renamed);
  if (const Tensors tensors = tensors_in(results); !tensors.empty())
    code.define(tensors, "case", {index}, {}, regions);
  return results;
}

Items Scope::write(Function& region, const Items& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) define(region.args().at(i)->output(), arguments[i]);
  for (Node* node : region_order(region)) {
    if (is_rematerialized(*node)) write(*node);
  }
  // A failure that only one device knew of would keep only its copy of a variable from changing.
  const bool is_together = outer_ == nullptr || any_node(region.body(), is_barrier);
  if (const auto steps = entry.program.schedules.find(&region);
      steps != entry.program.schedules.end()) {
    for (const Step& step : steps->second) {
      for (Node* node : step.nodes) {
        if (is_together && any_within({node}, is_device_write)) agree_on_failure();
        write(*node);
      }
    }
  }
  join();
  return mapped(region.results(), [&](const Node* result) { return value(result->input(0)); });
}

void Scope::write(Node& node) {
  try {
    if (!entry.left_out.contains(&node)) write_node(node);
    done_.insert(&node);
  } catch (Invalid& error) {
    if (error.node == nullptr) error.node = &node;
    throw;
  } catch (Unsupported& error) {
    if (error.node == nullptr) error.node = &node;
    throw;
  }
}

void Scope::write_node(Node& node) {
  if (node.is(kShardIndexOp))
    return define(node.output(), convert(shard_index(entry, axes_of(node)), node.output().type()));
  if (is_barrier(node)) return agree_on_failure();
  if (has_regions(node) || (needs_arms(node) && (is_collective(node) || touches_container(node))))
    join();
  if (!has_regions(node) && !is_collective(node)) return translate(node, *translation_of(node));
  const Items operands = mapped(node.inputs(), [&](Value input) { return value(input); });
  if (is_collective(node)) {
    if (operands[0].is(Item::Kind::kAbsent)) return;
    if (!operands[0].is(Item::Kind::kTensor)) unsupported("it moves a container between devices");
    return define(node.output(), write_collective(entry, node, mapped(operands, &Item::tensor)));
  }
  const Items results = node.is(kLoopOp) ? write_loop(*this, node, operands)
                                         : write_conditional(*this, node, operands);
  for (const Value output : node.outputs()) define(output, results.at(output.index));
}

bool Scope::needs_arms(const Node& node) const {
  return std::ranges::any_of(node.inputs(),
                             [&](Value input) { return is_parted_.contains(input); });
}

void Scope::translate(Node& node, const Translation& translation) {
  try {
    if (!needs_arms(node)) return apply(node, translation, nullptr);
  } catch (const Diverges&) {
    if (touches_container(node) && !arms_.empty()) {
      join();
      return translate(node, translation);
    }
  }
  if (arms_.empty()) arms_.push_back({{{}, entry.code.lanes()}, {}});
  for (size_t a = 0; a < arms_.size();) {
    try {
      const Code::Within within(entry.code, arms_[a].block, arms_[a].lanes);
      apply(node, translation, &arms_[a]);
      ++a;
    } catch (Diverges& parting) {
      for (size_t group = 1; group < parting.groups.size(); ++group)
        arms_.emplace_back(OpenArm(arms_[a])).lanes = std::move(parting.groups[group]);
      arms_[a].lanes = std::move(parting.groups.at(0));
    }
  }
}

void Scope::apply(Node& node, const Translation& translation, OpenArm* arm) {
  NodeOp op(*this, node, arm);
  Items results = translation.apply(op);
  results.resize(node.num_outputs());
  const auto keep = [&](Value key, Item item) {
    if (arm == nullptr)
      return key ? define(key, std::move(item)) : set_state(key.index, std::move(item));
    arm->values[key] = std::move(item);
    if (is_parted_.insert(key).second) parted_.push_back(key);
  };
  for (const Value output : node.outputs()) {
    Item& result = results[output.index];
    result.is_stand_in |= node.has_attr(kStandInAttr);
    expect(!result.is(Item::Kind::kTensor) || result.tensor.type == output.type(),
           "a translation to give the op's type");
    keep(output, std::move(result));
  }
  for (auto& [slot, item] : op.written) {
    if (arm == nullptr && is_parted_.contains({nullptr, slot})) {
      for (OpenArm& each : arms_) each.values.erase({nullptr, slot});
    }
    keep({nullptr, slot}, std::move(item));
  }
}

bool Scope::is_still_needed(Value value) const {
  return !value || std::ranges::any_of(value.node->uses(), [&](Use use) {
    return !done_.contains(use.user) &&
           (use.is_control() ? use.user->has_attr(kRecomputedAttr) : use.value() == value);
  });
}

void Scope::join() {
  if (arms_.empty()) return;
  const std::vector<Value> keys =
      filtered(parted_, [&](Value key) { return is_still_needed(key); });
  std::vector<Arm> arms;
  Shape arm_of(entry.lanes.size());
  for (OpenArm& arm : arms_) {
    arm.results = mapped(keys, [&](Value key) {
      return arm.values.contains(key) ? arm.values.at(key) : state(key.index);
    });
    for (const int lane : arm.lanes) arm_of[lane] = std::ssize(arms);
    arms.push_back(std::move(arm));
  }
  arms_.clear();
  parted_.clear();
  is_parted_.clear();
  const Items results = write_case(
      entry.code, by_lane(entry.code, {}, [&](int lane) { return Shape{arm_of[lane]}; }), arms);
  for (size_t k = 0; k < keys.size(); ++k)
    keys[k] ? define(keys[k], results[k]) : set_state(keys[k].index, results[k]);
}

Item Scope::value(Value value) const {
  const auto found = values_.find(value);
  return found != values_.end() ? found->second : outer_ != nullptr ? outer_->value(value) : Item();
}

Item Scope::state(int slot) const {
  const auto found = written_.find(slot);
  return found != written_.end() ? found->second
         : outer_ != nullptr     ? outer_->state(slot)
                                 : entry.first_state(slot);
}

bool Scope::has_written(int slot) const {
  return written_.contains(slot) || is_parted_.contains({nullptr, slot}) ||
         (outer_ != nullptr && outer_->has_written(slot));
}

void Scope::require(X holds, const Node& node, std::string_view message) {
  set_state(EntryState::kFailureSlot,
            with_failure(entry, state(EntryState::kFailureSlot).tensor, holds, node, message));
}

void Scope::agree_on_failure() {
  if (is_parted_.contains({nullptr, EntryState::kFailureSlot})) join();
  const Tensor own = state(EntryState::kFailureSlot).tensor;
  if (own.id == agreed_failure_ || own.known.is_uniform()) return;
  const Tensor agreed = least_of_all(entry, own);
  agreed_failure_ = agreed.id;
  set_state(EntryState::kFailureSlot, agreed);
}

}  // namespace graphshard::hlo
