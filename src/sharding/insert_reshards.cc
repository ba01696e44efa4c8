#include "sharding/insert_reshards.h"

#include "ops/traits.h"
#include "sharding/experts.h"
#include "sharding/reshard_plan.h"

namespace graphshard {
namespace {

// Its one use that needs its elements; null if there are several.
const Node* sole_user(Value value) {
  std::vector<Use> uses = uses_of(value);
  std::erase_if(uses, [](Use use) { return has_trait(*use.user, kReadsShape); });
  return uses.size() == 1 ? uses[0].user : nullptr;
}

// A lookup in a split table, or its gradient, may be cheaper with the ids gathered instead.
bool is_table_of(const Rule& rule, int tensor, bool is_operand) {
  return is_operand ? rule.handler == "gather" && tensor == 0 : rule.handler == "unsorted_segments";
}

class ReshardInserter {
 public:
  ReshardInserter(const Layouts& layouts, ShardedProgram& sharded)
      : layouts_(layouts), sharded_(sharded), facts_(sharded.facts), pool_(*sharded.pool) {}

  void run(const Entry& entry) {
    entry_ = &entry;
    visit_region(*entry.function);
    for (Node* result : entry.function->results()) take(*result, 0, LayoutPool::replicated());
  }

 private:
  void visit_region(Function& region) {
    for (Node* node : facts_.order(region.body())) {
      if (node->is(kLoopOp)) {
        visit_loop(*node);
      } else if (has_regions(*node)) {
        visit_conditional(*node);
      } else if (!is_function_arg(*node)) {
        if (!is_function_result(*node)) visit_op(*node);
      } else if (&region == entry_->function) {
        // An input arrives replicated.
        sharded_.define(node->output(), LayoutPool::replicated());
        bind(node->output(), sharded_.with_own_units(node->output(), layouts_.of(node->output())));
      }
    }
  }

  void reshard(Value value, const Layout* to) {
    if (facts_.of(value).is_handle()) return;
    if (const Value outer = facts_.outer_value(value))
      return reshard(outer, sharded_.with_own_units(outer, *to));
    if (sharded_.find_form(value, to) != nullptr) return;
    // What has been summed or gathered once need not be again.
    const auto traffic = [&](const ValueForm& from) {
      return reshard_traffic(facts_.of(value).dims, *from.layout, *to, sharded_.mesh);
    };
    const Layout* source = std::ranges::min(sharded_.forms_of(value), {}, traffic).layout;
    sharded_.add_form(value, {to, source, layouts_.before_update(value) != nullptr});
  }

  // The value's users then go by this layout, and not by the one that its node gives.
  void bind(Value value, const Layout* layout) {
    reshard(value, layout);
    sharded_.put_first(value, layout);
  }

  // For an operand of a node that has no rule.
  void take(Node& node, int operand, const Layout* layout) {
    auto& layouts = sharded_.split_of(node).layouts;
    layouts.resize(node.num_inputs());
    reshard(node.input(operand), layouts[operand] = layout);
  }

  void join(Node& node, int operand, Value output) {
    take(node, operand, sharded_.joining_layout(node.input(operand), *sharded_.layout_of(output)));
  }

  // A loop does not carry its values in the shards of a sharded update.
  const Layout* output_layout(Value output) const {
    const Layout* plain = output.node->is(kLoopOp) ? layouts_.before_update(output) : nullptr;
    return sharded_.with_own_units(output, plain != nullptr ? *plain : layouts_.of(output));
  }

  void visit_loop(Node& loop) {
    Function& body = *regions_of(loop)[0];
    for (const Value output : loop.outputs())
      sharded_.define(body.args()[output.index]->output(), output_layout(output));
    visit_region(body);
    for (const Value output : loop.outputs()) {
      const Value arg = body.args()[output.index]->output();
      Node& result = *body.results()[output.index];
      // Of a value that no iteration reads, only the last matters. So its sum can wait for the end.
      const Layout* next = sharded_.layout_of(result.input(0));
      if (arg.node->uses().empty() && facts_.of(arg).has_rank &&
          next->reduction() == Reduction::kAdd && next->cuts() == sharded_.layout_of(arg)->cuts())
        sharded_.define(arg, next);
      sharded_.define(output, sharded_.layout_of(arg));
      join(result, 0, output);
      join(loop, output.index, output);
    }
  }

