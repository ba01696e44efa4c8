#include "sharding/sharded_program.h"

#include "ops/traits.h"

namespace graphshard {

ShardedProgram::ShardedProgram(ProgramFacts& facts, const Mesh& mesh, std::vector<Entry> entries)
    : facts(facts),
      mesh(mesh),
      entries(std::move(entries)),
      containers(facts.containers().size(), LayoutPool::replicated()),
      splits_(facts.num_nodes()),
      forms_(facts.num_values()) {}

OpSplit& ShardedProgram::split_op(Node& node, Assignment assignment,
                                  std::span<const Layout* const> known) {
  const Rule& rule = facts.rule(node);
  // What a handle holds cannot be padded.
  for (const int handle : rule.handles) {
    for (const int8_t f : rule.tensors[handle]) {
      if (f == kWhole || assignment.empty() ||
          !assignment[f].may_be_shorter(rule.factors[f].size, rule.factors[f].least, mesh))
        continue;
      assignment[f] = {};
      known = {};
    }
  }
  const bool is_split =
      axes_in(assignment) != 0 && !facts.runs_once(node) && !facts.is_folded(node);
  OpSplit& split = split_of(node) = {is_split ? pool->intern(assignment) : nullptr};
  const bool takes_nothing =
      facts.is_folded(node) || (rule.takes_any_layout && has_trait(node, kReadsShape));
  for (int t = 0; t < node.num_inputs() + node.num_outputs(); ++t) {
    const Value tensor = tensor_of(node, t);
    const Layout* layout = LayoutPool::replicated();
    if (t < node.num_inputs() && takes_nothing) {
      layout = nullptr;
    } else if (facts.of(tensor).is_handle() && !rule.holds_elements(t)) {
      layout = held_by(tensor);
    } else if (t < node.num_inputs() && rule.takes_any_layout) {
      layout = pool->intern(layout_of(tensor)->without_partial().plain());
    } else if (is_split && !known.empty()) {
      layout = known[t];
    } else if (is_split) {
      const bool is_reduced = t >= node.num_inputs() && !facts.of(tensor).is_handle();
      layout = pool->intern(layout_under(assignment, rule, t, facts.laid_out_sizes(tensor),
                                         is_reduced, mesh, facts.symbols()));
    }
    split.layouts.push_back(layout);
  }
  if (is_split) adjust_for_handler(node, split);
  return split;
}

// A few handlers make the sum that their rule leaves pending, or leave one that it does not name.
void ShardedProgram::adjust_for_handler(Node& node, OpSplit& split) {
  const std::string_view handler = facts.rule(node).handler;
  const auto set_partial = [&](int result, bool is_partial) {
    const Layout*& known = split.layouts[node.num_inputs() + result];
    Layout layout = *known;
    layout.set_partial(is_partial ? axes_in(*split.assignment) & ~layout.split_axes() : 0,
                       Reduction::kAdd);
    known = pool->intern(layout);
  };
  // The sum must come before a root, and before rounding to an integer or to 16 bits.
  const auto rounds = [](DataType type) { return is_integer(type) || byte_size(type) == 2; };
  if (handler == "euclidean_norm" || (handler == "mean" && rounds(node.output().type()))) {
    if (needs_handler(node)) set_partial(0, false);
  } else if (handler == "batch_norm_grad" && !node.attr("is_training").boolean()) {
    for (const int result : {1, 2}) set_partial(result, true);
  }
}

bool ShardedProgram::keep_partial(Node& node, uint32_t axes) {
  const Linearity linearity = facts.rule(node).linearity;
  OpSplit& split = split_of(node);
  if (linearity == Linearity::kNone || needs_handler(node) || node.has_attr(kMarkAttr) ||
      facts.runs_once(node) || facts.is_folded(node) ||
      (split.assignment != nullptr && (axes & axes_in(*split.assignment)) != 0))
    return false;
  for (int t = 0; t <= node.num_inputs(); ++t) {
    if (linearity != Linearity::kSum && t > 0 && t < node.num_inputs()) continue;
    Layout layout = *split.layouts[t];
    layout.set_partial(layout.partial_axes() | axes, Reduction::kAdd);
    split.layouts[t] = pool->intern(layout);
  }
  return true;
}

bool ShardedProgram::needs_handler(const Node& node) const {
  const Assignment* assignment = split_of(node).assignment;
  for (size_t f = 0; assignment != nullptr && f < assignment->size(); ++f) {
    if (facts.rule(node).factors[f].needs_code && !(*assignment)[f].is_replicated()) return true;
  }
  return false;
}

Value ShardedProgram::outermost(Value value) const {
  while (const Value outer = facts.outer_value(value)) value = outer;
  return value;
}

const Layout* ShardedProgram::own_layout(Value value) const {
  return std::ranges::find(forms_of(outermost(value)), nullptr, &ValueForm::source)->layout;
}

const ValueForm* ShardedProgram::find_form(Value value, const Layout* layout) const {
  const std::span<const ValueForm> forms = forms_of(outermost(value));
  const auto found = std::ranges::find(forms, layout, &ValueForm::layout);
  return found == forms.end() ? nullptr : &*found;
}

void ShardedProgram::define(Value value, const Layout* layout) {
  forms_[facts.number(value)] = {{facts.of(value).is_handle() ? LayoutPool::replicated() : layout}};
}

void ShardedProgram::add_form(Value value, const ValueForm& form) {
  if (find_form(value, form.layout) == nullptr)
    forms_[facts.number(outermost(value))].push_back(form);
}

void ShardedProgram::put_first(Value value, const Layout* layout) {
  auto& forms = forms_[facts.number(value)];
  std::stable_partition(forms.begin(), forms.end(),
                        [&](const ValueForm& form) { return form.layout == layout; });
}

const Layout* ShardedProgram::with_own_units(Value value, const Layout& layout) const {
  const Facts& known = facts.of(value);
  Layout own = layout;
  for (const auto& [d, split] : layout.cuts()) {
    if (!known.is_handle() && facts.symbols().divide(known.dims[d], split.unit).is_unknown())
      own.set(d, {split.axes});
  }
  return pool->intern(own);
}

// The size of a loop's value may change, and with it what a unit would mean.
const Layout* ShardedProgram::joining_layout(Value value, const Layout& layout) const {
  const Facts& known = facts.of(value);
  if (!known.has_rank || known.is_handle()) return LayoutPool::replicated();
  return pool->intern(layout.normalized(known.dims, mesh));
}

}  // namespace graphshard
