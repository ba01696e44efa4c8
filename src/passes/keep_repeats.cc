#include "passes/keep_repeats.h"

#include "ops/skipped_rows.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// Follows what a Unique's results lead to.
class UniqueRows {
 public:
  explicit UniqueRows(Node& unique) : unique_(unique) {}

  void mark_if_safe() {
    if (!follow(unique_.output(0), Role::kIds) || !follow(unique_.output(1), Role::kPlaces)) return;
    const auto has_other_rows = [&](const Node* node) {
      return std::ranges::any_of(node->inputs(), [&](Value input) {
        return !roles_.contains(input) && !is_scalar(input);
      });
    };
    if (std::ranges::any_of(on_elements_, has_other_rows) ||
        !std::ranges::all_of(pairs_, [&](const Pair& pair) {
          return roles_.contains(pair.value) && roles_.at(pair.value) == pair.role;
        }))
      return;
    unique_.set_attr(kKeepsRepeatsAttr, attr::boolean(true));
    for (Node* update : updates_) update->set_attr(kSkipsRepeatsAttr, attr::boolean(true));
  }

 private:
  // The unique ids; the place of each original id among them; a row for each id; their shape; their
  // number.
  enum class Role : uint8_t { kIds, kPlaces, kRows, kShape, kCount };
  // An operand that must turn out to have this role.
  struct Pair {
    Value value;
    Role role;
  };

  // A tensor of a fixed shape fits rows of any number only if it is the same for each.
  static bool is_scalar(Value value, int depth = 16) {
    const Node& node = *value.node;
    if (node.has_attr("value")) return node.attr("value").tensor().shape().num_elements() == 1;
    if (node.has_attr("shape")) return node.attr("shape").shape() == StaticShape::of({});
    const bool keeps_shape =
        has_trait(node, kElementwise) || has_trait(node, kForwards) || node.is("ReadVariableOp");
    return keeps_shape && depth > 0 && std::ranges::all_of(node.inputs(), [&](Value input) {
             return is_scalar(input, depth - 1);
           });
  }

  bool follow(Value value, Role role) {
    if (!roles_.emplace(value, role).second) return true;
    return std::ranges::all_of(uses_of(value),
                               [&](Use use) { return allows(*use.user, use.input, role); });
  }

  bool allows(Node& user, int operand, Role role) {
    if (has_trait(user, kForwards)) return follow(user.output(), role);
    if (role == Role::kShape) return user.is("StridedSlice") && follow(user.output(), Role::kCount);
    if (user.is("Shape")) return role == Role::kIds && follow(user.output(), Role::kShape);
    if (user.is("UnsortedSegmentSum")) {
      if (role != Role::kPlaces && role != Role::kCount) return updates(user, 1, 0, operand, role);
      pairs_.insert(pairs_.end(), {{user.input(1), Role::kPlaces}, {user.input(2), Role::kCount}});
      return follow(user.output(), Role::kRows);
    }
    const Work work = traits_of(user).work;
    if (work == Work::kUpdatesRows) {
      const int ids = indices_operand(user);
      return !user.op().starts_with("ResourceScatterNd") &&
             updates(user, ids, ids == 1 ? 2 : ids - 1, operand, role);
    }
    if (user.is("ResourceGather") || user.is("GatherV2")) return gathers(user, operand, role);
    if (role != Role::kRows || !has_trait(user, kElementwise) || user.is_stateful()) return false;
    on_elements_.push_back(&user);
    return follow(user.output(), Role::kRows);
  }

  bool updates(Node& user, int ids, int rows, int operand, Role role) {
    pairs_.insert(pairs_.end(), {{user.input(ids), Role::kIds}, {user.input(rows), Role::kRows}});
    updates_.push_back(&user);
    return role == Role::kIds ? operand == ids : operand == rows;
  }

  bool gathers(Node& user, int operand, Role role) {
    const AttrValue axis = user.num_inputs() > 2 ? user.input(2).node->attr("value") : AttrValue();
    const bool takes_rows = user.num_inputs() == 2 ||
                            (axis.present() && axis.tensor().integers() == std::vector<int64_t>{0});
    if (!takes_rows || user.attr("batch_dims").integer() != 0 ||
        operand != (role == Role::kRows ? 0 : 1))
      return false;
    if (role == Role::kIds) return follow(user.output(), Role::kRows);
    pairs_.insert(pairs_.end(), {{user.input(0), Role::kRows}, {user.input(1), Role::kPlaces}});
    return true;
  }

  Node& unique_;
  absl::flat_hash_map<Value, Role> roles_;
  std::vector<Pair> pairs_;
  std::vector<Node*> on_elements_;
  std::vector<Node*> updates_;
};

}  // namespace

void keep_repeated_rows(const Program& program) {
  for (const Entry& entry : program.entries) {
    for (std::vector<Function*> regions = {entry.function}; !regions.empty();) {
      Function* region = regions.back();
      regions.pop_back();
      for (Node* node : region->body().nodes()) {
        std::ranges::copy(regions_of(*node), std::back_inserter(regions));
        if (node->is("Unique")) UniqueRows(*node).mark_if_safe();
      }
    }
  }
}

}  // namespace graphshard
