#include "backend/stablehlo/trip_count.h"

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {

Condition::Condition(const Scope& body, Node& loop, const Items& initial)
    : body_(body), region_(*regions_of(loop)[0]), initial_(initial) {
  absl::flat_hash_set<Value> seen;
  absl::flat_hash_set<const Node*> followed;
  for (std::vector<Value> pending = {region_.args()[0]->output()}; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (const int place = place_in(region_.args(), *value.node); place < loop.num_outputs()) {
      carried_.push_back(place);
      depends_on_data_ |= !initial[place].has_tensor() || !is_known(initial[place].tensor);
      pending.push_back(region_.results()[place]->input(0));
    } else if (const Item item = body.value(value);
               item.is(Item::Kind::kTensor) && is_known(item.tensor)) {
      continue;
    } else if (can_follow(*value.node)) {
      followed.insert(value.node);
      pending.insert(pending.end(), value.node->inputs().begin(), value.node->inputs().end());
    } else {
      depends_on_data_ = true;
    }
  }
  nodes_ =
      filtered(region_order(region_), [&](const Node* node) { return followed.contains(node); });
}

bool Condition::can_follow(Node& node) const {
  const auto is_scalar = [&](Value value) {
    const Item item = body_.value(value);
    return item.is(Item::Kind::kTensor) && item.tensor.size() == 1;
  };
  return !node.is_stateful() && find_translation(node) != nullptr &&
         std::ranges::all_of(node.inputs(), is_scalar) &&
         std::ranges::all_of(node.outputs(), is_scalar);
}

std::optional<TripCount> Condition::count() const {
  constexpr int64_t kMostIterations = 1 << 15;
  Code& code = body_.entry.code;
  Items values = mapped(carried_, [&](int place) { return initial_[place]; });
  bool is_exact = true;
  for (int64_t done = 0; done <= kMostIterations; ++done) {
    Block unused;
    const Code::Within within(code, unused, code.lanes());
    if (is_surely_true(!values[0].tensor)) return TripCount{done, is_exact};
    is_exact &= is_surely_true(values[0].tensor);
    Scope iteration(body_.entry, &body_);
    for (size_t i = 0; i < values.size(); ++i)
      iteration.define(region_.args()[carried_[i]]->output(), values[i]);
    for (Node* node : nodes_) iteration.write(*node);
    iteration.join();
    const Items before = std::exchange(values, mapped(carried_, [&](int place) {
                                         return iteration.value(region_.results()[place]->input(0));
                                       }));
    if (std::ranges::equal(before, values, is_same_form)) break;
  }
  return {};
}

}  // namespace graphshard::hlo
