#include "sharding/text.h"

#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "sharding/experts.h"
#include "sharding/program_text.h"
#include "sharding/training_state.h"

namespace graphshard {
namespace {

Node& header_of(Module& module) {
  const std::vector<Node*> top = module.graph().nodes();
  if (top.empty() || !top[0]->is(kGlobalProgramOp))
    fail("the pass takes a global program, such as `shard --dump-dir` writes before `partition`");
  return *top[0];
}

}  // namespace

GlobalText::GlobalText(Module& module)
    : header_(header_of(module)),
      program_(read_header(module)),
      mesh_(Mesh::parse_with_time(header_.attr("mesh").string())),
      variables_(module.graph().nodes()) {
  variables_.erase(variables_.begin());
  for (const Entry& entry : program_.entries) take_out_reshards(*entry.function);
  facts_.emplace(program_);
}

void GlobalText::take_out_reshards(Function& function) {
  for (Node* node : topological_order(function.body())) {
    if (node->signature() == nullptr && !is_function_result(*node))
      fail_at(*node, "its op is unknown");
    if (!node->is(kReshardOp)) continue;
    if (!node->controls().empty() || std::ranges::any_of(node->uses(), &Use::is_control))
      fail_at(*node, "a reshard has no control edges");
    reshards_.push_back({node, node->input(0), operand_reshards_[{node, 0}]});
    for (const Use use : node->uses()) operand_reshards_[{use.user, use.input}] = node;
    function.body().replace_uses(node->output(), node->input(0));
    function.body().remove(node);
  }
  remove_unused(function);
  for (const Node* node : function.body().nodes()) {
    for (Function* region : regions_of(*node)) take_out_reshards(*region);
  }
}

std::optional<Layout> GlobalText::stated(Value value, std::string_view key) {
  const std::vector<std::string_view> texts = value.node->attr(key).strings();
  if (value.index >= std::ssize(texts) || texts[value.index].empty()) return std::nullopt;
  const Facts& known = facts().of(value);
  const bool stays_whole = known.is_handle() && known.container >= std::ssize(variables_) &&
                           facts().containers().stays_whole(known.container);
  return read_layout(*value.node, texts[value.index],
                     stays_whole ? Dims() : facts().laid_out_sizes(value), mesh_, &facts());
}

std::optional<Layout> GlobalText::stated(int variable, std::string_view key) {
  const Node& node = *variables_[variable];
  if (!node.has_attr(key)) return std::nullopt;
  const bool stays_whole =
      program_.variables[variable].is_opaque || !facts().element(variable).has_static_shape();
  return read_layout(node, node.attr(key).string(),
                     stays_whole ? Dims() : facts().element(variable).dims, mesh_)
      .without_partial();
}

Assignment GlobalText::stated_split(const Node& node, std::string_view key) {
  Dims sizes;
  for (const Factor& factor : facts().rule(node).factors) sizes.push_back(factor.size);
  Assignment assignment(sizes.size());
  const Layout factors = read_layout(node, node.attr(key).string(), sizes, mesh_, &facts());
  for (const auto& [factor, split] : factors.cuts()) assignment[factor] = split;
  return assignment;
}

GivenLayouts GlobalText::given() {
  GivenLayouts given{.tensors = {}, .variables = {}, .batch_axis = batch_axis_of(mesh_)};
  for (int v = 0; v < std::ssize(variables_); ++v) {
    if (const auto layout = stated(v, "given")) given.variables.push_back({v, *layout, {}});
  }
  facts().walk_nodes(program_.entries, [&](Node& node, Node* /*owner*/) {
    for (const Value result : node.outputs()) {
      if (const auto layout = stated(result, kGivenAttr))
        given.tensors.push_back({result, layout->without_partial(), {}});
    }
    if (node.has_attr(kGivenSplitAttr))
      given.ops.push_back({&node, stated_split(node, kGivenSplitAttr), {}});
  });
  const std::string_view state = header_.attr("shard").string();
  if (!state.empty() && state != "update" && state != "weights")
    fail_at(header_, "`shard` is \"update\" or \"weights\", not \"{}\"", state);
  return with_sharded_state(facts(), mesh_, std::move(given),
                            {state.empty()       ? StateSharding::kNone
                             : state == "update" ? StateSharding::kUpdate
                                                 : StateSharding::kWeights});
}

Layouts GlobalText::layouts() {
  if (header_.has_attr("sharded")) fail("the program has its reshards already");
  Layouts layouts(facts(), mesh_, {});
  for (const int64_t axis : header_.attr("update_axes").integers()) {
    if (axis < 0 || axis >= std::ssize(mesh_.axes()))
      fail_at(header_, "the mesh has no axis {}", axis);
    layouts.update_axes_ = AxisList::of_mask(layouts.update_axes_.mask() | 1U << axis);
    layouts.parts_.resize(facts().num_values());
  }
  const auto intern = [&](const Layout& layout) {
    return layouts.pool_->intern(layout.without_partial());
  };
  layouts.plain_layouts_.resize(layouts.num_slots());
  facts().walk_nodes(program_.entries, [&](Node& node, Node* /*owner*/) {
    for (const Value result : node.outputs()) {
      const uint32_t slot = layouts.slot_of(result);
      if (const auto layout = stated(result, kLayoutsAttr))
        layouts.slots_[slot].layout = intern(*layout);
      if (const auto layout = stated(result, kBeforeUpdateAttr))
        layouts.plain_layouts_[slot] = intern(*layout);
      layouts.slots_[slot].is_given |= stated(result, kGivenAttr).has_value();
      if (node.has_attr(kInUpdateAttr) && !layouts.parts_.empty())
        layouts.parts_[facts().number(result)] = ShardedUpdate::Part::kUpdate;
    }
    if (node.has_attr(kGivenSplitAttr))
      layouts.ops_[&node] = {&node, stated_split(node, kGivenSplitAttr), {}};
  });
  for (int v = 0; v < std::ssize(variables_); ++v)
    layouts.slots_[v].layout = intern(stated(v, "layout").value_or(Layout()));
  return layouts;
}

// The layout in which `value` leaves a _Reshard, or without one its own node.
const Layout* GlobalText::layout_after(const Node* reshard, Value value,
                                       const ShardedProgram& sharded) {
  if (reshard == nullptr) return sharded.own_layout(value);
  const Layout layout = read_layout(*reshard, reshard->attr("layout").string(),
                                    facts().of(value).dims, mesh_, &facts());
  if (layout.is_partial() && layout.reduction() != Reduction::kAdd)
    fail_at(*reshard, "a reshard can only make terms of a sum");
  return sharded.pool->intern(layout);
}

ShardedProgram GlobalText::sharded() {
  const std::vector<Function*> decided = functions_in_attr(header_, "sharded");
  const std::vector<Entry> entries = filtered(program_.entries, [&](const Entry& entry) {
    return !header_.has_attr("sharded") || is_one_of(entry.function, decided);
  });
  ShardedProgram sharded(facts(), mesh_, entries);
  facts().walk_nodes(program_.entries, [&](Node& node, Node* /*owner*/) {
    for (const Value result : node.outputs()) {
      const Layout* layout = sharded.pool->intern(stated(result, kLayoutsAttr).value_or(Layout()));
      if (!facts().outer_value(result)) sharded.define(result, layout);
      if (facts().of(result).is_handle() && !layout->is_replicated())
        sharded.containers[facts().containers().root(facts().of(result).container)] =
            sharded.pool->intern(layout->without_partial());
    }
  });
  for (int v = 0; v < std::ssize(variables_); ++v)
    sharded.containers[v] = sharded.pool->intern(stated(v, "layout").value_or(Layout()));
  for (const auto& [node, value, source] : reshards_) {
    if (value.node->is_removed()) continue;
    const auto outside = [&, value = value](const Node* reshard) {
      const Layout* layout = layout_after(reshard, value, sharded);
      return reshard != nullptr && facts().outer_value(value)
                 ? sharded.with_own_units(value, *layout)
                 : layout;
    };
    sharded.add_form(value, {outside(node), outside(source), node->attr("is_bucketed").boolean()});
    if (node->attr("is_given").boolean()) sharded.put_first(value, outside(node));
  }
  facts().walk_nodes(entries, [&](Node& node, Node* owner) { read_split(node, owner, sharded); });
  return sharded;
}

// Works out which layouts the node's split takes and gives, and holds the stated ones against them.
void GlobalText::read_split(Node& node, Node* owner, ShardedProgram& sharded) {
  const int inputs = node.num_inputs();
  std::vector<const Layout*> layouts;
  for (int i = 0; i < inputs; ++i)
    layouts.push_back(layout_after(operand_reshards_[{&node, i}], node.input(i), sharded));
  for (const Value result : node.outputs()) layouts.push_back(sharded.own_layout(result));

  auto& needed = sharded.split_op(node, stated_split(node, kSplitAttr)).layouts;
  const auto joining = [&](int operand, Value output) {
    return sharded.joining_layout(node.input(operand), *sharded.own_layout(output));
  };
  Function& region = *node.graph().function();
  if (has_regions(node)) {
    for (int i = 0; i < inputs; ++i) {
      if (i > 0 || node.is(kLoopOp))
        needed[i] = i < num_carried(node) ? joining(i, node.output(i)) : nullptr;
    }
    std::copy(layouts.begin() + inputs, layouts.end(), needed.begin() + inputs);
  } else if (owner != nullptr && is_function_arg(node)) {
    const int index = place_in(region.args(), node);
    needed[0] = index < num_carried(*owner) ? sharded.own_layout(owner->output(index)) : layouts[0];
  } else if (owner != nullptr && is_function_result(node) && inputs == 1) {
    const bool is_unread = is_stand_in(*node.input(0).node) && !owner->is(kLoopOp);
    needed[0] = is_unread ? nullptr : joining(0, owner->output(place_in(region.results(), node)));
  } else if (bounds_manual_region(node)) {
    const int full = node.is(kFullToShardOp) ? 0 : 1;
    needed[full] = sharded.pool->intern(layouts[full]->without_partial());
  } else if (facts().rule(node).handler == "restore") {
    for (int t = inputs; t < std::ssize(layouts); ++t) {
      if (facts().of(tensor_of(node, t)).has_static_shape())
        needed[t] = sharded.pool->intern(layouts[t]->without_partial());
    }
  } else if (facts().rule(node).handler == "relayout_like") {
    needed = {needed[2], nullptr, needed[2]};
  } else {
    std::vector<LaidOutTensor> have;
    for (int t = 0; t < std::ssize(layouts); ++t)
      have.push_back({&facts().laid_out_sizes(tensor_of(node, t)), layouts[t], 0});
    if (node.has_attr(kSplitAttr) || !split_as_route(sharded, node, have)) {
      if (inputs > 0 && layouts[0]->reduction() == Reduction::kAdd)
        sharded.keep_partial(node, layouts[0]->partial_axes());
      take_sole_terms(sharded, node);
    }
  }

  for (int t = 0; t < std::ssize(layouts); ++t) {
    const Value tensor = tensor_of(node, t);
    const Layout* wanted = needed[t] != nullptr ? needed[t] : sharded.own_layout(tensor);
    if (wanted == layouts[t] || facts().of(tensor).is_handle()) continue;
    fail_at(node, "its {} {} has the layout '{}', where '{}' is needed; has `insert-reshards` run?",
            t < inputs ? "operand" : "result", t < inputs ? t : t - inputs,
            spell_layout(*layouts[t], mesh_, facts().symbols()),
            spell_layout(*wanted, mesh_, facts().symbols()));
  }
}

}  // namespace graphshard