  void visit_conditional(Node& conditional) {
    for (const Value output : conditional.outputs()) sharded_.define(output, output_layout(output));
    for (Function* branch : regions_of(conditional)) {
      visit_region(*branch);
      for (const Value output : conditional.outputs()) {
        Node& result = *branch->results()[output.index];
        if (!is_stand_in(*result.input(0).node)) join(result, 0, output);
      }
    }
    take(conditional, 0, LayoutPool::replicated());
  }

  void visit_op(Node& node) {
    const Rule& rule = facts_.rule(node);
    const bool is_fixed = rule.takes_any_layout || facts_.is_folded(node);
    OpSplit& split = is_fixed || facts_.runs_once(node) ? sharded_.split_op(node) : choose(node);
    if (rule.handler == "relayout_like") {
      split.layouts = {split.layouts[2], nullptr, split.layouts[2]};
    } else if (!is_fixed && split.assignment == nullptr && !is_routed(sharded_, node)) {
      note_if_replicated(node);
    }
    if (node.is(kFullToShardOp)) split.layouts[0] = pool_.intern(layouts_.of(node.input(0)));
    for (int i = 0; i < node.num_inputs(); ++i) {
      if (split.layouts[i] != nullptr) reshard(node.input(i), split.layouts[i]);
    }
    for (int r = 0; r < node.num_outputs(); ++r) {
      const Value result = node.output(r);
      const Layout*& layout = split.layouts[node.num_inputs() + r];
      // Each device can read any part of a checkpoint.
      if (rule.handler == "restore" && facts_.of(result).has_static_shape())
        layout = pool_.intern(layouts_.of(result).plain());
      if (node.is(kShardToFullOp)) layout = tiling_after(node);
      sharded_.define(result, layout);
      if (node.has_attr(kMarkAttr) && layouts_.is_given(result))
        bind(result, pool_.intern(layouts_.of(result)));
      if (layouts_.is_along_sequence(result)) scatter_if_shared(result);
    }
  }

  // Else one of the users might have all of it summed, and the others only their shards.
  void scatter_if_shared(Value result) {
    if ((sharded_.layout_of(result)->partial_axes() & layouts_.sequence_axes().mask()) != 0 &&
        sole_user(result) == nullptr)
      bind(result, sharded_.with_own_units(result, layouts_.of(result)));
  }

  const Layout* tiling_after(const Node& bound) {
    Node* mark = bound.uses().empty() ? nullptr : bound.uses()[0].user;
    const bool is_marked = mark != nullptr && mark->has_attr(kMarkAttr) && mark->num_outputs() == 1;
    return is_marked ? pool_.intern(layouts_.of(mark->output())) : LayoutPool::replicated();
  }

  OpSplit& choose(Node& node) {
    const Rule& rule = facts_.rule(node);
    tensors_.clear();
    bool all_replicated = true;
    for (int t = 0; t < std::ssize(rule.tensors); ++t) {
      const Value value = tensor_of(node, t);
      const bool is_handle = facts_.of(value).is_handle();
      const Layout& has = is_handle ? layouts_.of(value) : layout_to_go_by(node, t);
      tensors_.push_back(
          {&facts_.laid_out_sizes(value), &has, element_bytes(value.type()), is_handle});
      all_replicated &= has.is_replicated();
    }
    if (!layouts_.sequence_axes().empty()) join_sequences(node);
    const GivenLayouts::Op* given = layouts_.given_op(node);
    if (all_replicated && given == nullptr) return sharded_.split_op(node);
    if (!rule.handler.empty() && split_as_route(sharded_, node, tensors_))
      return sharded_.split_of(node);
    const Choices::Choice& cheapest =
        choices_.choose(rule, tensors_, node.num_inputs(), /*must_agree=*/false);
    if (given != nullptr &&
        !std::ranges::equal(given->axes, *cheapest.assignment, {}, &Split::axes, &Split::axes)) {
      const AssignmentChooser chooser(rule, tensors_, node.num_inputs(), sharded_.mesh,
                                      facts_.symbols());
      sharded_.split_op(node, chooser.fitted(given->axes));
      sharded_.forced_ops.push_back(&node);
    } else {
      sharded_.split_op(node, *cheapest.assignment, cheapest.layouts);
    }
    if (rule.handler == "random") draw_initial_value_by_rows(node);
    if (rule.linearity != Linearity::kNone) delay_sums(node);
    take_sole_terms(sharded_, node);
    return sharded_.split_of(node);
  }

