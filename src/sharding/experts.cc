#include "sharding/experts.h"

#include "analysis/compiled.h"
#include "ops/slice_geometry.h"
#include "ops/traits.h"
#include "sharding/propagation.h"

namespace graphshard {
namespace {

// Where a slice lies in a stack, which is this tensor of the op that takes it or puts it back.
struct StackIndex {
  int tensor;
  int dimension;
  int64_t index;
};

std::optional<StackIndex> stack_index_of(const ProgramFacts& facts, Node& node) {
  const std::string_view handler = facts.rule(node).handler;
  const auto elements = [&](int operand) { return facts.of(node.input(operand)).elements(); };
  if (handler == "gather" && node.num_inputs() == 3 && facts.of(node.input(1)).rank() == 0) {
    const auto index = facts.of(node.input(1)).constant();
    const Dims& sizes = facts.of(node.input(0)).dims;
    if (index && elements(2) == Dims{0} && sizes[0].is_static() && index->front() >= 0 &&
        index->front() < sizes[0].scale)
      return StackIndex{0, 0, index->front()};
  }
  const bool takes = handler == "strided_slice" && node.num_inputs() == 4;
  if (!takes && handler != "strided_slice_grad") return std::nullopt;
  const int stack = takes ? 0 : node.num_inputs();
  int d = 0;
  for (const SliceStep& step : strided_slice_steps(node, facts.of(tensor_of(node, stack)).dims,
                                                   elements(1), elements(2), elements(3))) {
    if (step.kind == SliceStep::Kind::kIndex && step.is_static)
      return StackIndex{stack, d, step.first};
    d += step.kind == SliceStep::Kind::kNewAxis ? 0 : 1;
  }
  return std::nullopt;
}

// The place that has an index of a dimension, if the cut is a plain one along a single axis; else
// -1.
int holder_of(int64_t index, Dim size, Split split, const Mesh& mesh) {
  if (split.axes.size() != 1 || split != split.plain() || !split.unit.is_static()) return -1;
  int place = 0;
  while (split.bound(size.scale, place + 1, mesh) <= index) ++place;
  return place;
}

int holder_of_slice(const ShardedProgram& sharded, Node& node, int axis) {
  const std::optional<StackIndex> at = stack_index_of(sharded.facts, node);
  if (!at || sharded.facts.is_folded(node)) return -1;
  const Split split = sharded.split_of(node).layouts[at->tensor]->at(at->dimension);
  const Dim size = sharded.facts.of(tensor_of(node, at->tensor)).dims[at->dimension];
  return split.axes == AxisList::of({axis}) ? holder_of(at->index, size, split, sharded.mesh) : -1;
}

// The place along `axis` at which alone the op has rows to work on; else -1.
int owner_of_work(const ShardedProgram& sharded, const Node& node, int axis) {
  const Assignment* assignment = sharded.split_of(node).assignment;
  if (assignment == nullptr) return -1;
  const auto* owned = std::ranges::find_if(
      *assignment, [&](const Split& split) { return split.is_owned() && split.axes[0] == axis; });
  return owned == assignment->end() ? -1 : owned->owner;
}

// The one place along `axis` whose term of a value is not zero; else -1.
int holder_of_term(const ShardedProgram& sharded, Value value, int axis) {
  const auto is_term = [&](const Layout* layout) {
    return layout != nullptr && layout->reduction() == Reduction::kAdd &&
           (layout->partial_axes() >> axis & 1U) != 0;
  };
  while (true) {
    value = sharded.outermost(value);
    Node& node = *value.node;
    // A form that comes of a summed one has its term elsewhere.
    if (is_function_arg(node) || has_regions(node) ||
        !std::ranges::all_of(sharded.forms_of(value), is_term, &ValueForm::layout))
      return -1;
    if (const int owner = owner_of_work(sharded, node, axis); owner >= 0) return owner;
    if (sharded.facts.rule(node).linearity != Linearity::kInFirst ||
        !is_term(sharded.split_of(node).layouts[0]))
      return holder_of_slice(sharded, node, axis);
    value = node.input(0);
  }
}

std::optional<uint32_t> picked_rows_in(const Dims& sizes, Symbols& symbols) {
  for (const Dim size : sizes) {
    for (const uint32_t id : symbols.symbols_in(size)) {
      if (has_trait(*symbols.at(id).tensor.node, kSelectsRows)) return id;
    }
  }
  return std::nullopt;
}

// The axis goes before those that split the dimension already, and leaves the others.
Layout with_owner(const Layout& layout, int dimension, Split owned) {
  Layout changed;
  for (const auto& [d, split] : layout.cuts()) {
    const AxisList others = split.axes.among(~owned.axes.first(1).mask());
    if (d != dimension) changed.set(d, others == split.axes ? split : Split());
    for (int i = 0; d == dimension && i < others.size(); ++i) owned.axes.push_back(others[i]);
  }
  changed.set(dimension, owned);
  return changed;
}

// By the symbol of an expert's rows.
using Owners = absl::flat_hash_map<uint32_t, Split>;

Owners find_owners(const Layouts& layouts, ProgramFacts& facts) {
  Owners owners;
  for (const auto& [rows, stack, dimension, index] : find_expert_products(facts)) {
    const Split split = layouts.of(stack).at(dimension);
    const int owner = holder_of(index, facts.of(stack).dims[dimension], split, layouts.mesh());
    if (owner >= 0) owners.try_emplace(rows, Split{.axes = split.axes, .owner = owner});
  }
  return owners;
}

bool splits_only_rows(const Layout& layout) {
  return layout.cuts().size() == 1 && layout.at(0).axes.size() == 1;
}

}  // namespace

std::vector<ExpertProduct> find_expert_products(ProgramFacts& facts) {
  std::vector<ExpertProduct> products;
  facts.walk_nodes(facts.program().entries, [&](Node& node, Node* /*owner*/) {
    for (int side = 0; side < 2 && is_contraction(node) && node.num_inputs() == 2; ++side) {
      const auto rows = picked_rows_in(facts.of(node.input(side)).dims, facts.symbols());
      Node& slice = *node.input(1 - side).node;
      if (!rows || is_function_arg(slice) || has_regions(slice)) continue;
      if (const auto at = stack_index_of(facts, slice); at && at->tensor == 0)
        products.push_back({*rows, slice.input(0), at->dimension, at->index});
    }
  });
  return products;
}

std::vector<std::pair<Value, AxisList>> Layouts::batches_of_routes() const {
  const Owners owners = find_owners(*this, facts_);
  std::vector<std::pair<Value, AxisList>> batches;
  if (owners.empty()) return batches;
  facts_.walk_nodes(facts_.program().entries, [&](Node& node, Node* /*owner*/) {
    const std::optional<Route> route = route_of(facts_, node);
    if (!route) return;
    const auto rows =
        picked_rows_in({facts_.of(tensor_of(node, route->owned[0])).dims[0]}, facts_.symbols());
    const Value batch = tensor_of(node, route->batch);
    if (rows && owners.contains(*rows) && is_floating(batch.type()) &&
        !picked_rows_in(facts_.of(batch).dims, facts_.symbols()))
      batches.emplace_back(batch, owners.at(*rows).axes);
  });
  return batches;
}

void Layouts::give_rows_to_experts() {
  const Owners owners = find_owners(*this, facts_);
  if (owners.empty()) return;
  facts_.walk_nodes(facts_.program().entries, [&](Node& node, Node* /*owner*/) {
    for (const Value value : node.outputs()) {
      const uint32_t number = slot_of(value);
      if (slots_[number].is_given || static_cast<int>(number) < facts_.containers().size())
        continue;
      const Dims& sizes = *slots_[number].sizes;
      for (int d = 0; d < std::ssize(sizes); ++d) {
        const auto rows = picked_rows_in({sizes[d]}, facts_.symbols());
        if (!rows || !owners.contains(*rows)) continue;
        // All devices need the rows' indices, to know what goes where.
        slots_[number].layout = pool_->intern(
            is_floating(value.type()) ? with_owner(of(value), d, owners.at(*rows)) : Layout());
        if (!plain_layouts_.empty()) plain_layouts_[number] = slots_[number].layout;
        break;
      }
    }
  });
}

void take_sole_terms(ShardedProgram& sharded, Node& node) {
  const Rule& rule = sharded.facts.rule(node);
  OpSplit& split = sharded.split_of(node);
  for (int i = 0; i < node.num_inputs() && split.assignment != nullptr; ++i) {
    const uint32_t axes = sharded.layout_of(node.input(i))->partial_axes();
    if (axes == 0 || split.layouts[i]->is_partial()) continue;
    for (const int64_t number :
         AxisList::of_mask(axes & ~split.layouts[i]->split_axes()).to_vector()) {
      const auto axis = static_cast<int>(number);
      const bool is_plain_op = !rule.always_uses_handler && !sharded.needs_handler(node);
      const int place = rule.handler == "strided_slice_grad" ? holder_of_slice(sharded, node, axis)
                        : is_plain_op                        ? owner_of_work(sharded, node, axis)
                                                             : -1;
      if (place < 0 || place != holder_of_term(sharded, node.input(i), axis)) continue;
      Layout layout = *split.layouts[i];
      layout.set_partial(1U << axis, Reduction::kAdd);
      split.layouts[i] = sharded.pool->intern(layout);
    }
  }
}

bool is_needed_only_by_holder(const ShardedProgram& sharded, Value slice) {
  const uint32_t axes = sharded.own_layout(slice)->partial_axes();
  if (std::popcount(axes) != 1) return false;
  return std::ranges::all_of(uses_of(slice), [&](Use use) {
    return has_trait(*use.user, kReadsShape) ||
           (owner_of_work(sharded, *use.user, std::countr_zero(axes)) >= 0 &&
            sharded.split_of(*use.user).layouts[use.input]->partial_axes() == axes);
  });
}

std::optional<Route> route_of(const ProgramFacts& facts, Node& node) {
  using Kind = Route::Kind;
  const std::string_view handler = facts.rule(node).handler;
  if (handler.empty() || is_compiled(node) || facts.any_is_handle(node.inputs()))
    return std::nullopt;
  const auto sizes = [&](int tensor) -> const Dims& {
    return facts.of(tensor_of(node, tensor)).dims;
  };
  const int result = node.num_inputs();
  Route route{Kind::kGather, 0, {result}, {1}};
  if (handler == "dynamic_partition") {
    route = {Kind::kPartition, 0, std::vector<int>(node.num_outputs()), {1}};
    std::iota(route.owned.begin(), route.owned.end(), result);
    if (sizes(1).size() != 1 || sizes(0).empty() || sizes(1)[0] != sizes(0)[0]) return std::nullopt;
    return route;
  }
  if (handler == "dynamic_stitch") {
    route = {Kind::kStitch, result, std::vector<int>(result / 2), std::vector<int>(result / 2)};
    std::iota(route.indices.begin(), route.indices.end(), 0);
    std::iota(route.owned.begin(), route.owned.end(), result / 2);
  } else if (handler == "scatter_nd") {
    const int indices = facts.rule(node).shape_operands.empty() ? 1 : 0;
    route = {Kind::kScatter, result, {indices + 1}, {indices}};
  } else if (handler == "unsorted_segments") {
    route = {Kind::kScatter, result, {0}, {1}};
  } else if (handler == "gather") {
    if (node.attr("batch_dims").integer() != 0 ||
        (result > 2 && facts.of(node.input(2)).elements() != Dims{0}))
      return std::nullopt;
  } else if (handler != "gather_nd") {
    return std::nullopt;
  }
  if (sizes(route.batch).empty()) return std::nullopt;
  // Only a stitch tells the size of its batch by itself.
  const std::optional<uint32_t> count = facts.symbols().sole_symbol(sizes(route.batch)[0]);
  if (route.kind == Kind::kScatter && count && facts.symbols().at(*count).tensor.node == &node)
    return std::nullopt;
  for (size_t i = 0; i < route.owned.size(); ++i) {
    const Dims& rows = sizes(route.owned[i]);
    if (rows.empty()) return std::nullopt;
    const Dims one_for_each = handler.ends_with("_nd") ? Dims{rows[0], 1} : Dims{rows[0]};
    if (sizes(route.indices[i]) != one_for_each) return std::nullopt;
  }
  return route;
}

bool split_as_route(ShardedProgram& sharded, Node& node, std::span<const LaidOutTensor> have) {
  const auto is_owned = [](const LaidOutTensor& tensor) { return tensor.layout->at(0).is_owned(); };
  if (std::ranges::none_of(have, is_owned)) return false;
  const std::optional<Route> route = route_of(sharded.facts, node);
  if (!route) return false;
  const Layout* batch = sharded.with_own_units(tensor_of(node, route->batch),
                                               have[route->batch].layout->without_partial());
  const auto is_along_batch = [&](int t) {
    const Layout& layout = *have[t].layout;
    return splits_only_rows(layout) && is_owned(have[t]) && layout.at(0).axes == batch->at(0).axes;
  };
  if (!splits_only_rows(*batch) || batch->at(0) != batch->at(0).plain() ||
      !std::ranges::all_of(route->owned, is_along_batch))
    return false;
  auto& layouts = sharded.split_op(node).layouts;
  layouts[route->batch] = batch;
  for (const int t : route->owned)
    layouts[t] = sharded.pool->intern(have[t].layout->without_partial());
  if (route->kind == Route::Kind::kPartition) layouts[route->indices[0]] = batch;
  // What is scattered into.
  if (route->kind == Route::Kind::kScatter && route->owned[0] == 2) layouts[0] = batch;
  return true;
}

bool is_routed(const ShardedProgram& sharded, const Node& node) {
  const OpSplit& split = sharded.split_of(node);
  const auto is_owned = [](const Layout* layout) {
    return layout != nullptr && layout->at(0).is_owned();
  };
  return split.assignment == nullptr && !sharded.facts.rule(node).takes_any_layout &&
         std::ranges::any_of(split.layouts, is_owned);
}

}  // namespace graphshard
