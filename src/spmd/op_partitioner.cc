#include "spmd/op_partitioner.h"

#include "analysis/compiled.h"
#include "ir/call_graph.h"
#include "local/host_work.h"
#include "local/replication.h"
#include "ops/skipped_rows.h"
#include "ops/traits.h"
#include "sharding/experts.h"
#include "spmd/handlers.h"

namespace graphshard {
namespace {

bool is_awaited(const Node& node) { return std::ranges::any_of(node.uses(), &Use::is_control); }

// Gradients are full of these, and Grappler does not look into segments.
bool changes_nothing(const OpPartitioner& n) {
  if (!n.node().is("Reshape")) return false;
  const int result = n.result_tensor();
  return n.facts(0).has_static_shape() && n.facts(result).has_rank &&
         n.sizes(0) == n.sizes(result) && n.layout(0) == n.layout(result);
}

}  // namespace

void drop_stale_attrs(Node& copy) {
  for (size_t i = copy.attrs().size(); i-- > 0;) {
    const std::string_view key = copy.attrs()[i].key;
    constexpr std::array kKept = {kManualAttr, kPlaceAttr, kHolderAttr, kKeepsRepeatsAttr,
                                  kSkipsRepeatsAttr};
    if (is_compilation_attr(key) || is_one_of(key, kKept)) continue;
    if (key.starts_with('_') && key != "_kernel" && key != kVariableAttr) copy.remove_attr(key);
  }
  copy.set_device("");
  copy.forget_source();
}

OpPartitioner::OpPartitioner(LocalRegion& region, Node& node) : region_(region), node_(node) {
  for (const Node* earlier : node.controls())
    earlier_effects_.push_back(region.effect_of(*earlier));
}

Dims OpPartitioner::unsplit_sizes(int tensor) const {
  Dims known = sizes(tensor);
  for (const Layout::Cut& cut : layout(tensor).cuts()) known[cut.dimension] = Dim::unknown();
  return known;
}

std::vector<Range> OpPartitioner::ranges(int tensor, int dimension) const {
  return shard_ranges(sizes(tensor)[dimension].scale, split(tensor, dimension), mesh());
}

Value OpPartitioner::unsplit_along(int operand, int dimension) {
  const Value value = node_.input(operand);
  Layout unsplit = layout(operand);
  unsplit.set(dimension, {});
  const Layout& has = region_.layout_of(value);
  const auto is_kept = [&](const Layout::Cut& cut) {
    return unsplit.at(cut.dimension) == cut.split;
  };
  if (has.is_partial() || !std::ranges::all_of(has.cuts(), is_kept) ||
      operands[operand] != region_.operand(node_, operand))
    return {};
  return region_.get(value, all_.sharded.pool->intern(unsplit));
}

Value OpPartitioner::fetch(int operand, int dimension, std::span<const Range> wanted) {
  if (const Value whole = unsplit_along(operand, dimension)) {
    const auto own = [&](auto bound) {
      return builder().per_shard(split(operand, dimension).axes, mapped(wanted, bound));
    };
    const Size first = own(&Range::begin);
    return builder().slice(whole, rank(operand), dimension, first, own(&Range::length));
  }
  return fetch_ranges(builder(), operands[operand], rank(operand), dimension,
                      sizes(operand)[dimension].scale, split(operand, dimension), wanted,
                      bytes(operand));
}

double OpPartitioner::bytes(int tensor) const {
  return total_bytes(tensor) / mesh().num_shards(AxisList::of_mask(layout(tensor).split_axes()));
}

double OpPartitioner::bytes_across(int tensor, int dimension) const {
  const double length = all_.facts.symbols().estimate(sizes(tensor)[dimension]);
  return bytes(tensor) * mesh().num_shards(split(tensor, dimension).axes) / std::max(length, 1.0);
}

int OpPartitioner::dimension_in(int operand, int tensor, size_t position) const {
  const auto index = static_cast<int>(facts(operand).contents[position].scale);
  return index < 0 ? index + rank(tensor) : index;
}

void OpPartitioner::run() {
  builder().work_for(node_);
  if (all_.facts.is_folded(node_)) return fold_to_constants();
  if (!rule_.takes_any_layout) prepare_operands();
  if (!runs_once_ && changes_nothing(*this)) {
    results = {operands[0]};
  } else if (!rule_.handler.empty() && !rule_.always_uses_handler &&
             is_routed(all_.sharded, node_)) {
    route_rows(*this);
  } else if (!rule_.handler.empty() &&
             (rule_.always_uses_handler || all_.sharded.needs_handler(node_))) {
    find_handler(rule_.handler)(*this);
  } else if (runs_once_ && !node_.has_attr(kOnceAttr) && draws(declared_effect(node_))) {
    draw_once(*this);
  } else {
    run_kernel();
  }
  // Code may answer for a stateful op without running any, yet others are ordered through it.
  if (!is_in_order_ && is_awaited(node_)) in_order(builder().after({}));
  for (const auto& [operand, scratch] : staged_variables_) unstage_variable(operand, scratch);
  define_results();
}

void OpPartitioner::fold_to_constants() {
  for (const Value result : node_.outputs()) {
    const Facts& known = facts(result_tensor(result.index));
    const std::string tensor =
        encode_integers(result.type(), *known.static_shape().dims, *known.constant());
    region_.define(result, builder().constant(tensor));
  }
}

bool OpPartitioner::is_padded(int factor) const {
  return factor != kWhole && assignment_[factor].may_be_shorter(
                                 rule_.factors[factor].size, rule_.factors[factor].least, mesh());
}

Node* OpPartitioner::in_order(Node* stateful) {
  for (Node* earlier : earlier_effects_) stateful->add_control(earlier);
  earlier_effects_ = {stateful};
  is_in_order_ = true;
  region_.define_effect(node_, stateful);
  return stateful;
}

Node* OpPartitioner::run_kernel() {
  Node* copy = kernel_ = region_.local().body().add_copy(node_, node_.name());
  drop_stale_attrs(*copy);
  if (node_.op().ends_with("Call") || !rule_.why_replicated.empty())
    copy_functions_named_by(node_, copy->module());
  for (const Value operand : operands) copy->add_input(operand);
  for (Node* check : checks_) copy->add_control(check);
  checks_.clear();
  if (runs_once_) copy->set_attr(kOnceAttr, attr::boolean(true));
  if (runs_once_ && node_.has_attr(kOnHostAttr)) copy->set_attr(kOnHostAttr, attr::boolean(true));
  results = copy->outputs();
  if (all_.options.states_costs)
    all_.local.work[copy] = work_of(all_.facts, node_, assignment_, mesh());
  for (const Value result : results) {
    const int t = result_tensor(result.index);
    if (facts(t).has_rank) builder().state_shape(result, facts(t).dims, layout(t));
  }
  return !earlier_effects_.empty() || is_awaited(node_) ? in_order(copy) : copy;
}

// Tells the verifier what it cannot see in the dataflow.
void OpPartitioner::state_kernel_results() {
  const uint32_t split_axes = axes_in(assignment_);
  for (int r = 0; r < node_.num_outputs(); ++r) {
    const int t = result_tensor(r);
    if (results[r].node != kernel_) continue;
    if (!facts(t).is_handle()) {
      // The rule says that a result is the same on all shards of a factor which it lacks.
      const uint32_t own = layout(t).split_axes() | layout(t).partial_axes();
      // Of the copies of a tile that a manual region makes, any one may stand for all.
      const bool ends_manual = node_.num_inputs() == 1 && node_.input(0).node->is(kShardToFullOp);
      if ((split_axes & ~own) != 0 || ends_manual) state_varying_axes(results[r], own);
    } else if (rule_.handler == "new_collection" && results[r].type() == DataType::kResource) {
      // An array or a stack is filled later, with tensors or with the handles of lists.
      const ContainerTable& containers = all_.facts.containers();
      int container = containers.root(facts(t).container);
      for (int depth = 0; depth < containers.size() && all_.facts.element(container).is_handle();
           ++depth)
        container = containers.root(all_.facts.element(container).container);
      state_varying_axes(results[r], all_.sharded.containers[container]->split_axes());
    }
  }
}

void OpPartitioner::define_results() {
  if (kernel_ != nullptr) state_kernel_results();
  for (int r = 0; r < node_.num_outputs(); ++r) {
    const int t = result_tensor(r);
    const Value result = node_.output(r);
    for (const auto& [d, split] : layout(t).cuts()) {
      if (!is_padded(rule_.factor_of(t, d)) || facts(t).is_handle()) continue;
      results[r] = builder().slice(results[r], rank(t), d, 0, extent(t, d));
    }
    region_.define(result, builder().checked(results[r], checks_));
  }
  check_result_sizes();
  if (!node_.has_attr(kMarkAttr)) return;
  for (const Value result : node_.outputs()) {
    if (all_.facts.of(result).is_handle()) continue;
    region_.make_given_form(result);
    if (node_.has_attr(kPrintAttr)) print_shards(region_, result);
  }
}

}  // namespace graphshard
