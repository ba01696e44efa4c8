#include "backend/stablehlo/control_flow.h"

#include <set>

#include "backend/stablehlo/collectives.h"
#include "backend/stablehlo/trip_count.h"
#include "local/devices.h"
#include "local/write_phases.h"
#include "stablehlo/uneven.h"

namespace graphshard::hlo {
namespace {

Items write_in_place(Scope& scope, Function& region, const Items& arguments) {
  Scope inner(scope.entry, &scope);
  Items results = inner.write(region, arguments);
  for (const auto& [slot, item] : inner.written()) scope.set_state(slot, item);
  return results;
}

bool communicates(Node& owner) {
  return any_within({&owner},
                    [](const Node& node) { return is_collective(node) || is_barrier(node); });
}

// Devices that communicate within `owner` must all go one way, or some would wait for ever. Once
// one has failed their values may differ, so then all take way 0.
Tensor common_way(Scope& scope, Node& owner, X way) {
  if (is_known(way) && way.known.is_uniform()) return way;
  if (owner.has_attr(kGroupsAttr)) {
    const Tensor own = convert(way, DataType::kInt32);
    scope.require(equal(least_of_all(scope.entry, own), -least_of_all(scope.entry, -own)), owner,
                  "the replicas exchange values in it, and disagree on its condition");
  }
  scope.agree_on_failure();
  return select(equal(scope.state(EntryState::kFailureSlot).tensor, EntryState::kNoFailure), way,
                like(way, 0));
}

// Finds a form for each carried value that the body keeps, by writing the body until it does.
class LoopWriter {
 public:
  LoopWriter(Scope& scope, Node& loop, const Items& operands)
      : scope_(scope),
        loop_(loop),
        initial_(operands.begin(), operands.begin() + loop.num_outputs()),
        invariants_(operands.begin() + loop.num_outputs(), operands.end()) {
    for (Item& item : initial_) item.is_by_micro_batch |= is_in_time_ && item.is(Item::Kind::kList);
    forms_ = initial_;
    if (is_in_time_) forms_.at(1).tensor.known = {};
  }

  Items write() {
    constexpr int kMostTries = 32;
    for (int tries = 0; tries < kMostTries; ++tries) {
      Block block;
      Scope inner(scope_.entry, &scope_);
      const Items arguments = mapped(forms_, renamed);
      Items results = write_body(block, inner, arguments);
      if (!carry_state(inner, results) && !widen(results) && !make_room(inner, results))
        return finish(block, inner, arguments, results);
    }
    unsupported("the shapes of its values keep changing");
  }

 private:
  Items write_body(Block& block, Scope& inner, const Items& arguments) {
    const Code::Within within(code_, block, code_.lanes());
    Items all(arguments.begin(), arguments.begin() + loop_.num_outputs());
    all.insert(all.end(), invariants_.begin(), invariants_.end());
    for (size_t s = 0; s < slots_.size(); ++s)
      inner.set_state(slots_[s], arguments[loop_.num_outputs() + s]);
    const std::unique_ptr<Tensor, std::function<void(Tensor*)>> lane_outside(
        &code_.lane, [before = code_.lane](Tensor* lane) { *lane = before; });
    if (is_in_time_) {
      code_.lane = code_.lane + convert(all[1].tensor, DataType::kInt32);
      all[1].tensor.known = ByLane<Literal>::of(
          code_.lanes(), [&](int lane) { return Literal{lane % scope_.entry.micro_batches}; });
    }
    Items results = inner.write(body_, all);
    if (communicates(loop_) &&
        (loop_.has_attr(kGroupsAttr) || Condition(inner, loop_, initial_).depends_on_data()))
      results[0] = common_way(inner, loop_, results[0].tensor);
    return results;
  }

  // These three return whether the body must be written again.
  bool carry_state(const Scope& inner, Items& results) {
    const size_t before = slots_.size();
    for (const auto& [slot, item] : inner.written()) {
      if (is_one_of(slot, slots_)) continue;
      slots_.push_back(slot);
      forms_.push_back(initial_.emplace_back(scope_.state(slot)));
    }
    for (const int slot : slots_) results.push_back(inner.state(slot));
    if (slots_.size() == before) return false;
    widen(results);
    return true;
  }

