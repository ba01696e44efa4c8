// Sequence parallelism (Korthikanti et al. 2022). Between its products, tensor parallelism leaves
// the activations replicated. Split along the sequence instead, they take less memory and work, and
// each all-reduce becomes a reduce-scatter and an all-gather, which move as many bytes.
#include "sharding/propagation.h"

namespace graphshard {
namespace {

constexpr int kBatchAxis = 0;
constexpr int kSequenceAxis = 1;

GivenLayouts split_batches_and_sequences(const ProgramFacts& facts) {
  GivenLayouts given;
  for (const Entry& entry : facts.program().entries) {
    for (Node* arg : entry.function->args()) {
      if (!entry.is_signature || facts.of(arg->output()).rank() < 2) continue;
      Layout layout;
      layout.set(0, {AxisList::of({kBatchAxis})});
      layout.set(1, {AxisList::of({kSequenceAxis})});
      given.tensors.push_back({arg->output(), layout, {}});
    }
  }
  for (int variable = 0; variable < std::ssize(facts.program().variables); ++variable)
    given.variables.push_back({variable, {}, {}});
  return given;
}

// -1 for a tensor that has none, or that all rows of the batch share, such as a mask.
int sequence_dimension(const Layout& probed, const Dims& sizes) {
  const bool has_one_row = !sizes.empty() && sizes[0].is(1);
  if ((probed.split_axes() & 1U << kBatchAxis) == 0 && !has_one_row) return -1;
  for (const auto& [d, split] : probed.cuts()) {
    if (split == Split{AxisList::of({kSequenceAxis})}) return d;
  }
  return -1;
}

}  // namespace

void Layouts::split_sequences(AxisList axes) {
  const Mesh probe_mesh({{"data", 2}, {"sequence", 2}});
  const Layouts probe(facts_, probe_mesh, split_batches_and_sequences(facts_));
  sequence_axes_ = axes;
  is_along_sequence_.resize(slots_.size());
  for (auto number = static_cast<uint32_t>(facts_.containers().size()); number < slots_.size();
       ++number) {
    Slot& slot = slots_[number];
    const int d = sequence_dimension(*probe.slots_[number].layout, *slot.sizes);
    const bool is_in_update = !plain_layouts_.empty() && plain_layouts_[number] != slot.layout;
    if (d < 0 || slot.is_given || is_in_update || !slot.layout->at(d).is_replicated() ||
        (slot.layout->split_axes() & axes.mask()) != 0)
      continue;
    Layout layout = *slot.layout;
    layout.set(d, {axes});
    slot.layout = pool_->intern(layout);
    if (!plain_layouts_.empty()) plain_layouts_[number] = slot.layout;
    is_along_sequence_[number] = true;
    causes_.push_back({number, axes.mask(), {LayoutSource::Kind::kRule, "shard-sequence"}});
  }
}

}  // namespace graphshard
