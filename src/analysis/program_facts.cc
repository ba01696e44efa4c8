#include "analysis/program_facts.h"

#include "analysis/node_inference.h"
#include "analysis/open_sizes.h"
#include "ir/diagnostics.h"
#include "ir/verifier.h"
#include "ops/traits.h"

namespace graphshard {

ProgramFacts::ProgramFacts(const Program& program, bool skips_dead_branches)
    : program_(program), skips_dead_branches_(skips_dead_branches) {
  for (const Entry& entry : program.entries) lay_out(*entry.function);
  infer_all();
  if (has_false_note()) {
    // TensorFlow has derived other notes from it.
    for (const Region& region : regions_) {
      for (Node* node : region.order) node->remove_attr("_output_shapes");
    }
    doubts_.clear();
    infer_all();
  }
  if (first_error_) throw Error(*first_error_);
  resolve_all();
  note_elements();
  estimate_open_sizes(*this);
}

void ProgramFacts::infer_all() {
  std::ranges::fill(facts_, intern({}));
  do {
    name_inputs();
    walk();
  } while (doubted_loop_ || containers_->raised_doubts());
  // Inputs that turned out to be equally long leave less to be decided at run time.
  if (equated_ && may_broadcast_ && !first_error_) {
    do {
      // A walk names all other sizes anew, and what was assumed of the old names needs no check.
      for (uint32_t id = num_input_symbols_; id < symbols_.size(); ++id)
        symbols_.at(id).equal_to.reset();
      walk();
    } while (doubted_loop_ || containers_->raised_doubts());
  }
}

// TensorFlow takes the unknown length of a diagonal for the number -1, and computes on with that.
bool ProgramFacts::has_false_note() const {
  const auto is_false = [&](Node* node) {
    if (rule(*node).handler != "matrices_of_diagonals") return false;
    const std::vector<StaticShape> noted = node->attr("_output_shapes").shapes();
    const Dims& sizes = of(node->output()).dims;
    if (noted.empty() || !noted[0].dims || noted[0].dims->size() != sizes.size()) return false;
    for (size_t d = sizes.size() - 2; d < sizes.size(); ++d) {
      if ((*noted[0].dims)[d] >= 0 && !sizes[d].is((*noted[0].dims)[d])) return true;
    }
    return !rule(*node).noted_sizes.empty();
  };
  return std::ranges::any_of(
      regions_, [&](const Region& region) { return std::ranges::any_of(region.order, is_false); });
}

void ProgramFacts::lay_out(Function& function) {
  const Graph& graph = function.body();
  Region region{region_order(function), std::vector<NodeSlots>(graph.id_limit())};
  for (const Node* node : region.order) {
    region.slots[node->id()] = {&no_outcome_, static_cast<uint32_t>(facts_.size()), num_nodes_++};
    check_tensor_count(*node, facts_.size());
    facts_.resize(facts_.size() + node->num_outputs());
    for (Function* inner : regions_of(*node)) {
      tree_.add(inner->body(), graph);
      lay_out(*inner);
      for (size_t i = num_carried(*node); i < inner->args().size(); ++i) {
        regions_[inner->body().number()].slots[inner->args()[i]->id()].outer =
            node->input(operand_for_arg(*node, i));
      }
    }
  }
  if (regions_.size() <= graph.number()) regions_.resize(graph.number() + 1);
  regions_[graph.number()] = std::move(region);
}

void ProgramFacts::walk_nodes(std::span<const Entry> entries, const Visitor& visit) const {
  for (const Entry& entry : entries) walk_nodes(*entry.function, nullptr, visit);
}

void ProgramFacts::walk_nodes(Function& region, Node* owner, const Visitor& visit) const {
  for (Node* node : order(region.body())) {
    visit(*node, owner);
    for (Function* inner : regions_of(*node)) walk_nodes(*inner, node, visit);
  }
}

const Facts* ProgramFacts::intern(const Facts& facts) {
  distinct_facts_.start_key(
      facts.rank() << 2U | (facts.has_rank ? 2 : 0) | (facts.has_contents ? 1 : 0), facts.container,
      facts.gradient_axes.get());
  for (const Dim size : facts.dims) distinct_facts_.add_to_key(size.scale, size.product);
  for (const Dim value : facts.contents) distinct_facts_.add_to_key(value.scale, value.product);
  const Facts* known = distinct_facts_.find();
  return known != nullptr ? known : &distinct_facts_.remember(facts);
}

void ProgramFacts::set_and_name(Value value, Facts facts) {
  name_unknown_sizes(value, facts, symbols_);
  set(value, facts);
}

void ProgramFacts::note_elements() {
  elements_.clear();
  for (int c = 0; c < containers_->size(); ++c)
    elements_.push_back(intern(containers_->element(c)));
}

void ProgramFacts::name_inputs() {
  symbols_ = Symbols();
  symbols_.restrict_rewrites([this](Value source, Value tensor) {
    if (&source.node->graph() != &tensor.node->graph()) return true;
    ResultNeeds& needs = needs_in(*tensor.node->graph().function());
    return needs.sets().includes(needs.of(*source.node), needs.of(*tensor.node));
  });
  for (const Entry& entry : program_.entries) {
    // A size is only ever rewritten in terms of older ones, so the most needed inputs go first.
    std::vector<Node*> args = entry.function->args();
    ResultNeeds& needs = needs_in(*entry.function);
    std::ranges::stable_sort(args, std::greater(),
                             [&](const Node* arg) { return needs.sets().size(needs.of(*arg)); });
    for (Node* arg : args) set_and_name(arg->output(), Facts::of(arg->attr(kFedShapeAttr).shape()));
  }
  num_input_symbols_ = symbols_.size();
}

void ProgramFacts::walk() {
  containers_ = std::make_unique<ContainerTable>(program_, symbols_, tree_, doubts_);
  call_rules_ = {};
  outcomes_.emplace();
  note_elements();
  first_error_.reset();
  doubted_loop_ = may_broadcast_ = false;
  for (const Entry& entry : program_.entries) {
    walk_region(*entry.function);
    for (const Node* result : entry.function->results()) {
      if (of(result->input(0)).is_handle()) containers_->keep_whole(of(result->input(0)).container);
    }
  }
}

void ProgramFacts::walk_region(Function& function) {
  for (Node* node : order(function.body())) {
    if (is_function_arg(*node)) continue;
    for (const Value input : node->inputs()) {
      if (equated_) resolve(input);
    }
    if (node->is(kLoopOp)) {
      visit_loop(*node);
    } else if (node->is("Case")) {
      visit_branches(*node);
    } else if (!is_function_result(*node)) {
      visit(*node);
    }
  }
}

void ProgramFacts::visit(Node& node) {
  operands_.clear();
  for (const Value input : node.inputs()) operands_.push_back(&of(input));
  const bool has_key = make_key(node);
  const Outcome* outcome = has_key ? outcomes_->find() : nullptr;
  if (outcome == nullptr) outcome = &infer(node, has_key);
  NodeSlots& own = regions_[node.graph().number()].slots[node.id()];
  own.outcome = outcome;
  std::copy(outcome->results.begin(), outcome->results.end(), facts_.data() + own.first_result);
}

// Variables of one shape are alike to an op, as long as all keep their shapes. Other containers
// learn from each op that uses them.
bool ProgramFacts::make_key(const Node& node) {
  if (node.shared_operation() == nullptr) return false;
  outcomes_->start_key(node.shared_operation());
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Facts& operand = *operands_[i];
    const DataType type = node.inputs()[i].type();
    if (!operand.is_handle()) {
      outcomes_->add_to_key(&operand, type);
    } else if (containers_->is_variable(operand.container) && !containers_->raised_doubts()) {
      outcomes_->add_to_key(elements_[containers_->root(operand.container)], -1);
    } else {
      return false;
    }
  }
  return true;
}