  bool widen(const Items& results) {
    bool has_changed = false;
    for (size_t i = 0; i < forms_.size(); ++i) {
      Item result = results[i];
      // The value passes on to the next micro-batch, whose lanes are others.
      if (is_in_time_ && !result.is_by_micro_batch) {
        result = with_each_tensor(result, [](Tensor x, int) {
          if (!x.known.is_uniform()) x.known = {};
          return x;
        });
      }
      // A sum over micro-batches starts as a scalar.
      if (is_in_time_ && result.is(Item::Kind::kTensor) &&
          forms_[i].tensor.rank() < result.tensor.rank()) {
        initial_[i].tensor = bare(broadcast_to(initial_[i].tensor, result.tensor.shape));
        initial_[i].tensor.unpadded = result.tensor.unpadded;
        forms_[i] = initial_[i];
        has_changed = true;
      }
      if (forms_[i].is(Item::Kind::kList)) {
        result.capacity = forms_[i].capacity;
        result.longest = forms_[i].longest;
      }
      has_changed |= merge(i, result);
    }
    return has_changed;
  }

  // A list that grows gets room for all iterations.
  bool make_room(const Scope& inner, const Items& results) {
    bool has_changed = false;
    std::optional<TripCount> count;
    for (size_t i = 0; i < forms_.size(); ++i) {
      if (!results[i].is(Item::Kind::kList)) continue;
      const int64_t growth = results[i].longest - forms_[i].longest;
      if (growth <= growth_[i] && results[i].capacity <= forms_[i].capacity) continue;
      if (!count) count = Condition(inner, loop_, initial_).count();
      if (!count)
        unsupported(
            "a list grows in it, and nothing bounds its iterations: give it maximum_iterations");
      growth_[i] = std::max(growth_[i], growth);
      const int64_t longest = initial_[i].longest + growth_[i] * std::max<int64_t>(count->most, 1);
      Item roomy = Item::list(forms_[i].tensor, std::max(longest, results[i].capacity));
      roomy.may_be_shorter = !count->is_exact;
      merge(i, roomy);
      forms_[i].longest = longest - growth_[i];
      has_changed = true;
    }
    return has_changed;
  }

  bool merge(size_t i, const Item& other) {
    Item form = common_form(code_, {{&forms_[i], &code_.lanes()}, {&other, &code_.lanes()}});
    const bool has_changed = !is_same_form(form, forms_[i]);
    forms_[i] = std::move(form);
    return has_changed;
  }

  Tensors in_form(const Items& items) const {
    return tensors_in(mapped(span_of(0, std::ssize(forms_)),
                             [&](int64_t i) { return conformed(items[i], forms_[i]); }));
  }

  Items finish(Block& block, Scope& inner, const Items& arguments, Items& results) {
    Region body;
    {
      const Code::Within within(code_, block, code_.lanes());
      // After a failure the values mean nothing, and might never end the loop.
      if (is_one_of(EntryState::kFailureSlot, slots_) && !communicates(loop_) &&
          Condition(inner, loop_, initial_).depends_on_data()) {
        const Item failure = inner.state(EntryState::kFailureSlot);
        results[0] = results[0].tensor & equal(failure.tensor, EntryState::kNoFailure);
      }
      body = Code::close(block, tensors_in(arguments), in_form(results));
    }
    const Tensors asked = tensors_in(mapped(forms_, renamed));
    Items last = mapped(forms_, renamed);
    last[0].tensor.known = {};
    code_.define(tensors_in(last), "while", in_form(initial_), {},
                 {Code::close({}, asked, {asked[0]}), body});
    for (const auto& [i, growth] : growth_) last[i].longest += growth;
    for (size_t s = 0; s < slots_.size(); ++s)
      scope_.set_state(slots_[s], last[loop_.num_outputs() + s]);
    return last;
  }

