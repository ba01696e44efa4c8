#include "sharding/import/graph_layouts.h"

#include "ir/diagnostics.h"
#include "passes/rewiring.h"
#include "support/text.h"
#include "support/wire.h"
#include "tpu/import/sources.h"

namespace graphshard {
namespace {

// On an Identity that `graphshard.constrain` makes: a SPEC.
constexpr std::string_view kConstraintAttr = "_graphshard_layout";
// For each output of a node, the number of its annotation.
constexpr std::string_view kAnnotationsAttr = "_graphshard_annotations";
// On a marked Identity or a VarHandleOp: the number of its annotation.
constexpr std::string_view kAnnotationAttr = "_graphshard_annotation";
constexpr int64_t kNoAnnotation = -1;

bool is_layout_op(const Node& node) {
  return (node.op().starts_with("Relayout") || node.op().starts_with("CopyToMesh") ||
          node.is("XlaSharding")) &&
         node.num_inputs() > 0 && node.function_as_op() == nullptr;
}

const Node* sole_reader(Value tensor) {
  const std::vector<Use> uses = uses_of(tensor);
  return uses.size() == 1 ? uses[0].user : nullptr;
}

// The node whose layout a mark gives: a variable's handle, an entry's input, or the mark itself.
Node& subject_of(Node& mark) {
  if (mark.is("VarHandleOp")) return mark;
  Node& source = *mark.input(0).node;
  if (source.is("ReadVariableOp") && source.input(0).node->has_attr(kVariableAttr))
    return *source.input(0).node;
  return source.has_attr(kFedShapeAttr) && sole_reader(source.output()) == &mark ? source : mark;
}

// Puts `stated` in the place of the defaults for the same subjects.
template <typename Given>
void override_layouts(std::vector<Given>& given, const std::vector<Given>& stated) {
  absl::flat_hash_set<decltype(Given::subject)> replaced;
  for (const Given& entry : stated) replaced.insert(entry.subject);
  std::erase_if(given, [&](const Given& entry) { return replaced.contains(entry.subject); });
  given.insert(given.end(), stated.begin(), stated.end());
}

}  // namespace

Node* put_identity_after(Value tensor, const NewAttrs& attrs) {
  const std::vector<Use> uses = uses_of(tensor);
  Node* identity =
      Builder(tensor.node->graph(), tensor.node->name()).node("Identity", {tensor}, attrs);
  identity->set_origin(tensor.node->origin());
  for (const Use use : uses) use.redirect(identity->output());
  return identity;
}

int64_t GraphLayouts::add(Annotation annotation) {
  xla_cores_ = std::max(xla_cores_, std::ssize(annotation.tiling.cores));
  annotations_.push_back(std::move(annotation));
  return std::ssize(annotations_) - 1;
}

std::vector<int64_t> GraphLayouts::add_shardings(const Node& node) {
  // An OpSharding's fields and types. Of the other types, none says how to split.
  constexpr uint32_t kTypeField = 1;
  constexpr uint32_t kTupleField = 5;
  constexpr int64_t kReplicated = 0;
  constexpr int64_t kTuple = 2;
  constexpr int64_t kTiled = 3;
  const auto add_one = [&](std::string_view sharding, bool may_be_filler) {
    const int64_t type = integer_field(sharding, kTypeField);
    if (type != kTiled && (type != kReplicated || may_be_filler)) return kNoAnnotation;
    return add({.kind = Annotation::Kind::kXla,
                .tiling = Tiling::of_sharding(sharding, node),
                .unspecified = node.attr("unspecified_dims").integers()});
  };
  const std::string_view sharding =
      node.attr(node.has_attr(kShardingAttr) ? kShardingAttr : "sharding").string();
  if (integer_field(sharding, kTypeField) != kTuple) return {add_one(sharding, false)};
  std::vector<int64_t> numbers;
  for (WireReader in(sharding); in.next();) {
    // TensorFlow writes "replicated" for the outputs that nobody annotated.
    if (in.field() == kTupleField) numbers.push_back(add_one(in.bytes(), node.num_outputs() > 1));
  }
  return numbers;
}

void GraphLayouts::collect_node(Node& node) {
  std::vector<int64_t> numbers;
  if (node.has_attr(kConstraintAttr)) {
    numbers = {add({Annotation::Kind::kSpec, node.attr(kConstraintAttr).string()})};
  } else if (node.has_attr(kShardingAttr) || node.is("XlaSharding")) {
    numbers = add_shardings(node);
  } else if (node.has_attr("layout")) {
    numbers = {add({Annotation::Kind::kDTensor, node.attr("layout").string()})};
  }
  node.remove_attr(kConstraintAttr);
  node.remove_attr(kShardingAttr);
  if (is_layout_op(node)) become_identity(node, {node.input(0)});
  if (numbers.empty()) return;
  // Inlining keeps no argument.
  Node& holder = is_function_arg(node) ? *put_identity_after(node.output(), {}) : node;
  holder.set_attr(kAnnotationsAttr, attr::integers(numbers));
}

void GraphLayouts::collect(Function& function) {
  std::vector<Node*> likes;
  for (Node* node : function.body().nodes()) {
    if (!is_layout_op(*node) && !node->has_attr(kShardingAttr) && !node->has_attr(kConstraintAttr))
      continue;
    node->is("RelayoutLike") && node->num_inputs() == 2 ? likes.push_back(node)
                                                        : collect_node(*node);
  }
  // Any other stays, and follows its second operand by its rule.
  for (Node* like : likes) {
    const Value model = like->input(1);
    const std::vector<int64_t> numbers = model.node->attr(kAnnotationsAttr).integers();
    if (model.index >= std::ssize(numbers)) continue;
    collect_node(*like);
    like->set_attr(kAnnotationsAttr, attr::integers({numbers[model.index]}));
  }
}

// `outer_args` has, for each argument of the region, the value that it is outside all regions.
void GraphLayouts::mark_region(Function& region, std::span<const Value> outer_args) {
  absl::flat_hash_map<Value, Value> outside;
  for (size_t i = 0; i < outer_args.size(); ++i)
    outside[region.args()[i]->output()] = outer_args[i];
  const auto handle_behind = [&](Value value) {
    if (value.type() != DataType::kResource) return value;
    const Value source = forwarded_source(value);
    return value_or(outside, source, source);
  };
  for (Node* node : region.body().nodes()) {
    for (Function* inner : regions_of(*node)) {
      std::vector<Value> operands;
      for (size_t i = 0; i < inner->args().size(); ++i)
        operands.push_back(handle_behind(node->input(operand_for_arg(*node, i))));
      mark_region(*inner, operands);
    }
    const std::vector<int64_t> numbers = node->attr(kAnnotationsAttr).integers();
    for (int i = 0; i < std::min<int64_t>(std::ssize(numbers), node->num_outputs()); ++i) {
      const Value tensor = handle_behind(node->output(i));
      if (numbers[i] < 0 || numbers[i] >= std::ssize(annotations_)) continue;
      if (tensor.node->is("VarHandleOp")) {
        tensor.node->set_attr(kAnnotationAttr, attr::integer(numbers[i]));
      } else if (tensor.type() != DataType::kResource && tensor.type() != DataType::kVariant &&
                 !is_ref(tensor.type())) {
        put_identity_after(
            tensor, {{kMarkAttr, attr::integer(-1)}, {kAnnotationAttr, attr::integer(numbers[i])}});
      }
    }
  }
}

void GraphLayouts::mark_tensors(Function& entry) {
  if (!annotations_.empty()) mark_region(entry, {});
}

void GraphLayouts::note_misfit(const Node& node, const std::string& reason) {
  auto misfit = std::ranges::find(misfits_, reason, &Misfit::reason);
  if (misfit == misfits_.end())
    misfit = misfits_.insert(misfit, {reason, printable(node.origin().node)});
  ++misfit->nodes;
}

// A constraint was written for graphshard, so a bad one is an error. The others were not.
std::optional<StatedLayout> GraphLayouts::read(const Node& node, const StaticShape& shape) {
  const auto number = static_cast<size_t>(node.attr(kAnnotationAttr).integer());
  if (number >= annotations_.size())
    fail_at(node, "graphshard reserves its attr {}", kAnnotationAttr);
  const Annotation& annotation = annotations_[number];
  StatedLayout stated;
  try {
    stated = read_annotation(annotation, mesh_, xla_cores_);
  } catch (const UsageError& error) {
    fail_at(node, "{}; an axis of size 1 splits nothing, and a --layout for '{}:0' overrides it",
            error.what(), node.origin().node);
  }
  if (!shape.dims && stated.rank > 0) {
    stated.misfit = "the tensor's rank is unknown (--input-shape pins an input's)";
  } else if (shape.dims && std::ssize(*shape.dims) < stated.rank) {
    stated.misfit = fmt::format("it splits dimension {} of a tensor of the shape {}",
                                stated.rank - 1, shape.to_string());
    if (annotation.kind == Annotation::Kind::kSpec)
      fail_at(node, "the layout '{}' does not suit: {}", annotation.text, stated.misfit);
  }
  if (stated.misfit.empty()) return stated;
  note_misfit(node, stated.misfit);
  return std::nullopt;
}

std::vector<GraphLayouts::Stated> GraphLayouts::find_stated(const GivenLayouts& given,
                                                            const ProgramFacts& facts) {
  absl::flat_hash_set<const Node*> ruled_nodes;
  absl::flat_hash_set<int> ruled_variables;
  for (const auto& [tensor, layout, source] : given.tensors) {
    if (source.kind == LayoutSource::Kind::kRule) ruled_nodes.insert(tensor.node);
  }
  for (const auto& [variable, layout, source] : given.variables) {
    if (source.kind == LayoutSource::Kind::kRule) ruled_variables.insert(variable);
  }
  // Whether the user gives the layout of an input, a marked tensor or a handle's variable.
  const auto is_ruled = [&](const Node* node) {
    return node != nullptr &&
           (ruled_variables.contains(variable_number(*node)) || ruled_nodes.contains(node));
  };
  std::vector<Stated> found;
  facts.walk_nodes(facts.program().entries, [&](Node& node, Node* /*owner*/) {
    if (!node.has_attr(kAnnotationAttr)) return;
    Node& subject = subject_of(node);
    if (is_ruled(&subject) || (node.is("Identity") && (is_ruled(node.input(0).node) ||
                                                       is_ruled(sole_reader(node.output())))))
      return;
    const int variable = variable_number(subject);
    const Facts& known = variable < 0 ? facts.of(subject.output()) : facts.element(variable);
    const StaticShape shape = known.static_shape();
    const std::optional<StatedLayout> stated = read(node, shape);
    if (!stated) return;
    if (variable < 0) {
      // Sizes and indices are needed replicated.
      if (!known.has_contents) found.push_back({subject.output(), -1, *stated});
    } else if (!facts.program().variables[variable].is_opaque && shape.is_fully_known()) {
      found.push_back({node.output(), variable, *stated});
    } else if (&subject != &node) {
      found.push_back({node.output(), -1, *stated});
    } else if (!stated->layout.is_replicated()) {
      note_misfit(node, "the variable must stay replicated");
    }
  });
  return found;
}

void GraphLayouts::add_to(GivenLayouts& given, ProgramFacts& facts) {
  if (annotations_.empty()) return;
  misfits_.clear();
  std::optional<Layouts> unannotated;
  std::vector<GivenLayouts::Given<Value>> tensors;
  std::vector<GivenLayouts::Given<int>> variables;
  absl::flat_hash_map<int, Layout> of_variable;
  for (const auto& [tensor, variable, stated] : find_stated(given, facts)) {
    if (stated.is_open() && !unannotated) unannotated.emplace(facts, mesh_, given);
    const Layout layout =
        stated.is_open() ? stated.completed_by(unannotated->of(tensor)) : stated.layout;
    const LayoutSource source = {LayoutSource::Kind::kModel, tensor.node->origin().node};
    if (variable >= 0) {
      const auto [first, is_new] = of_variable.try_emplace(variable, layout);
      if (is_new) variables.push_back({variable, layout, source});
      if (first->second == layout || facts.of(tensor).is_handle()) continue;
    }
    tensors.push_back({tensor, layout, source});
  }
  override_layouts(given.tensors, tensors);
  override_layouts(given.variables, variables);
}

std::vector<std::string> GraphLayouts::notes() const {
  return mapped(misfits_, [](const Misfit& misfit) {
    return fmt::format("the layout that the model states at node '{}'{} is not used: {}",
                       misfit.first_node,
                       misfit.nodes > 1 ? fmt::format(" and {} more", misfit.nodes - 1) : "",
                       printable(misfit.reason));
  });
}

}  // namespace graphshard
