// The axis of time joins the layouts when those of the devices have settled, so that the number of
// micro-batches does not change them. It is their major axis: a micro-batch is a run of the batch's
// rows, and whatever the devices do with one another's rows stays within it.
#include <map>

#include "ops/kernels.h"
#include "sharding/propagation.h"

namespace graphshard {
namespace {

bool has_rows(const Facts& input) { return input.rank() > 0 && !input.dims[0].is(1); }

// Those that are split by rows, if any is. Else those with an open number of rows, and those with
// the number that most inputs have, which leaves out a mask or a table that is fed.
std::vector<Value> batches_of(Function& entry, const Layouts& layouts, const GivenLayouts& given) {
  const ProgramFacts& facts = layouts.facts();
  std::vector<Value> inputs = mapped(entry.args(), [](Node* arg) { return arg->output(); });
  std::erase_if(inputs, [&](Value input) {
    return !has_rows(facts.of(input)) || facts.of(input).is_handle() ||
           input.node->uses().empty() || !can_be_cut(input.type());
  });
  const auto is_split = [&](Value input) {
    return std::ranges::any_of(given.tensors, [&](const auto& tensor) {
      return tensor.subject == input && !tensor.layout.at(0).is_replicated();
    });
  };
  if (std::ranges::any_of(inputs, is_split)) std::erase_if(inputs, std::not_fn(is_split));
  const auto rows = [&](Value input) {
    const Dim size = facts.of(input).dims[0];
    return size.is_static() ? size.scale : -1;
  };
  std::map<int64_t, std::pair<int, double>> votes;
  for (const Value input : inputs) {
    ++votes[rows(input)].first;
    votes[rows(input)].second += facts.total_bytes(input);
  }
  if (votes.empty()) return {};
  const auto most =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; });
  const int64_t batch = votes.contains(-1) ? -1 : most->first;
  return filtered(inputs, [&](Value input) { return rows(input) == batch; });
}

Split with_major(Split split, Split major, Dim size, const Mesh& mesh) {
  for (const int64_t axis : split.axes.to_vector()) major.axes.push_back(static_cast<int>(axis));
  if (major.unit.is(1)) major.unit = split.unit;
  return major.normalized(size, mesh);
}

}  // namespace

void Layouts::add_major_axis(const Layouts& probe, AxisList axis) {
  const auto extended = [&](const Layout* layout, size_t number) {
    Layout longer = *layout;
    for (const auto& [d, split] : probe.slots_[number].layout->cuts()) {
      if (split.axes == axis)
        longer.set(d, with_major(layout->at(d), split, (*slots_[number].sizes)[d], mesh_));
    }
    return pool_->intern(longer);
  };
  for (size_t number = 0; number < slots_.size(); ++number) {
    if (probe.slots_[number].layout->is_replicated()) continue;
    slots_[number].layout = extended(slots_[number].layout, number);
    if (!plain_layouts_.empty()) plain_layouts_[number] = extended(plain_layouts_[number], number);
  }
  std::ranges::copy_if(probe.causes_, std::back_inserter(causes_),
                       [](const Cause& cause) { return cause.axes != 0; });
}

void Layouts::cut_into_micro_batches(const GivenLayouts& given) {
  const AxisList time = mesh_.time_axis();
  GivenLayouts rows;
  rows.batch_axis = time[0];
  Layout by_rows;
  by_rows.set(0, {time});
  for (const Entry& entry : facts_.program().entries) {
    if (!entry.is_signature) continue;
    for (const Value batch : batches_of(*entry.function, *this, given))
      rows.tensors.push_back({batch, by_rows, {LayoutSource::Kind::kBatch}});
  }
  // A manual region's tiles are those of the whole batch.
  facts_.walk_nodes(facts_.program().entries, [&](Node& node, Node* /*owner*/) {
    if (node.is(kFullToShardOp)) rows.tensors.push_back({node.input(0), {}, {}});
    if (node.num_inputs() == 1 && node.num_outputs() == 1 && node.input(0).node->is(kShardToFullOp))
      rows.tensors.push_back({node.output(), {}, {}});
  });
  for (int variable = 0; variable < std::ssize(facts_.program().variables); ++variable)
    rows.variables.push_back({variable, {}, {}});
  add_major_axis(Layouts(facts_, mesh_, rows), time);
}

}  // namespace graphshard
