// What can be asked of `Layouts`. propagation.cc works them out.
#include "sharding/propagation.h"
#include "support/error.h"

namespace graphshard {
namespace {

// What is given says how the devices split an op. It is cut in time as its tensors are.
GivenLayouts::Op within_micro_batch(GivenLayouts::Op op, const Layouts& layouts) {
  const AxisList time = layouts.mesh().time_axis();
  const Rule& rule = layouts.facts().rule(*op.node);
  for (int t = 0; t < std::ssize(rule.tensors) && !time.empty(); ++t) {
    for (const auto& [d, split] : layouts.of(tensor_of(*op.node, t)).cuts()) {
      const int factor = rule.factor_of(t, d);
      if (factor == kWhole || !split.axes.starts_with(time)) continue;
      std::vector<int64_t> axes = op.axes[factor].axes.to_vector();
      axes.insert(axes.begin(), time[0]);
      op.axes[factor].axes = AxisList::of(axes);
      return op;
    }
  }
  return op;
}

}  // namespace

int batch_axis_of(const Mesh& mesh) {
  const int axis = mesh.find_axis("data");
  return axis >= 0 && mesh.axes()[axis].size > 1 ? axis : -1;
}

bool may_be_given(Node& op, const ProgramFacts& facts) {
  if (is_interface(op) || has_regions(op) || op.num_outputs() == 0) return false;
  const Rule& rule = facts.rule(op);
  return !rule.factors.empty() && !rule.takes_any_layout && !facts.runs_once(op) &&
         !facts.of(op.output()).is_handle() && !facts.any_is_handle(op.inputs());
}

const GivenLayouts::Op* Layouts::given_op(const Node& node) const {
  const auto found = ops_.find(&node);
  return found == ops_.end() ? nullptr : &found->second;
}

void Layouts::give_ops(std::span<const GivenLayouts::Op> ops) {
  ops_.clear();
  for (const GivenLayouts::Op& op : ops)
    ops_.insert_or_assign(op.node, within_micro_batch(op, *this));
}

bool Layouts::may_split_variable(int variable, int dimension) const {
  return dimension < Slot::kMostDimensions &&
         (slots_[variable].whole_dimensions >> dimension & 1U) == 0;
}

bool Layouts::is_in_update(Node& node) const {
  if (parts_.empty()) return false;
  return node.num_outputs() == 0 ||
         parts_[facts_.number(node.output())] == ShardedUpdate::Part::kUpdate;
}

const Layout* Layouts::before_update(Value value) const {
  if (plain_layouts_.empty()) return nullptr;
  const uint32_t number = slot_of(value);
  return plain_layouts_[number] == slots_[number].layout ? nullptr : plain_layouts_[number];
}

void Layouts::verify() const {
  for (const Slot& slot : slots_) {
    slot.layout->verify(static_cast<int>(slot.sizes->size()), mesh_);
    for (const Layout::Cut& cut : slot.layout->cuts()) {
      if (!slot.is_given && (slot.whole_dimensions >> cut.dimension & 1U) != 0) {
        fail("the layout {} splits a dimension that cannot be split",
             slot.layout->to_string(mesh_));
      }
    }
  }
}

}  // namespace graphshard