  Scope& scope_;
  Node& loop_;
  Code& code_ = scope_.entry.code;
  Function& body_ = *regions_of(loop_)[0];
  bool is_in_time_ = loop_.has_attr(kMicroBatchesAttr);
  // The loop's own values, then those of `slots_`.
  Items initial_;
  Items invariants_;
  Items forms_;
  std::vector<int> slots_;
  // How many elements an iteration adds to a list.
  std::map<size_t, int64_t> growth_;
};

// Then sizes may differ between iterations. Nothing if the run decides how many there are.
std::optional<Items> unrolled(Scope& scope, Node& loop, Items values) {
  constexpr int kMostIterations = 256;
  for (int done = 0; done <= kMostIterations && is_known(values[0].tensor); ++done) {
    if (is_surely_true(!values[0].tensor)) return values;
    if (!is_surely_true(values[0].tensor)) break;
    std::ranges::move(write_in_place(scope, *regions_of(loop)[0], values), values.begin());
  }
  return {};
}

}  // namespace

Items write_conditional(Scope& scope, Node& conditional, const Items& operands) {
  Code& code = scope.entry.code;
  const std::vector<Function*> branches = regions_of(conditional);
  const Items arguments(operands.begin() + 1, operands.end());
  Tensor index = operands[0].tensor;
  if (!operands[0].is(Item::Kind::kTensor) || index.rank() != 0)
    invalid("its condition is no scalar");
  if (conditional.has_attr(kGroupsAttr) || (!is_known(index) && communicates(conditional)))
    index = common_way(scope, conditional, index);
  std::vector<Arm> arms(branches.size());
  for (const int lane : code.lanes()) {
    const Element known = index.known ? index.known.at(lane)[0] : std::nullopt;
    for (size_t b = 0; b < arms.size(); ++b) {
      if (!known || std::min<uint64_t>(*known, arms.size() - 1) == b) arms[b].lanes.push_back(lane);
    }
  }
  const auto is_taken = [](const Arm& arm) { return !arm.lanes.empty(); };
  if (std::ranges::count_if(arms, is_taken) == 1)
    return write_in_place(scope, *branches[std::ranges::find_if(arms, is_taken) - arms.begin()],
                          arguments);

  std::vector<std::map<int, Item>> written(arms.size());
  std::set<int> slots;
  for (size_t b = 0; b < arms.size(); ++b) {
    if (!is_taken(arms[b])) continue;
    const Code::Within within(code, arms[b].block, arms[b].lanes);
    try {
      Scope inner(scope.entry, &scope);
      arms[b].results = inner.write(*branches[b], arguments);
      written[b] = inner.written();
    } catch (const Invalid& error) {
      Scope failing(scope.entry, &scope);
      failing.require(code.integer(0, DataType::kBool),
                      error.node != nullptr ? *error.node : conditional, error.message);
      written[b] = failing.written();
    }
    for (const auto& [slot, item] : written[b]) slots.insert(slot);
  }
  for (size_t b = 0; b < arms.size(); ++b) {
    arms[b].results.resize(conditional.num_outputs());
    for (const int slot : slots)
      arms[b].results.push_back(!is_taken(arms[b]) ? Item()
                                                   : value_or(written[b], slot, scope.state(slot)));
  }
  Items results = write_case(code, index, arms);
  auto state = results.begin() + conditional.num_outputs();
  for (const int slot : slots) scope.set_state(slot, *state++);
  return results;
}

Items write_loop(Scope& scope, Node& loop, Items operands) {
  if (loop.has_attr(kGroupsAttr) || (!is_known(operands[0].tensor) && communicates(loop)))
    operands[0] = common_way(scope, loop, operands[0].tensor);
  X goes_on = operands[0].tensor;
  if (is_surely_true(!goes_on)) return operands;
  try {
    return LoopWriter(scope, loop, operands).write();
  } catch (const Invalid& error) {
    scope.require(!goes_on, error.node != nullptr ? *error.node : loop, error.message);
    if (is_surely_true(goes_on)) throw;
    return operands;
  } catch (const Unsupported&) {
    if (loop.has_attr(kMicroBatchesAttr)) throw;
    if (std::optional<Items> results = unrolled(scope, loop, operands)) return *results;
    throw;
  }
}

}  // namespace graphshard::hlo