const ProgramFacts::Outcome& ProgramFacts::infer(Node& node, bool has_key) {
  results_.assign(node.num_outputs(), Facts());
  const NodeQuery query{node, operands_, results_, symbols_, *containers_};
  NodeInference inference;
  try {
    inference = bounds_manual_region(node) ? infer_manual_bound(query) : call_rules_.infer(query);
  } catch (const Error& error) {
    // A branch or a loop's body that cannot run may simply never be asked to.
    if (!first_error_ && tree_.parent(node.graph()) == nullptr) first_error_ = error;
    inference = infer_replicated_node(query, "its shapes do not fit");
  }
  if (is_manual(node) || node.has_attr(kOnceAttr)) inference.rule = inference.rule.unsplit();
  for (const int container : inference.ignored_containers) containers_->keep_whole(container);
  for (const DimDetail& detail : inference.rule.details) may_broadcast_ |= detail.may_broadcast;
  equated_ |= inference.equated;
  Outcome outcome{std::move(inference.rule)};
  bool passes_handles = false;
  for (const Facts& result : results_) {
    outcome.results.push_back(intern(result));
    passes_handles |= result.is_handle() && !node.is("VarHandleOp");
  }
  const bool holds_for_others =
      has_key && inference.is_general && !passes_handles && !containers_->raised_doubts();
  return holds_for_others ? outcomes_->remember(std::move(outcome))
                          : outcomes_->keep(std::move(outcome));
}

