#include "sharding/training_state.h"

#include "ops/traits.h"

namespace graphshard {
namespace {

// Splitting less than this saves less than its collectives cost.
constexpr int64_t kFewestShardedElements = 64;
constexpr int64_t kFewestTableRows = 4096;

AxisList repeating_axes(const Mesh& mesh, const GivenLayouts& given) {
  if (given.batch_axis >= 0) return AxisList::of({given.batch_axis});
  uint32_t axes = 0;
  for (const auto& tensor : given.tensors) axes |= tensor.layout.at(0).axes.mask();
  return axes != 0 ? AxisList::of_mask(axes) : mesh.splitting_axes();
}

// The first dimension that splits about evenly, as its shards are the cheapest to cut and join;
// failing that, the one that splits most evenly.
Layout split_further(const std::vector<int64_t>& shape, const Layout& layout, AxisList axes,
                     const Mesh& mesh) {
  constexpr double kEvenEnough = 1.02;
  Layout best = layout;
  double least_excess = 0;
  for (int d = 0; d < std::ssize(shape); ++d) {
    Split split = layout.at(d);
    for (int i = 0; i < axes.size(); ++i) split.axes.push_back(axes[i]);
    const int shards = mesh.num_shards(split.axes);
    if (shape[d] / split.unit.scale < shards) continue;
    const double excess = static_cast<double>(split.bound(shape[d], 1, mesh)) * shards /
                          static_cast<double>(shape[d]);
    if (least_excess != 0 && excess >= least_excess) continue;
    least_excess = excess;
    best = layout;
    best.set(d, split.normalized(shape[d], mesh));
    if (excess <= kEvenEnough) break;
  }
  return best;
}

}  // namespace

TrainingState::TrainingState(const ProgramFacts& facts, const Mesh& mesh, const GivenLayouts& given,
                             const Layouts& plain, const UpdateRequest& request)
    : facts_(facts),
      mesh_(mesh),
      plain_(plain),
      axes_(request.axes.empty() ? repeating_axes(mesh, given) : request.axes),
      flows_(facts.num_values()),
      roles_(facts.program().variables.size(), VariableRole::kSlot),
      is_pinned_(roles_.size()),
      is_kept_(roles_.size()) {
  for (const auto& pin : given.variables) is_pinned_[pin.subject] = pin.layout.is_replicated();
  for (const int variable : request.kept) is_kept_[variable] = true;
  for (const Entry& entry : facts.program().entries) {
    follow_forwards(*entry.function);
    follow_backwards(*entry.function);
  }
  for (const int variable : loop_slots_) {
    if (roles_[variable] == VariableRole::kWeight) roles_[variable] = VariableRole::kSlot;
  }
}

bool TrainingState::is_batch_work(Node& node) const {
  const auto is_split = [&](Value value) {
    return (plain_.of(value).split_axes() & axes_.mask()) != 0;
  };
  return std::ranges::any_of(node.inputs(), is_split) ||
         std::ranges::any_of(node.outputs(), is_split);
}

// Such as a batch's statistics: splitting them would only add a collective.
bool TrainingState::is_needed_whole(Value value) const {
  return flow(value).comes_from_batch && flow(value).feeds_batch && facts_.of(value).rank() > 0;
}

bool TrainingState::is_update(Node& node) const {
  return !has_regions(node) && !is_batch_work(node) &&
         std::ranges::none_of(node.outputs(), [&](Value v) { return is_needed_whole(v); });
}

void TrainingState::follow_forwards(Function& region) {
  for (Node* node : facts_.order(region.body())) {
    if (is_interface(*node)) continue;
    for (Function* inner : regions_of(*node)) {
      for (int i = 0; i < std::ssize(inner->args()); ++i) {
        const Value arg = inner->args()[i]->output();
        flow(arg).comes_from_batch = (i < num_carried(*node) && facts_.of(arg).rank() > 0) ||
                                     flow(node->input(operand_for_arg(*node, i))).comes_from_batch;
      }
      follow_forwards(*inner);
    }
    const bool from_batch = has_regions(*node) || is_batch_work(*node) ||
                            std::ranges::any_of(node->inputs(), [&](Value input) {
                              return flow(input).comes_from_batch;
                            });
    for (int i = 0; i < node->num_outputs(); ++i) {
      flow(node->output(i)).comes_from_batch =
          from_batch && !facts_.of(node->output(i)).has_contents;
    }
  }
}

// The tensors that a loop carries on keep their plain layouts, so they count as batch work.
void TrainingState::follow_into_regions(Node& owner) {
  for (Function* inner : regions_of(owner)) {
    for (int i = 0; i < owner.num_outputs(); ++i) {
      const bool feeds = owner.is(kLoopOp) ? !inner->args()[i]->uses().empty() &&
                                                 facts_.of(owner.output(i)).rank() > 0
                                           : flow(owner.output(i)).feeds_batch;
      flow(inner->results()[i]->input(0)).feeds_batch |= feeds;
    }
    follow_backwards(*inner);
    for (int i = 0; i < std::ssize(inner->args()); ++i) {
      flow(owner.input(operand_for_arg(owner, i))).feeds_batch |=
          flow(inner->args()[i]->output()).feeds_batch;
    }
  }
}

// What a training loop only updates, such as an average of the weights, is a slot even if it is a
// weight elsewhere. It is then gathered there, and not in each iteration.
void TrainingState::follow_loop(Node& loop) {
  const std::ptrdiff_t first_use = std::ssize(uses_);
  const size_t first_write = writes_.size();
  follow_into_regions(loop);
  const absl::flat_hash_set<int> used(uses_.begin() + first_use, uses_.end());
  for (size_t i = first_write; i < writes_.size() && !used.empty(); ++i) {
    if (!used.contains(writes_[i])) loop_slots_.push_back(writes_[i]);
  }
}

bool TrainingState::looks_up_table(const Node& node) const {
  if (!node.is("GatherV2") || !node.input(0).node->is("ReadVariableOp")) return false;
  const Facts& table = facts_.of(node.input(0));
  return table.rank() > 0 && table.dims[0].is_static() && table.dims[0].scale >= kFewestTableRows &&
         facts_.of(node.input(2)).constant() == std::vector<int64_t>{0};
}

void TrainingState::note_use(Value handle, VariableRole role) {
  const int variable = facts_.of(handle).container;
  if (variable == Facts::kNoContainer || !facts_.containers().is_variable(variable)) return;
  uses_.push_back(variable);
  if (roles_[variable] != VariableRole::kWeight) roles_[variable] = role;
}

void TrainingState::follow_backwards(Function& region) {
  const std::vector<Node*>& order = facts_.order(region.body());
  for (size_t place = order.size(); place-- > 0;) {
    Node& node = *order[place];
    if (has_regions(node)) node.is(kLoopOp) ? follow_loop(node) : follow_into_regions(node);
    if (node.num_outputs() == 0 && node.num_inputs() > 1 &&
        node.input(0).node->has_attr(kVariableAttr))
      writes_.push_back(variable_number(*node.input(0).node));
    if (has_regions(node) || is_function_result(node) || node.num_outputs() == 0) continue;
    // Asking for a tensor's sizes needs none of its elements.
    if (facts_.of(node.output()).has_contents) continue;
    bool feeds = is_batch_work(node);
    for (int i = 0; i < node.num_outputs(); ++i) feeds |= flow(node.output(i)).feeds_batch;
    if (!feeds) continue;
    const bool looks_up = looks_up_table(node);
    if (looks_up) note_use(node.input(0).node->input(0), VariableRole::kTable);
    // A clipping norm scales a sparse gradient's rows, but the dense ones need not be whole for it.
    const bool gives_scalar =
        facts_.of(node.output()).rank() == 0 && has_trait(node, kReduces) && !is_batch_work(node);
    for (const Value input : node.inputs().subspan(looks_up ? 1 : 0)) {
      if (gives_scalar && flow(input).comes_from_batch) continue;
      flow(input).feeds_batch = true;
      note_use(input, node.is("ResourceGather") ? VariableRole::kTable : VariableRole::kWeight);
    }
  }
}

Layout TrainingState::sharded_layout(int variable) const {
  const Layout& layout = plain_.of_variable(variable);
  const StaticShape shape = facts_.element(variable).static_shape();
  if (is_pinned_[variable] || facts_.containers().stays_whole(variable) ||
      shape.num_elements() < kFewestShardedElements || (layout.split_axes() & axes_.mask()) != 0)
    return layout;
  std::vector<int64_t> sizes = *shape.dims;
  for (int d = 0; d < std::ssize(sizes); ++d) {
    if (!plain_.may_split_variable(variable, d) || layout.at(d).parts > 1) sizes[d] = 0;
  }
  return split_further(sizes, layout, axes_, mesh_);
}

bool TrainingState::stays(int variable, StateSharding sharding) const {
  return is_kept_[variable] ||
         (roles_[variable] == VariableRole::kWeight && sharding == StateSharding::kUpdate);
}

// A weight that stays replicated has its change worked out in shards, whether or not it has slots.
void TrainingState::add_weight_changes(const Node& write, StateSharding sharding,
                                       ShardedUpdate& update) const {
  if (write.num_inputs() < 2 || !write.input(0).node->has_attr(kVariableAttr)) return;
  const int variable = facts_.of(write.input(0)).container;
  if (variable == Facts::kNoContainer || roles_[variable] != VariableRole::kWeight ||
      !stays(variable, sharding))
    return;
  const Dims sizes = facts_.laid_out_sizes(write.input(0));
  for (const Value change : write.inputs().subspan(1)) {
    if (sizes.size() > 1 && flow(change).comes_from_batch && facts_.of(change).dims == sizes)
      update.tensors.emplace_back(change, sharded_layout(variable));
  }
}

ShardedUpdate TrainingState::sharded_update(StateSharding sharding) const {
  ShardedUpdate update;
  if (sharding == StateSharding::kNone || axes_.empty()) return update;
  update.axes = axes_;
  update.source.kind = sharding == StateSharding::kUpdate ? LayoutSource::Kind::kShardUpdate
                                                          : LayoutSource::Kind::kShardWeights;
  update.parts.resize(facts_.num_values(), ShardedUpdate::Part::kPlain);
  for (int variable = 0; variable < std::ssize(roles_); ++variable) {
    if (stays(variable, sharding)) continue;
    update.variables.emplace_back(variable, sharded_layout(variable));
  }
  facts_.walk_nodes(facts_.program().entries, [&](Node& node, Node* /*owner*/) {
    using Part = ShardedUpdate::Part;
    if (is_interface(node)) return;
    const bool updates = is_update(node);
    if (updates && node.num_outputs() == 0) add_weight_changes(node, sharding, update);
    for (const Value result : node.outputs()) {
      const Part otherwise = is_needed_whole(result) ? Part::kPlain : Part::kGradient;
      update.parts[facts_.number(result)] = updates ? Part::kUpdate : otherwise;
    }
  });
  return update;
}

Layout parked_layout(const StaticShape& shape, const Mesh& mesh) {
  constexpr int64_t kSmallestParked = 4096;
  Layout layout;
  if (shape.num_elements() < kSmallestParked || !shape.dims) return layout;
  const auto longest = std::ranges::max_element(*shape.dims);
  if (*longest >= mesh.num_devices())
    layout.set(static_cast<int>(longest - shape.dims->begin()), {mesh.splitting_axes()});
  return layout;
}

GivenLayouts with_sharded_state(ProgramFacts& facts, const Mesh& mesh, GivenLayouts given,
                                const UpdateRequest& request) {
  given.update = {};
  // The same layouts must give the same plan, in whatever order they were listed.
  std::ranges::stable_sort(given.tensors, {},
                           [&](const auto& t) { return facts.number(t.subject); });
  std::ranges::stable_sort(given.variables, {}, &GivenLayouts::Given<int>::subject);
  if (request.sharding == StateSharding::kNone) return given;
  const AxisList sequence_axes = std::exchange(given.sequence_axes, {});
  const Layouts plain(facts, mesh, given);
  given.sequence_axes = sequence_axes;
  given.update = TrainingState(facts, mesh, given, plain, request).sharded_update(request.sharding);
  return given;
}

}  // namespace graphshard