  // An op that tensor parallelism splits takes whole sequences, as it would if none were split.
  void join_sequences(Node& node) {
    const uint32_t axes = layouts_.sequence_axes().mask();
    // Terms are added up on each device first, and scattered once.
    const auto is_term = [&](Value input) {
      return (sharded_.layout_of(input)->partial_axes() & axes) != 0;
    };
    bool is_tensor_parallel = adds_up_terms(node) && std::ranges::all_of(node.inputs(), is_term);
    for (int t = 0; t < std::ssize(tensors_); ++t) {
      is_tensor_parallel |= !layouts_.is_along_sequence(tensor_of(node, t)) &&
                            (tensors_[t].layout->split_axes() & axes) != 0;
    }
    for (int t = 0; t < std::ssize(tensors_) && is_tensor_parallel; ++t) {
      if (!layouts_.is_along_sequence(tensor_of(node, t))) continue;
      Layout whole = *tensors_[t].layout;
      for (const auto& [d, split] : tensors_[t].layout->cuts()) {
        if (split.axes.mask() == axes) whole.set(d, {});
      }
      tensors_[t].layout = pool_.intern(whole);
    }
  }

  // At the border of a sharded update, the two sides see different layouts: the update takes a
  // gradient in shards, and the work on the batch takes a weight as it was before.
  const Layout& layout_to_go_by(Node& node, int tensor) const {
    const bool is_operand = tensor < node.num_inputs();
    const Value value = tensor_of(node, tensor);
    const Layout& usual = is_operand ? *sharded_.layout_of(value) : layouts_.of(value);
    const Layout* plain = layouts_.before_update(value);
    if (plain == nullptr || is_table_of(facts_.rule(node), tensor, is_operand)) return usual;
    if (layouts_.is_in_update(node) && !adds_up_terms(node)) return layouts_.of(value);
    return (usual.split_axes() & layouts_.update_axes().mask()) != 0 ? *plain : usual;
  }

  // Terms of a gradient are best added up on each device first, and scattered once.
  bool adds_up_terms(const Node& node) const {
    const auto is_term = [&](Value input) { return sharded_.layout_of(input)->is_partial(); };
    return facts_.rule(node).linearity == Linearity::kSum &&
           std::ranges::count_if(node.inputs(), is_term) > 1;
  }

  // Short pieces of rows are not drawn one by one. Rather than draw all of a variable that is split
  // so, each device draws some rows, and they trade parts.
  void draw_initial_value_by_rows(Node& draw) {
    constexpr double kLargestDrawnWhole = 1 << 20;
    const Facts& result = facts_.of(draw.output());
    if (entry_->key != "init" || draw.graph().function() != entry_->function ||
        sharded_.split_of(draw).assignment != nullptr || !result.has_static_shape() ||
        facts_.total_bytes(draw.output()) <= kLargestDrawnWhole)
      return;
    const Rule& rule = facts_.rule(draw);
    Assignment rows(rule.factors.size());
    if (rule.dimension_of(draw.num_inputs(), 0) >= 0)
      rows[0] = {AxisList::of_mask(layouts_.of(draw.output()).split_axes())};
    sharded_.split_op(draw, rows);
  }

