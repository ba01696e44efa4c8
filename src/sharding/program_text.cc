#include "sharding/program_text.h"

#include <set>

#include "ir/diagnostics.h"
#include "ir/verifier.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kVariableOp = "_Variable";
// On an entry, for its control results, which have no attrs in the text form.
constexpr std::string_view kEffectsAttr = "_effects_needed_by";

// The text before `mark`, which keeps what follows it.
std::string_view take_until(std::string_view& text, std::string_view mark) {
  const size_t end = std::min(text.find(mark), text.size());
  const std::string_view taken = trim(text.substr(0, end));
  text.remove_prefix(std::min(end + mark.size(), text.size()));
  return taken;
}

Dim read_unit(std::string_view text, ProgramFacts* facts) {
  Dim unit = parse_integer(take_until(text, "*s")).value_or(0);
  if (unit.scale < 1) fail("a unit must be a positive number");
  while (!text.empty()) {
    const int64_t id = parse_integer(take_until(text, "*s")).value_or(-1);
    if (facts == nullptr || id < 0 || id >= facts->symbols().size())
      fail("there is no such symbol");
    unit = facts->symbols().multiply(unit, facts->symbols().size_named(id));
  }
  return unit;
}

Layout parse_spelling(std::string_view text, const Mesh& mesh, ProgramFacts* facts) {
  std::string_view head = take_until(text, ";");
  Layout layout = Layout::parse(take_until(head, "("), mesh);
  if (!head.empty()) {
    const std::string_view name = take_until(head, " over ");
    const Reduction reduction = reduction_named(name);
    if (reduction == Reduction::kNone) fail("there is no reduction '{}'", name);
    layout.set_partial(Layout::parse(take_until(head, ")"), mesh).split_axes(), reduction);
  }
  while (!text.empty()) {
    std::string_view detail = take_until(text, ";");
    const auto d = static_cast<int>(parse_integer(take_until(detail, " ")).value_or(-1));
    Split split = layout.at(d);
    if (split.is_replicated()) fail("only a dimension that is split has a unit, parts or an owner");
    const std::string_view word = take_until(detail, " ");
    const int64_t number = parse_integer(detail).value_or(-1);
    if (word == "by") {
      split.unit = read_unit(detail, facts);
    } else if (word == "in" && number > 1 && number <= INT32_MAX) {
      split.parts = static_cast<int>(number);
    } else if (word == "at" && number >= 0 && number < mesh.axes()[split.axes[0]].size) {
      split.owner = static_cast<int>(number);
    } else {
      fail("a dimension is split 'by' a unit, 'in' a number of parts, or 'at' a place of its axis");
    }
    layout.set(d, split);
  }
  return layout;
}

// Each region belongs to one node, so a walk over them ends.
void claim_regions(Function& function, std::set<const Function*>& claimed, int depth,
                   int variables) {
  constexpr int kDeepest = 200;
  if (!claimed.insert(&function).second || depth > kDeepest)
    fail("the function '{}' of a program is used twice, or lies too deep", function.name());
  for (const Node* node : function.body().nodes()) {
    if (variable_number(*node) >= variables)
      fail_at(*node, "the program has no variable {}", variable_number(*node));
    if (has_regions(*node) &&
        (regions_of(*node).empty() || node->num_inputs() < std::max(num_carried(*node), 1)))
      fail_at(*node, "it needs a function and a condition");
    for (Function* region : regions_of(*node)) {
      if (operand_for_arg(*node, region->args().size()) != node->num_inputs() ||
          std::ssize(region->results()) != node->num_outputs())
        fail_at(*node, "its function '{}' has other arguments or results", region->name());
      claim_regions(*region, claimed, depth + 1, variables);
    }
  }
}

}  // namespace

std::string spell_layout(const Layout& layout, const Mesh& mesh, const Symbols& symbols) {
  std::string text = layout.to_string(mesh);
  for (const auto& [d, split] : layout.cuts()) {
    if (!split.unit.is(1)) text += fmt::format("; {} by {}", d, split.unit.scale);
    for (const uint32_t id : symbols.symbols_in(split.unit)) text += fmt::format("*s{}", id);
    if (split.parts > 1) text += fmt::format("; {} in {}", d, split.parts);
    if (split.is_owned()) text += fmt::format("; {} at {}", d, split.owner);
  }
  return text;
}

