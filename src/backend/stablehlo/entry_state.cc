#include "backend/stablehlo/entry_state.h"

#include "ir/diagnostics.h"
#include "passes/variable_references.h"
#include "stablehlo/uneven.h"
#include "support/text.h"

namespace graphshard::hlo {
namespace {

int micro_batches_in(Function& entry) {
  int64_t count = 1;
  any_within(entry.body().nodes(), [&](const Node& node) {
    count = std::max(count, node.attr(kMicroBatchesAttr).integer());
    return count > 1;
  });
  return static_cast<int>(count);
}

Lanes all_lanes(int count) {
  Lanes lanes(count);
  std::iota(lanes.begin(), lanes.end(), 0);
  return lanes;
}

}  // namespace

EntryState::EntryState(const LocalProgram& local, const Entry& own)
    : program(local),
      entry(own),
      micro_batches(micro_batches_in(*own.function)),
      lanes(all_lanes(local.mesh.num_devices() * micro_batches)),
      no_failure_(code.integer(kNoFailure)),
      next_slot_(static_cast<int>(local.variables.size()) + 1) {
  device = convert(code.add("partition_id", {}, DataType::kUint32, {}), DataType::kInt32);
  code.lane = device * micro_batches;
  device.known = ByLane<Literal>::of(lanes, [&](int lane) { return Literal{device_of(lane)}; });
  for (const int64_t variable : own.function->attr(kValuedAttr).integers())
    valued_.insert(static_cast<int>(variable));
}

int EntryState::slot_of(const Node& maker) {
  if (const int variable = variable_number(maker); variable >= 0) return variable + 1;
  const std::string_view name = maker.attr("shared_name").string();
  if (names_variable(maker) && name != kAnonymousVariable) {
    // The partitioner stages a variable in another layout for one op.
    if (!name.ends_with("/staged"))
      unsupported("it cannot be followed where the variable's handle goes");
    const auto [found, is_new] =
        named_slots_.try_emplace(fmt::format("variable {}", name), next_slot_);
    next_slot_ += is_new ? 1 : 0;
    return found->second;
  }
  const auto [found, is_new] = made_slots_.try_emplace(&maker, next_slot_);
  next_slot_ += is_new ? 1 : 0;
  return found->second;
}

int EntryState::named_slot(KeptState::Kind kind, std::string_view name) {
  const auto [found, is_new] = named_slots_.try_emplace(std::string(name), next_slot_);
  if (is_new) {
    const DataType type = kind == KeptState::Kind::kEntropy ? DataType::kUint64 : DataType::kInt64;
    kept_[next_slot_++] = {kind, -1, printable(name), code.fresh(type, {})};
  }
  return found->second;
}

int EntryState::counter_slot(std::string_view name) {
  return named_slot(KeptState::Kind::kCounter, fmt::format("draws/{}", name));
}

Item EntryState::variable_argument(const ShardedVariable& sharded) {
  const std::optional<Shape>& whole = sharded.variable.shape.dims;
  if (!whole || is_one_of(-1, *whole))
    unsupported("the variable '{}' has no fixed shape", sharded.variable.name);
  const auto shapes = ByLane<Shape>::of(lanes, [&](int lane) {
    return shard_box(*whole, sharded.layout.plain(), program.mesh, device_of(lane)).size;
  });
  Tensor argument = code.fresh(sharded.variable.type, largest_shape(shapes, lanes));
  if (!shapes.is_uniform()) argument.unpadded = shapes;
  return argument;
}

Item EntryState::first_state(int slot) {
  if (slot == kFailureSlot) return no_failure_;
  if (!kept_.contains(slot)) {
    if (slot > std::ssize(program.variables)) return {};
    const Item argument = variable_argument(program.variables[slot - 1]);
    kept_[slot] = {KeptState::Kind::kVariable, slot - 1, {}, argument};
  }
  return kept_.at(slot).argument;
}

bool EntryState::starts_with_value(int slot) const { return valued_.contains(slot - 1); }

int EntryState::check_number(const Node& node, std::string_view message) {
  const auto [found, is_new] =
      check_numbers_.try_emplace({&node, std::string(message)}, checks_.size());
  if (is_new) checks_.push_back(printable(fmt::format("{}: {}", describe(node), message)));
  return found->second;
}

int EntryState::gradient_number(std::string_view source) {
  return gradients_.try_emplace(std::string(source), gradients_.size() + 1).first->second;
}

std::string EntryState::alias_of(const std::vector<Shape>& rows) {
  return fmt::format("#devices{}", aliases_.try_emplace(rows, aliases_.size()).first->second);
}

std::string EntryState::alias_definitions() const {
  std::string text;
  for (const auto& [rows, number] : aliases_)
    text += fmt::format("#devices{} = {}\n", number, matrix_text(rows));
  return text;
}

}  // namespace graphshard::hlo