  // A value that a loop only adds to, by `sum`, can stay partial until the loop has ended.
  bool is_accumulator(Value value, Node& sum) const {
    Function& region = *sum.graph().function();
    if (&region == entry_->function || !is_function_arg(*value.node) || facts_.outer_value(value))
      return false;
    return sole_user(value) == &sum &&
           sole_user(sum.output()) == region.results()[place_in(region.args(), *value.node)];
  }

  // A sum that is still to be made can wait through a linear op, and there join other such sums.
  void delay_sums(Node& node) {
    const int candidates = facts_.rule(node).linearity == Linearity::kSum ? node.num_inputs() : 1;
    uint32_t axes = 0;
    int terms = 0;
    Value accumulator;
    for (int i = 0; i < candidates; ++i) {
      const Value operand = node.input(i);
      const Layout& has = *sharded_.layout_of(operand);
      if (has.reduction() == Reduction::kAdd && (axes == 0 || axes == has.partial_axes()) &&
          has.cuts() == sharded_.split_of(node).layouts[i]->cuts() &&
          !facts_.outer_value(operand) && sole_user(operand) != nullptr) {
        axes = has.partial_axes();
        ++terms;
      } else if (candidates > 1 && (i == 0 || !node.is("Sub")) && is_accumulator(operand, node)) {
        accumulator = operand;
      }
    }
    const bool accumulates =
        accumulator && (sharded_.layout_of(accumulator)->split_axes() & axes) == 0;
    if (axes == 0 || terms + (accumulates ? 1 : 0) < std::min(candidates, 2) ||
        !sharded_.keep_partial(node, axes) || !accumulates)
      return;
    Layout carried = *sharded_.layout_of(accumulator);
    carried.set_partial(axes, Reduction::kAdd);
    sharded_.define(accumulator, pool_.intern(carried));
  }

  void note_if_replicated(Node& node) {
    const bool runs_once = facts_.runs_once(node);
    // A sharded update ends by gathering a weight's change.
    const bool ends_update = node.num_outputs() == 0 && !runs_once && layouts_.is_in_update(node);
    if (ends_update || is_manual(node) || bounds_manual_region(node) ||
        layouts_.given_op(node) != nullptr)
      return;
    ReplicatedOp whole{node.origin(), node.op(), {}, 0, &node};
    for (int i = 0; i < node.num_inputs(); ++i) {
      const Layout& has = *sharded_.layout_of(node.input(i));
      if (has.cuts().empty()) continue;
      whole.gathered_bytes += facts_.total_bytes(node.input(i));
      if (!whole.reason.empty()) continue;
      whole.operand = i;
      whole.reason =
          fmt::format("it cannot split dimension {} of input {}", has.cuts()[0].dimension, i);
    }
    if (whole.gathered_bytes <= 0) return;
    if (!facts_.rule(node).why_replicated.empty()) whole.reason = facts_.rule(node).why_replicated;
    if (runs_once) whole.reason = "it runs once, on the first device";
    sharded_.replicated_ops.push_back(std::move(whole));
  }

  const Layouts& layouts_;
  ShardedProgram& sharded_;
  ProgramFacts& facts_;
  LayoutPool& pool_;
  Choices choices_ = {sharded_.mesh, facts_.symbols(), pool_};
  const Entry* entry_ = nullptr;
  std::vector<LaidOutTensor> tensors_;
};

}  // namespace

ShardedProgram insert_reshards(const Layouts& layouts, const std::vector<int>& entries) {
  const Program& program = layouts.facts().program();
  ShardedProgram sharded(layouts.facts(), layouts.mesh(),
                         entries.empty() ? program.entries : entries_numbered(program, entries));
  for (int c = 0; c < std::ssize(sharded.containers); ++c)
    sharded.containers[c] = sharded.pool->intern(layouts.of_variable(c));
  ReshardInserter inserter(layouts, sharded);
  for (const Entry& entry : sharded.entries) inserter.run(entry);
  return sharded;
}

}  // namespace graphshard