Layout read_layout(const Node& node, std::string_view text, const Dims& sizes, const Mesh& mesh,
                   ProgramFacts* facts) {
  try {
    Layout layout = parse_spelling(text, mesh, facts);
    layout.verify(static_cast<int>(sizes.size()), mesh);
    for (const auto& [d, split] : layout.cuts()) {
      if (sizes[d].is_static() && split.unit.is_static() && sizes[d].scale % split.unit.scale != 0)
        fail("the unit does not divide the size {}", sizes[d].scale);
      if (split != split.plain() && split != split.normalized(sizes[d], mesh))
        fail("dimension {} has a size that does not suit its parts or its owner", d);
    }
    return layout;
  } catch (const Error& error) {
    fail_at(node, "it cannot have the layout '{}': {}", text, error.what());
  }
}

void write_header(Module& module, std::string_view op, const Mesh& mesh, std::string_view devices,
                  std::span<const Entry> entries) {
  std::vector<FunctionRef> functions;
  std::vector<std::string> keys;
  std::vector<int64_t> others;
  for (const auto& [key, function, is_signature] : entries) {
    if (!is_signature) others.push_back(std::ssize(functions));
    functions.push_back({function->name()});
    keys.push_back(key);
    std::vector<std::string> sets;
    for (const Node* effect : function->control_results())
      sets.emplace_back(effect->attr(kNeededByAttr).bytes());
    if (has_separate_results(*function)) function->set_attr(kEffectsAttr, attr::strings(sets));
  }
  Node* header = module.graph().add("program", op);
  header->set_attr("mesh", attr::string(mesh.to_string()));
  header->set_attr("devices", attr::string(devices));
  header->set_attr("entries", attr::functions(functions));
  header->set_attr("keys", attr::strings(keys));
  if (!others.empty()) header->set_attr("not_signatures", attr::integers(others));
}

Node& write_variable(Module& module, const Variable& variable) {
  Node& node = *module.graph().add("variable", kVariableOp);
  node.set_attr("name", attr::string(variable.name));
  node.set_attr("dtype", attr::type(variable.type));
  node.set_attr("shape", attr::shape(variable.shape));
  if (variable.is_opaque) node.set_attr("is_opaque", attr::boolean(true));
  if (variable.is_updated) node.set_attr("is_updated", attr::boolean(true));
  if (variable.is_on_host) node.set_attr("is_on_host", attr::boolean(true));
  return node;
}

void remove_header(Module& module, std::span<const Entry> entries) {
  for (Node* node : module.graph().nodes()) module.graph().remove(node);
  for (const Entry& entry : entries) entry.function->remove_attr(kEffectsAttr);
}

Program read_header(Module& module) {
  verify_module(module);
  const std::vector<Node*> top = module.graph().nodes();
  Program program{&module};
  for (const Node* node : std::span(top).subspan(1)) {
    if (!node->is(kVariableOp)) fail_at(*node, "a program has only variables at its top level");
    program.variables.push_back({.name = std::string(node->attr("name").string()),
                                 .type = node->attr("dtype").type(),
                                 .shape = node->attr("shape").shape(),
                                 .is_opaque = node->attr("is_opaque").boolean(),
                                 .is_updated = node->attr("is_updated").boolean(),
                                 .is_on_host = node->attr("is_on_host").boolean()});
  }
  std::set<const Function*> claimed;
  const std::vector<std::string_view> keys = top[0]->attr("keys").strings();
  const std::vector<int64_t> others = top[0]->attr("not_signatures").integers();
  for (Function* entry : functions_in_attr(*top[0], "entries")) {
    claim_regions(*entry, claimed, 0, static_cast<int>(program.variables.size()));
    const size_t e = program.entries.size();
    program.entries.push_back({std::string(e < keys.size() ? keys[e] : entry->name()), entry,
                               !is_one_of(static_cast<int64_t>(e), others)});
    const std::vector<std::string_view> sets = entry->attr(kEffectsAttr).strings();
    const std::vector<Node*> effects = entry->control_results();
    for (size_t i = 0; i < std::min(sets.size(), effects.size()); ++i) {
      if (!sets[i].empty()) effects[i]->set_attr(kNeededByAttr, AttrValue(sets[i]));
    }
  }
  return program;
}

}  // namespace graphshard
