#include "report/tensor_table.h"

namespace graphshard {
namespace {

constexpr int kNone = TensorTable::kNone;

// graphshard's own ops go by names that a user knows.
std::string_view shown_op(const Node& node) {
  if (is_function_arg(node)) return node.has_attr(kFedShapeAttr) ? "Input" : "LoopValue";
  return node.is(kLoopOp) ? "While" : node.op();
}

class Tabulator {
 public:
  Tabulator(const ProgramFacts& facts, const Layouts& layouts, const ShardedProgram& sharded)
      : facts_(facts),
        layouts_(layouts),
        sharded_(sharded),
        in_space_(~layouts.mesh().time_axis().mask()),
        row_of_value_(facts.num_values(), kNone),
        row_of_slot_(layouts.num_slots(), kNone) {}

  TensorTable run() {
    const Program& program = facts_.program();
    for (int v = 0; v < std::ssize(program.variables); ++v) {
      row_of_slot_[v] = v;
      table_.rows.push_back({program.variables[v].name,
                             kNone,
                             "Variable",
                             program.variables[v].type,
                             facts_.containers().element(v).static_shape(),
                             kNone,
                             {layouts_.of_variable(v)}});
      values_.emplace_back();
    }
    for (int e = 0; e < std::ssize(program.entries); ++e)
      add_region(*program.entries[e].function, e);
    for (const Layouts::Cause& cause : layouts_.causes()) add_wish(cause);
    for (int row = 0; row < std::ssize(table_.rows); ++row) explain(row);
    return std::move(table_);
  }

 private:
  void add_region(Function& region, int entry) {
    for (Node* node : facts_.order(region.body())) {
      for (const Value value : node->outputs()) add_value(value, entry);
      for (Function* inner : regions_of(*node)) {
        for (size_t i = num_carried(*node); i < inner->args().size(); ++i)
          row_of(inner->args()[i]->output()) = row_of(node->input(operand_for_arg(*node, i)));
        add_region(*inner, entry);
      }
    }
  }

  void add_value(Value value, int entry) {
    const Facts& known = facts_.of(value);
    const std::span<const ValueForm> made = sharded_.forms_of(value);
    int& first_of_slot = row_of_slot_[layouts_.slot_of(value)];
    if (known.is_handle() && first_of_slot != kNone) row_of(value) = first_of_slot;
    if (row_of(value) != kNone || made.empty()) return;
    row_of(value) = static_cast<int>(table_.rows.size());
    if (first_of_slot == kNone) first_of_slot = row_of(value);
    const Facts& held = known.is_handle() ? facts_.containers().element(known.container) : known;
    TensorTable::Row row{scoped_name(value.node->origin()),
                         value.index,
                         shown_op(*value.node),
                         value.type(),
                         held.static_shape(),
                         entry,
                         {on_devices(known.is_handle() ? layouts_.of(value) : *made[0].layout)}};
    // Every input arrives replicated, so that layout does not count as a reshard.
    const bool is_input = value.node->has_attr(kFedShapeAttr);
    for (const ValueForm& form : made) {
      const Layout layout = on_devices(*form.layout);
      if (known.is_handle() || (is_input && layout.is_replicated())) continue;
      if (!is_one_of(layout, row.layouts)) row.layouts.push_back(layout);
    }
    if (values_.empty() || values_.back().node != value.node)
      row.inputs = rows_of(value.node->inputs());
    table_.rows.push_back(std::move(row));
    values_.push_back(value);
  }

  // Micro-batches are no axis of the mesh that a report shows.
  Layout on_devices(const Layout& layout) const {
    if (((layout.split_axes() | layout.partial_axes()) & ~in_space_) == 0) return layout;
    Layout shown;
    for (const auto& [dimension, split] : layout.cuts()) {
      if (const AxisList axes = split.axes.among(in_space_); !axes.empty())
        shown.set(dimension, {axes, split.unit});
    }
    if (const uint32_t partial = layout.partial_axes() & in_space_; partial != 0)
      shown.set_partial(partial, layout.reduction());
    return shown;
  }

  int& row_of(Value value) { return row_of_value_[facts_.number(value)]; }