// `a` and `b` both flow into `value`.
void ProgramFacts::join_handles(const Node& owner, Value value, const Facts& a, const Facts& b,
                                bool is_lost) {
  for (const Facts* side : {&a, &b}) {
    if (!side->is_handle()) continue;
    if (is_lost && value.type() == DataType::kResource && !first_error_) {
      try {
        fail_at(owner, "it picks at run time between resources that cannot be sharded alike");
      } catch (const Error& error) {
        first_error_ = error;
      }
    }
    if (is_lost) containers_->keep_whole(side->container);
    containers_->move_out_to(side->container, owner.graph());
  }
  if (!is_lost && a.is_handle()) containers_->merge(a.container, b.container);
}

void ProgramFacts::visit_loop(Node& loop) {
  Function& body = *regions_of(loop)[0];
  const int carried = num_carried(loop);
  std::vector<Facts> assumed;
  for (int i = 0; i < loop.num_inputs(); ++i) {
    const Value arg = body.args()[i]->output();
    Facts first = of(loop.input(i));
    if (i >= carried) {
      set(arg, first);
      continue;
    }
    doubts_[loop.output(i)].contents = true;
    doubts_[loop.output(i)].apply(first);
    assumed.push_back(first);
    set_and_name(arg, first);
  }
  walk_region(body);
  for (int i = 0; i < carried; ++i) {
    const Value output = loop.output(i);
    resolve(body.results()[i]->input(0));
    const Facts& next = of(body.results()[i]->input(0));
    assumed[i].resolve(symbols_);
    const Doubt doubt = Doubt::between(assumed[i], next);
    doubted_loop_ |= doubt != Doubt();
    doubts_[output].add(doubt);
    doubt.apply(assumed[i]);
    join_handles(loop, output, of(loop.input(i)), next, !assumed[i].is_handle());
    set_and_name(output, assumed[i]);
  }
}

// An index that is out of range means the last branch.
Function* ProgramFacts::taken_branch(const Node& conditional) const {
  const std::optional<std::vector<int64_t>> index = of(conditional.input(0)).constant();
  if (!index || index->size() != 1) return nullptr;
  const std::vector<Function*> branches = regions_of(conditional);
  return branches[std::min(static_cast<size_t>(index->front()), branches.size() - 1)];
}

