#include "spmd/node_lowering.h"

#include "ir/call_graph.h"
#include "ops/description.h"
#include "spmd/lowerings.h"
#include "spmd/spread_update.h"

namespace graphshard {
namespace {

bool is_awaited(const Node& node) {
  return std::any_of(node.uses().begin(), node.uses().end(),
                     [](Use use) { return use.is_control(); });
}

bool asks_only_for_sizes(const Node& user) {
  return user.is("Shape") || user.is("ShapeN") || user.is("Size") || user.is("Rank");
}

// Its one use that needs its elements; null if there are several.
const Node* sole_user(Value value) {
  const Node* found = nullptr;
  for (const Use use : value.node->uses()) {
    if (use.is_control() || use.user->input(use.input) != value || asks_only_for_sizes(*use.user))
      continue;
    if (found != nullptr) return nullptr;
    found = use.user;
  }
  return found;
}

// A value that a loop only adds to, by `sum`, can stay partial until the loop has ended.
bool is_accumulator(LocalRegion& region, Value value, Node& sum) {
  if (region.is_entry() || !is_function_arg(*value.node) || region.comes_from_outside(value))
    return false;
  const std::vector<Node*>& args = region.global().args();
  const auto index = std::find(args.begin(), args.end(), value.node) - args.begin();
  return sole_user(value) == &sum && sole_user(sum.output()) == region.global().results()[index];
}

// Gradients are full of these, and Grappler does not look into segments.
bool changes_nothing(const NodeLowering& n) {
  if (!n.node().is("Reshape")) return false;
  const int result = n.result_tensor();
  const StaticShape shape = n.facts(0).static_shape();
  return shape.is_fully_known() && shape == n.facts(result).static_shape() &&
         n.layout(0) == n.layout(result);
}

}  // namespace

void drop_stale_attrs(Node& copy) {
  for (size_t i = copy.attrs().size(); i-- > 0;) {
    const std::string_view key = copy.attrs()[i].key;
    if (key.starts_with('_') && key != "_kernel" && key != kVariableAttr) copy.remove_attr(key);
  }
  copy.set_device("");
  copy.forget_source();
}

NodeLowering::NodeLowering(LocalRegion& region, Node& node)
    : region_(region),
      node_(node),
      rule_(region.partitioning().facts.rule(node)),
      earlier_effects_(region.effects_before(node)),
      runs_once_(region.partitioning().facts.runs_once(node)) {
  for (int t = 0; t < std::ssize(rule_.tensors); ++t) {
    sizes_.push_back(region.partitioning().facts.laid_out_sizes(value_of(t)));
  }
  layouts_.resize(rule_.tensors.size());
  assignment_.resize(rule_.factors.size());
}

Value NodeLowering::value_of(int tensor) const {
  return tensor < node_.num_inputs() ? node_.input(tensor)
                                     : node_.output(tensor - node_.num_inputs());
}

const Facts& NodeLowering::facts(int tensor) const {
  return region_.partitioning().facts.of(value_of(tensor));
}

Size NodeLowering::begin(int tensor, int dimension) const {
  return builder().begin(sizes_[tensor][dimension], split(tensor, dimension));
}

Size NodeLowering::extent(int tensor, int dimension) const {
  return builder().extent(sizes_[tensor][dimension], split(tensor, dimension));
}

double NodeLowering::bytes(int tensor) const {
  return shard_bytes(sizes_[tensor], value_of(tensor).type(), layouts_[tensor], mesh(),
                     region_.partitioning().facts.symbols());
}

double NodeLowering::bytes_across(int tensor, int dimension) const {
  const double length = region_.partitioning().facts.symbols().estimate(sizes_[tensor][dimension]);
  return bytes(tensor) * mesh().num_shards(split(tensor, dimension).axes) / std::max(length, 1.0);
}

int NodeLowering::dimension_in(int operand, int tensor) const {
  const auto index = static_cast<int>(facts(operand).contents[0].scale);
  return index < 0 ? index + rank(tensor) : index;
}

void NodeLowering::run() {
  builder().work_for(node_);
  if (fold_to_constants()) return;
  const bool has_code = !rule_.lowering.empty();
  if (!rule_.takes_any_layout) {
    if (!runs_once_) choose();
    note_if_whole();
    prepare_operands();
  }
  if (!runs_once_ && changes_nothing(*this)) {
    results = {operands[0]};
  } else if (has_code && (rule_.always_lowers || needs_code())) {
    find_lowering(rule_.lowering)(*this);
  } else if (const OpRow* row = runs_once_ ? find_op_row(node_.op()) : nullptr;
             row != nullptr && draws(row->effect)) {
    draw_once(*this);
  } else {
    run_kernel();
  }
  // Code may answer for a stateful op without running any, yet others are ordered through it.
  if (!is_in_order_ && is_awaited(node_)) in_order(builder().after({}));
  for (const auto& [operand, scratch] : staged_variables_) unstage_variable(operand, scratch);
  define_results();
}

bool NodeLowering::fold_to_constants() {
  if (node_.num_outputs() == 0 || !facts(result_tensor()).has_contents || node_.is("Const") ||
      node_.is_stateful() || node_.has_attr(kMarkAttr)) {
    return false;
  }
  std::vector<std::string> tensors;
  for (int t = result_tensor(); t < std::ssize(sizes_); ++t) {
    const std::optional<std::vector<int64_t>> values = facts(t).constant();
    const StaticShape shape = facts(t).static_shape();
    if (!values || !shape.dims) return false;
    tensors.push_back(encode_integers(value_of(t).type(), *shape.dims, *values));
  }
  for (int r = 0; r < node_.num_outputs(); ++r)
    region_.define(node_.output(r), {builder().constant(tensors[r]), {}});
  return true;
}

void NodeLowering::choose() {
  const Partitioning& all = region_.partitioning();
  absl::InlinedVector<LaidOutTensor, 4> tensors;
  bool all_whole = true;
  for (int t = 0; t < std::ssize(sizes_); ++t) {
    const Value value = value_of(t);
    const bool is_handle = facts(t).is_handle();
    const Layout& layout = is_handle ? all.layouts.of(value) : layout_to_go_by(region_, node_, t);
    tensors.push_back({&sizes_[t], &layout, element_bytes(value.type()), is_handle});
    all_whole &= layout.is_whole();
  }
  const GivenLayouts::Op* given = all.layouts.given_op(node_);
  if (all_whole && given == nullptr) return;
  const AssignmentChooser chooser(rule_, tensors, node_.num_inputs(), mesh(), all.facts.symbols());
  assignment_ = chooser.cheapest();
  if (given != nullptr && !std::equal(assignment_.begin(), assignment_.end(), given->axes.begin(),
                                      [](Split a, Split b) { return a.axes == b.axes; })) {
    assignment_ = chooser.fitted(given->axes);
    all.local.overruled.push_back(&node_);
  }
  // What a handle holds cannot be padded.
  for (const int handle : rule_.handles) {
    for (const int8_t factor : rule_.tensors[handle]) {
      if (factor != kWhole && is_padded(factor)) assignment_[factor] = {};
    }
  }
  for (int t = 0; t < std::ssize(sizes_); ++t) {
    const bool is_untouched = tensors[t].is_fixed && !rule_.holds_elements(t);
    layouts_[t] = is_untouched ? *tensors[t].layout : chooser.layout_of(t, assignment_);
  }
  if (rule_.linearity != Linearity::kNone && !needs_code()) keep_partial_operands();
}

// A sum that is still to be made can wait through a linear op, and there join other such sums.
void NodeLowering::keep_partial_operands() {
  const int candidates = rule_.linearity == Linearity::kSum ? node_.num_inputs() : 1;
  uint32_t split_axes = 0;
  for (const Split& split : assignment_) split_axes |= split.axes.mask();
  uint32_t axes = 0;
  int partial = 0;
  Value accumulator;
  for (int i = 0; i < candidates; ++i) {
    const Value operand = node_.input(i);
    const Layout& layout = region_.layout_of(operand);
    if (layout.reduction() == Reduction::kAdd && (axes == 0 || axes == layout.partial_axes()) &&
        layout.cuts() == layouts_[i].cuts() && !region_.comes_from_outside(operand) &&
        sole_user(operand) != nullptr) {
      axes = layout.partial_axes();
      ++partial;
    } else if (candidates > 1 && (i == 0 || !node_.is("Sub")) &&
               is_accumulator(region_, operand, node_)) {
      accumulator = operand;
    }
  }
  if (axes == 0 || (axes & split_axes) != 0 || node_.has_attr(kMarkAttr)) return;
  if (accumulator && (region_.layout_of(accumulator).split_axes() & axes) == 0) {
    Layout carried = region_.layout_of(accumulator);
    const Value local = region_.get_as_is(accumulator);
    carried.set_partial(axes, Reduction::kAdd);
    region_.partitioning().shards[region_.partitioning().facts.number(accumulator)] = {
        {local, carried}};
    ++partial;
  }
  if (partial < std::min(candidates, 2)) return;
  for (int i = 0; i < candidates; ++i) layouts_[i].set_partial(axes, Reduction::kAdd);
  Layout& result = layouts_[result_tensor()];
  result.set_partial(result.partial_axes() | axes, Reduction::kAdd);
}

bool NodeLowering::needs_code() const {
  for (size_t factor = 0; factor < assignment_.size(); ++factor) {
    if (rule_.factors[factor].needs_code && !assignment_[factor].is_whole()) return true;
  }
  return false;
}

bool NodeLowering::is_padded(int factor) const {
  return factor != kWhole &&
         builder().may_be_shorter(rule_.factors[factor].size, assignment_[factor],
                                  rule_.factors[factor].least);
}

void NodeLowering::note_if_whole() {
  if (std::any_of(assignment_.begin(), assignment_.end(), [](Split s) { return !s.is_whole(); }))
    return;
  if (region_.partitioning().layouts.given_op(node_) != nullptr) return;
  // Gathering a weight's change is how a spread update ends.
  if (node_.num_outputs() == 0 && !runs_once_ && region_.partitioning().layouts.is_in_update(node_))
    return;
  WholeOp whole{node_.origin(), node_.op(), std::string(rule_.why_whole), 0};
  for (int i = 0; i < node_.num_inputs(); ++i) {
    const Value operand = node_.input(i);
    if (facts(i).is_handle() || region_.layout_of(operand).cuts().empty()) continue;
    whole.gathered_bytes += bytes(i);
    if (!whole.reason.empty()) continue;
    whole.reason = fmt::format("it needs dimension {} of input {} whole",
                               region_.layout_of(operand).cuts()[0].dimension, i);
  }
  if (runs_once_) whole.reason = "it runs once, on the first device";
  if (whole.gathered_bytes > 0) region_.partitioning().local.whole_ops.push_back(std::move(whole));
}

std::vector<Size> NodeLowering::elements(int operand) {
  const Facts& known = facts(operand);
  const int64_t count = known.static_shape().num_elements();
  expect(count >= 0, "an operand of known size");
  std::vector<Size> found;
  Value flat;
  for (int position = 0; position < count; ++position) {
    if (known.has_contents && known.contents[position].is_static()) {
      found.emplace_back(known.contents[position].scale);
      continue;
    }
    if (!flat) flat = region_.get_whole(node_.input(operand));
    if (known.rank() != 1 && flat == region_.get_whole(node_.input(operand))) {
      flat = builder().op("Reshape", {flat, builder().integers({-1})});
    }
    found.push_back(builder().element(flat, position));
  }
  return found;
}

void NodeLowering::set_elements(int operand, const std::vector<Size>& elements) {
  LocalBuilder& b = builder();
  const DataType type = node_.input(operand).type();
  const int rank = facts(operand).rank();
  operands[operand] = rank == 0 ? b.scalar(elements[0], type) : b.vector(elements, type);
  if (rank > 1) {
    operands[operand] =
        b.op("Reshape", {operands[operand], b.integers({facts(operand).dims[0].scale, -1})});
  }
}

std::vector<Size> NodeLowering::local_shape(const ShapeOperand& shape, const Layout* held) {
  LocalBuilder& b = builder();
  std::vector<Size> local = elements(shape.operand);
  for (int position = 0; position < std::ssize(local); ++position) {
    if (shape.is_hint) {
      const Split split =
          held != nullptr ? held->at(position)
          : position >= std::ssize(shape.elements) || shape.elements[position].factor == kWhole
              ? Split()
              : assignment_[shape.elements[position].factor];
      Size& size = local[position];
      if (split.is_whole() || (size.is_static() && size.number < 0)) continue;
      size = size.is_static() ? b.extent(size.number, split)
                              : b.select(b.op("Less", {size.value, b.scalar(0)}), size,
                                         b.extent_of(size, split));
      continue;
    }
    const ShapeOperand::Element& element = shape.elements[position];
    if (element.factor == kWhole || assignment_[element.factor].is_whole()) {
      // With -1 in it, the shape of an empty shard would be ambiguous.
      if (!element.size.is_unknown()) local[position] = b.global_size(element.size);
      continue;
    }
    const Factor& factor = rule_.factors[element.factor];
    Size length =
        b.extent(factor.resizes ? element.size : factor.size, assignment_[element.factor]);
    if (is_padded(element.factor)) length = b.maximum(length, factor.least);
    local[position] = b.multiply(length, b.global_size(element.minor));
  }
  return local;
}

// A size that first appears in a result follows from a shape operand, or from broadcasting.
void NodeLowering::define_new_sizes() {
  LocalBuilder& b = builder();
  for (const ShapeOperand& shape : rule_.shape_operands) {
    for (int position = 0; position < std::ssize(shape.elements) && !shape.is_hint; ++position) {
      const ShapeOperand::Element& element = shape.elements[position];
      if (element.factor == kWhole || !element.size.is_unknown()) continue;
      region_.define_size(rule_.factors[element.factor].size, elements(shape.operand)[position]);
    }
  }
  const Symbols& symbols = region_.partitioning().facts.symbols();
  for (int factor = 0; factor < std::ssize(assignment_); ++factor) {
    const std::optional<uint32_t> symbol = symbols.sole_symbol(rule_.factors[factor].size);
    if (!symbol || symbols.at(*symbol).tensor.node != &node_ || symbols.at(*symbol).covers.empty())
      continue;
    Size size = 1;
    for (int i = 0; i < node_.num_inputs(); ++i) {
      if (const int d = rule_.dimension_of(i, factor); d >= 0) {
        const Size own = b.global_size(sizes_[i][d]);
        size = size.is(1) ? own : b.select(b.equal(size, 1), own, size);
      }
    }
    region_.define_size(rule_.factors[factor].size, size);
  }
}

// If the operand turns out to be 1 long and the result is not, all need the first shard's one row.
void NodeLowering::stretch(int operand, int dimension) {
  LocalBuilder& b = builder();
  const int factor = rule_.factor_of(operand, dimension);
  const Dim own = sizes_[operand][dimension];
  if (factor == kWhole || assignment_[factor].is_whole() || own == rule_.factors[factor].size)
    return;
  const Value result_size = b.scalar(b.global_size(rule_.factors[factor].size));
  const Value is_one = b.op(
      "LogicalAnd", {b.equal(b.global_size(own), 1), b.op("NotEqual", {result_size, b.scalar(1)})});
  const Value tensor = operands[operand];
  const auto rows_if = [&](int64_t if_one, int64_t otherwise) {
    return b.slice(tensor, rank(operand), dimension, 0, b.select(is_one, if_one, otherwise));
  };
  const Value row = b.all_gather(rows_if(-1, 0), assignment_[factor].axes, dimension, 0);
  // An empty shard of the result must get no row.
  const Size length = b.extent(rule_.factors[factor].size, assignment_[factor]);
  const Value needed =
      b.slice(row, rank(operand), dimension, 0, b.select(is_one, b.minimum(length, 1), 0));
  operands[operand] = b.concat({needed, rows_if(0, -1)}, dimension);
}

void NodeLowering::prepare_operands() {
  LocalBuilder& b = builder();
  for (int i = 0; i < node_.num_inputs(); ++i) {
    const bool is_handle = facts(i).is_handle();
    const bool misfits = is_handle && !runs_once_ &&
                         layouts_[i] != region_.partitioning().layouts.of(node_.input(i));
    operands.push_back(misfits && rule_.holds_elements(i)
                           ? stage_variable(i)
                           : region_.get(node_.input(i), layouts_[i]));
  }
  if (std::all_of(assignment_.begin(), assignment_.end(), [](Split s) { return s.is_whole(); }))
    return;
  define_new_sizes();
  for (const DimDetail& detail : rule_.details) {
    if (detail.may_broadcast) stretch(detail.tensor, detail.dimension);
  }
  for (int factor = 0; factor < std::ssize(assignment_); ++factor) {
    if (!is_padded(factor)) continue;
    const Size length = b.extent(rule_.factors[factor].size, assignment_[factor]);
    const Size lacking = b.maximum(b.subtract(rule_.factors[factor].least, length), 0);
    for (int i = 0; i < node_.num_inputs(); ++i) {
      const int d = rule_.dimension_of(i, factor);
      if (d < 0) continue;
      operands[i] = b.pad(operands[i], rank(i), d, 0,
                          b.multiply(lacking, b.global_size(rule_.detail(i, d).minor)));
    }
  }
  for (const ShapeOperand& shape : rule_.shape_operands) {
    if (facts(shape.operand).static_shape().is_fully_known())
      set_elements(shape.operand, local_shape(shape));
  }
}

// An op that cannot work on a variable as it is laid out gets a copy in a layout that suits it.
Value NodeLowering::stage_variable(int operand) {
  LocalBuilder& b = builder();
  const Node& handle = *node_.input(operand).node;
  expect(handle.is("VarHandleOp"), "a list's layout to suit all its ops");
  const EncodedAttr type = attr::copy(handle.attr("dtype"));
  const Value stored = in_order(b.node("ReadVariableOp", {region_.get_as_is(node_.input(operand))},
                                       {{"dtype", type}}))
                           ->output();
  const Layout& held = region_.partitioning().layouts.of(node_.input(operand));
  const Value copy = reshard(b, {stored, held}, sizes_[operand], layouts_[operand], bytes(operand));
  const Value scratch =
      b.op("VarHandleOp", {},
           {{"dtype", type},
            {"shape", attr::shape({})},
            {"shared_name",
             attr::string(fmt::format("{}/staged", handle.attr("shared_name").string()))}});
  in_order(b.node("AssignVariableOp", {scratch, copy}));
  staged_variables_.emplace_back(operand, scratch);
  return scratch;
}

void NodeLowering::unstage_variable(int operand, Value scratch) {
  const OpRow* row = find_op_row(node_.op());
  if (row != nullptr && row->effect == Effect::kReadsVariables) return;
  LocalBuilder& b = builder();
  const Value copy = in_order(b.node("ReadVariableOp", {scratch},
                                     {{"dtype", attr::copy(scratch.node->attr("dtype"))}}))
                         ->output();
  const Layout& held = region_.partitioning().layouts.of(node_.input(operand));
  const Value stored = reshard(b, {copy, layouts_[operand]}, sizes_[operand], held, bytes(operand));
  in_order(b.node("AssignVariableOp", {region_.get_as_is(node_.input(operand)), stored}));
}

Node* NodeLowering::in_order(Node* stateful) {
  for (Node* earlier : earlier_effects_) stateful->add_control(earlier);
  earlier_effects_ = {stateful};
  is_in_order_ = true;
  region_.define_effect(node_, stateful);
  return stateful;
}

Node* NodeLowering::run_kernel() {
  Node* copy = region_.local().body().add_copy(node_, node_.name());
  drop_stale_attrs(*copy);
  if (node_.op().ends_with("Call") || !rule_.why_whole.empty())
    copy_functions_named_by(node_, copy->module());
  for (const Value operand : operands) copy->add_input(operand);
  if (runs_once_) copy->set_attr(kOnceAttr, attr::boolean(true));
  results = copy->outputs();
  if (LocalNotes* notes = builder().notes()) {
    notes->note_kernel(*copy, {&node_, assignment_});
    for (const Value result : results) {
      const int t = result_tensor(result.index);
      if (facts(t).has_rank) notes->note_shard(result, facts(t).dims, layouts_[t]);
    }
  }
  return !earlier_effects_.empty() || is_awaited(node_) ? in_order(copy) : copy;
}

void NodeLowering::define_results() {
  const Partitioning& all = region_.partitioning();
  for (int r = 0; r < node_.num_outputs(); ++r) {
    const int t = result_tensor(r);
    const Value result = node_.output(r);
    for (const auto& [d, split] : layouts_[t].cuts()) {
      if (!is_padded(rule_.factor_of(t, d)) || facts(t).is_handle()) continue;
      results[r] = builder().slice(results[r], rank(t), d, 0, extent(t, d));
    }
    region_.define(result, {results[r], facts(t).is_handle() ? Layout() : layouts_[t]});
    if (!node_.has_attr(kMarkAttr) || facts(t).is_handle()) continue;
    if (all.layouts.is_given(result)) {
      const Layout& given = all.layouts.of(result);
      region_.redefine(result, {region_.get(result, given), given});
    }
    if (node_.has_attr(kPrintAttr)) print_shards(region_, result);
  }
}

}  // namespace graphshard