  absl::InlinedVector<int, 2> rows_of(std::span<const Value> values) {
    absl::InlinedVector<int, 2> rows;
    for (const Value value : values) {
      if (row_of(value) != kNone) rows.push_back(row_of(value));
    }
    return rows;
  }

  int add_cause(const TensorTable::Cause& cause) {
    table_.causes.push_back(cause);
    return static_cast<int>(table_.causes.size()) - 1;
  }

  int wish_of(uint32_t slot, int axis) const {
    return value_or(wishes_, std::pair(slot, axis), kNone);
  }

  void add_wish(const Layouts::Cause& cause) {
    const int row = row_of_slot_[cause.slot];
    if (row == kNone) return;
    if (cause.axes == 0) wishes_[{cause.slot, kNone}] = add_cause({row, kNone, cause.source});
    const bool is_given = cause.source.kind != LayoutSource::Kind::kNeighbour;
    const Node* via = cause.node == values_[row].node ? nullptr : cause.node;
    const AxisList axes = AxisList::of_mask(cause.axes & in_space_);
    for (int i = 0; i < axes.size(); ++i) {
      const int next = is_given ? kNone : wish_of(cause.neighbour, axes[i]);
      wishes_[{cause.slot, axes[i]}] = add_cause({row, axes[i], cause.source, next, via});
    }
  }

  // Propagation records a cause for each axis that it assigns. An axis that the partitioner added,
  // as for a partial sum, takes its cause from the operands.
  void explain(int row) {
    const Layout& layout = table_.rows[row].layouts[0];
    const uint32_t slot = values_[row] ? layouts_.slot_of(values_[row]) : row;
    std::vector<int64_t> axes =
        AxisList::of_mask(layout.split_axes() | layout.partial_axes()).to_vector();
    if (axes.empty()) axes.push_back(kNone);
    for (const int64_t number : axes) {
      const auto axis = static_cast<int>(number);
      const bool is_partial = axis != kNone && (layout.partial_axes() >> axis & 1U) != 0;
      int cause = is_partial ? kNone : wish_of(slot, axis);
      const GivenLayouts::Op* op = values_[row] ? layouts_.given_op(*values_[row].node) : nullptr;
      if (op != nullptr) cause = add_cause({row, axis, op->source});
      if (cause == kNone && axis != kNone && values_[row])
        cause = cause_among_operands(*values_[row].node, axis);
      if (cause == kNone) continue;
      if (table_.causes[cause].row != row) cause = add_cause({row, axis, {}, cause});
      table_.rows[row].causes.push_back(cause);
    }
  }

  int cause_among_operands(const Node& node, int axis) {
    for (const Value operand : node.inputs()) {
      if (row_of(operand) == kNone) continue;
      for (const int cause : table_.rows[row_of(operand)].causes) {
        if (table_.causes[cause].axis == axis) return cause;
      }
    }
    for (const Value operand : node.inputs()) {
      if (const int wish = wish_of(layouts_.slot_of(operand), axis); wish != kNone) return wish;
    }
    return kNone;
  }

  const ProgramFacts& facts_;
  const Layouts& layouts_;
  const ShardedProgram& sharded_;
  uint32_t in_space_;  // A mask of all axes but that of time.
  TensorTable table_;
  std::vector<Value> values_;  // By row; null for a variable.
  std::vector<int> row_of_value_;
  std::vector<int> row_of_slot_;
  absl::flat_hash_map<std::pair<uint32_t, int>, int> wishes_;  // By slot and axis.
};

}  // namespace

TensorTable tabulate_tensors(const ProgramFacts& facts, const Layouts& layouts,
                             const ShardedProgram& sharded) {
  return Tabulator(facts, layouts, sharded).run();
}

std::string scoped_name(const Origin& origin) {
  std::string name(origin.node);
  for (const Origin* call = origin.call; call != nullptr; call = call->call) {
    // TensorFlow's own names for calls say nothing, unless they tell two calls apart.
    const size_t last = call->node.rfind('/') + 1;
    const std::string_view own = call->node.substr(last);
    const bool is_plain = own == "PartitionedCall" || own == "StatefulPartitionedCall" ||
                          (call->function.empty() && own.find("PartitionedCall_") != own.npos);
    name.insert(
        0, is_plain ? std::string(call->node.substr(0, last)) : fmt::format("{}/", call->node));
  }
  return name;
}

}  // namespace graphshard