void ProgramFacts::visit_branches(Node& conditional) {
  std::vector<Function*> branches = regions_of(conditional);
  if (Function* taken = skips_dead_branches_ ? taken_branch(conditional) : nullptr)
    branches = {taken};
  for (Function* branch : branches) {
    for (size_t i = 0; i < branch->args().size(); ++i) {
      set(branch->args()[i]->output(), of(conditional.input(operand_for_arg(conditional, i))));
    }
    walk_region(*branch);
  }
  for (const Value output : conditional.outputs()) {
    std::vector<Facts> sides;
    for (Function* branch : branches) {
      const Value result = branch->results()[output.index]->input(0);
      if (is_stand_in(*result.node)) continue;
      sides.push_back(of(result));
      sides.back().resolve(symbols_);
      tree_.restrict_to(conditional.graph(), symbols_, sides.back());
    }
    Facts joined = sides.empty() ? Facts() : sides[0];
    for (const Facts& side : sides) Doubt::between(joined, side).apply(joined);
    for (const Facts& side : sides)
      join_handles(conditional, output, sides[0], side, !joined.is_handle());
    set_and_name(output, joined);
  }
}

void ProgramFacts::resolve(Value value) {
  const Facts& known = of(value);
  const auto is_settled = [&](Dim dim) { return symbols_.resolve(dim) == dim; };
  if (std::ranges::all_of(known.dims, is_settled) &&
      std::ranges::all_of(known.contents, is_settled))
    return;
  Facts resolved = known;
  resolved.resolve(symbols_);
  set(value, resolved);
}

void ProgramFacts::resolve_all() {
  if (!equated_) return;
  for (const Region& region : regions_) {
    for (Node* node : region.order) {
      for (int i = 0; i < node->num_outputs(); ++i) resolve(node->output(i));
    }
  }
  for (Outcome& outcome : outcomes_->answers()) {
    Rule& rule = outcome.rule;
    for (Factor& factor : rule.factors) factor.size = symbols_.resolve(factor.size);
    for (DimDetail& detail : rule.details) detail.minor = symbols_.resolve(detail.minor);
    for (ShapeOperand& shape : rule.shape_operands) {
      for (ShapeOperand::Element& element : shape.elements) {
        element.size = symbols_.resolve(element.size);
        element.minor = symbols_.resolve(element.minor);
      }
    }
  }
}

bool ProgramFacts::is_folded(Node& node) const {
  const auto is_known = [&](Value result) { return of(result).constant() && of(result).has_rank; };
  if (slots(node).outcome->results.empty() || !of(node.output()).has_contents || node.is("Const") ||
      node.is_stateful() || node.has_attr(kMarkAttr) || node.has_attr(kOnceAttr))
    return false;
  return std::ranges::all_of(node.outputs(), is_known);
}

bool ProgramFacts::runs_once(const Node& node) const {
  const Outcome& outcome = *slots(node).outcome;
  if (&outcome == &no_outcome_) return find_if_runs_once(node);
  if (!outcome.runs_once) outcome.runs_once = find_if_runs_once(node);
  return *outcome.runs_once;
}

bool ProgramFacts::find_if_runs_once(const Node& node) const {
  if (has_regions(node) || is_stand_in(node) || is_manual(node)) return false;
  if (node.has_attr(kOnceAttr)) return true;
  if (!rule(node).factors.empty() && rule(node).handles.empty() && !node.is_stateful())
    return false;
  const Effect effect = declared_effect(node);
  bool once = effect == Effect::kRunsOnce || effect == Effect::kDrawsOnce;
  bool uses_shards = false;
  bool makes_shards = false;
  for (const Value input : node.inputs()) {
    if (input.type() != DataType::kResource && !is_ref(input.type())) continue;
    (of(input).is_handle() ? uses_shards : once) = true;
  }
  for (int i = 0; i < node.num_outputs(); ++i) {
    const Facts& result = *facts_[slots(node).first_result + i];
    if (node.output_types()[i] == DataType::kResource)
      (result.is_handle() ? makes_shards : once) = true;
  }
  if (once && uses_shards) {
    fail_at(node, "it uses both a sharded resource and one that lives on the first device alone");
  }
  // A custom op may lack a kernel for other devices, or give other results on each.
  const bool is_custom = node.signature() == nullptr || node.signature()->number < 0;
  const bool has_no_rule = !rule(node).why_replicated.empty();
  return once ||
         (has_no_rule && !uses_shards && !makes_shards && (node.is_stateful() || is_custom));
}

}  // namespace graphshard
