#include "sharding/import/user_layouts.h"

#include "ir/diagnostics.h"
#include "ir/verifier.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr int kNoRule = -1;

// A variable also goes by its checkpoint key, with and without the ending that TF2 gives each.
void add_keys_of(Function& restore, std::vector<Variable>& variables) {
  constexpr std::string_view kEnding = "/.ATTRIBUTES/VARIABLE_VALUE";
  for (const Node* node : restore.body().nodes()) {
    if (!node->is("RestoreV2") || !node->input(1).node->is("Const")) continue;
    const TensorView listed = node->input(1).node->attr("value").tensor();
    if (listed.shape().num_elements() != node->num_outputs()) continue;
    const std::vector<std::string_view> keys = listed.strings();
    for (const Use use : node->uses()) {
      const int variable = use.is_control() ? -1 : variable_number(*use.user->input(0).node);
      if (variable < 0) continue;
      std::vector<std::string>& names = variables[variable].names;
      const std::string_view key = keys[use.value().index];
      names.emplace_back(key);
      if (key.ends_with(kEnding)) names.emplace_back(key.substr(0, key.size() - kEnding.size()));
    }
  }
}

// For each variable, whether its values go into a signature's results within one call.
std::vector<bool> variables_behind_results(const ProgramFacts& facts) {
  absl::flat_hash_map<const Graph*, Node*> owners;
  std::vector<Value> pending;
  for (const Entry& entry : facts.program().entries) {
    facts.walk_nodes({&entry, 1}, [&](Node& node, Node* owner) {
      owners[&node.graph()] = owner;
      if (entry.is_signature && owner == nullptr && is_function_result(node))
        pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
    });
  }
  std::vector<bool> is_behind(facts.program().variables.size());
  for (std::vector<bool> is_seen(facts.num_values()); !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (is_seen[facts.number(value)]) continue;
    is_seen[facts.number(value)] = true;
    Node& node = *value.node;
    if (variable_number(node) >= 0) is_behind[variable_number(node)] = true;
    for (Function* region : regions_of(node))
      pending.push_back(region->results()[value.index]->input(0));
    if (Node* owner = is_function_arg(node) ? owners.at(&node.graph()) : nullptr) {
      const int arg = place_in(node.graph().function()->args(), node);
      pending.push_back(owner->input(operand_for_arg(*owner, arg)));
      if (arg < num_carried(*owner)) pending.push_back(owner->output(arg));
    } else if (!has_regions(node)) {
      pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
    }
  }
  return is_behind;
}

}  // namespace

UserLayouts::UserLayouts(const ShardOptions& options, const LayoutsFile& file, const Mesh& mesh)
    : mesh_(mesh), in_graph_(mesh), has_prints_(!options.prints.empty()) {
  for (const LayoutsFile::Line& line : file.rules)
    file.read(line, [&](std::string_view text) { rules_.add(text, mesh); });
  for (const LayoutsFile::Line& line : file.ops)
    file.read(line, [&](std::string_view text) { ops_.add(text, mesh); });
  for (const LayoutsFile::Line& line : file.kept) kept_.emplace_back(line.text);
  file.read(file.sharding_axes, [&](std::string_view text) {
    update_.axes = AxisList::of_mask(Layout::parse(text, mesh).split_axes());
  });
  file.read(file.sequence_axes, [&](std::string_view text) {
    if (text.empty() && file.sequence_axes.number != 0)
      fail_usage("shard-sequence needs the axis that splits the weights");
    sequence_axes_ = AxisList::of_mask(Layout::parse(text, mesh).split_axes());
  });
  update_.sharding = std::max(file.sharding, options.shard_weights  ? StateSharding::kWeights
                                             : options.shard_update ? StateSharding::kUpdate
                                                                    : StateSharding::kNone);
  for (const std::string& text : options.layouts) rules_.add(text, mesh);
  for (const std::string& pattern : options.prints) {
    prints_.add(split_tensor_name(pattern).first == pattern ? pattern + ":0=" : pattern + "=",
                mesh);
  }
}

void UserLayouts::mark_region(Function& region, std::vector<std::string>& seen) {
  for (Node* node : region.body().nodes()) {
    for (Function* inner : regions_of(*node)) mark_region(*inner, seen);
    if (is_function_result(*node) || has_regions(*node) ||
        (is_function_arg(*node) && !node->has_attr(kFedShapeAttr)))
      continue;
    check_tensor_count(*node, seen.size());
    for (const Value tensor : node->outputs()) {
      if (tensor.type() == DataType::kResource || is_ref(tensor.type())) continue;
      // By its name in its own function, or by the path of calls that leads to it.
      const std::vector<std::string> names = {
          fmt::format("{}:{}", node->origin().node, tensor.index), tensor.name()};
      seen.push_back(names[0]);
      const int rule = rules_.match(names);
      const bool is_printed = prints_.match(names) != kNoRule;
      if (rule == kNoRule && !is_printed) continue;
      Node* mark = put_identity_after(tensor, {{kMarkAttr, attr::integer(rule)}});
      if (is_printed) mark->set_attr(kPrintAttr, attr::string(names[0]));
    }
  }
}

void UserLayouts::mark_tensors(Program& program, std::span<const EntryPoint> entries) {
  std::vector<std::string> seen;
  for (size_t e = 0; e < entries.size(); ++e) {
    if (!entries[e].is_signature) continue;
    if (rules_.has_tensor_patterns() || has_prints_)
      mark_region(*program.entries[e].function, seen);
    in_graph_.mark_tensors(*program.entries[e].function);
  }
  const std::vector<std::string_view> names(seen.begin(), seen.end());
  rules_.check_all_matched(names, true);
  prints_.check_all_matched(names, true);
}

void UserLayouts::resolve_marks(const Entry& entry, const ProgramFacts& facts,
                                GivenLayouts& given) {
  facts.walk_nodes({&entry, 1}, [&](Node& node, Node* /*owner*/) {
    const auto rule = static_cast<int>(node.attr(kMarkAttr).integer());
    if (!node.has_attr(kMarkAttr) || rule == kNoRule || facts.of(node.output()).is_handle()) return;
    if (rule < 0 || rule >= rules_.size())
      fail_at(node, "graphshard reserves its attr {}", kMarkAttr);
    const StaticShape shape = facts.of(node.output()).static_shape();
    given.tensors.push_back(
        {node.output(), rules_.layout_for(rule, node.origin().node, shape), source_of(rule)});
  });
}

void UserLayouts::add_checkpoint_keys(Program& program) {
  if (std::exchange(has_checkpoint_keys_, true)) return;
  for (const Entry& entry : program.entries) {
    if (!entry.is_signature && entry.key == kRestoreEntry)
      add_keys_of(*entry.function, program.variables);
  }
}

AxisList UserLayouts::axes_for_table(std::span<const std::string> names) {
  const int rule = rules_.match(names, LayoutRules::kTablesOnly);
  if (rule == kNoRule) return {};
  return rules_.layout_for(rule, names[0], StaticShape::of({-1})).at(0).axes;
}

int UserLayouts::rule_for(Program& program, int variable) {
  add_checkpoint_keys(program);
  return rules_.match(program.variables[variable].names, LayoutRules::kVariablesOnly);
}

bool UserLayouts::splits(Program& program, int variable) {
  const int rule = rule_for(program, variable);
  const Variable& own = program.variables[variable];
  return rule != kNoRule && rules_.suits(rule, own.shape) &&
         !rules_.layout_for(rule, own.name, own.shape).is_replicated();
}

void UserLayouts::resolve_variables(Program& program, const ProgramFacts& facts,
                                    std::span<const EntryPoint> entries, GivenLayouts& given) {
  std::vector<bool> is_used(program.variables.size());
  for (size_t e = 0; e < entries.size(); ++e) {
    if (entries[e].is_signature) {
      facts.walk_nodes({&program.entries[e], 1}, [&](const Node& node, Node* /*owner*/) {
        if (const int variable = variable_number(node); variable >= 0) is_used[variable] = true;
      });
    }
  }
  std::vector<int> rules(program.variables.size());
  absl::flat_hash_set<int> suiting;
  for (int v = 0; v < std::ssize(rules); ++v) {
    rules[v] = rule_for(program, v);
    if (rules[v] != kNoRule && rules_.suits(rules[v], facts.element(v).static_shape()))
      suiting.insert(rules[v]);
  }
  std::vector<bool> is_weight;
  for (int v = 0; v < std::ssize(program.variables); ++v) {
    const Variable& variable = program.variables[v];
    const StaticShape shape = facts.element(v).static_shape();
    int rule = rules[v];
    // A pattern for a weight often matches its slots, of which a factored optimizer's have a lower
    // rank.
    if (suiting.contains(rule) && !rules_.suits(rule, shape)) {
      if (is_weight.empty()) is_weight = variables_behind_results(facts);
      if (!is_weight[v]) rule = kNoRule;
    }
    if (rule == kNoRule && is_used[v]) continue;
    if (rule == kNoRule) {
      if (!facts.containers().stays_whole(v))
        given.variables.push_back({v, parked_layout(shape, mesh_), {LayoutSource::Kind::kUnused}});
      continue;
    }
    const Layout& layout = rules_.layout_for(rule, variable.name, shape);
    if (!layout.is_replicated() && (variable.is_opaque || !shape.is_fully_known())) {
      fail("the variable '{}' cannot be split: {}", variable.name,
           variable.is_opaque ? "its handle goes to an op that has no rule"
                              : "its shape may change");
    }
    given.variables.push_back({v, layout, source_of(rule)});
  }
}

GivenLayouts UserLayouts::resolve(Program& program, ProgramFacts& facts,
                                  std::span<const EntryPoint> entries) {
  GivenLayouts given;
  given.batch_axis = batch_axis_of(mesh_);
  given.sequence_axes = sequence_axes_;
  std::vector<std::string_view> names;
  for (size_t e = 0; e < entries.size(); ++e) {
    for (size_t i = 0; i < entries[e].inputs.size(); ++i) {
      const std::string& key = entries[e].inputs[i].key;
      const Value arg = program.entries[e].function->args()[i]->output();
      const Facts& known = facts.of(arg);
      if (key.empty()) continue;
      names.push_back(key);
      if (const int rule = rules_.match({&key, 1}, LayoutRules::kInputsOnly); rule != kNoRule) {
        given.tensors.push_back(
            {arg, rules_.layout_for(rule, key, known.static_shape()), source_of(rule)});
      } else if (given.batch_axis >= 0 && known.rank() > 0 && !known.dims[0].is(1)) {
        Layout by_rows;
        by_rows.set(0, {AxisList::of({given.batch_axis})});
        given.tensors.push_back({arg, by_rows, {LayoutSource::Kind::kBatch}});
      }
    }
    if (rules_.has_tensor_patterns()) resolve_marks(program.entries[e], facts, given);
  }
  resolve_variables(program, facts, entries, given);
  for (const Variable& variable : program.variables)
    names.insert(names.end(), variable.names.begin(), variable.names.end());
  for (const HostState& state : program.host_state) names.push_back(state.name);
  rules_.check_all_matched(names, false);
  in_graph_.add_to(given, facts);
  if (!ops_.empty()) given.ops = ops_.resolve(NamedOps(facts, signature_numbers(entries)), facts);
  return given;
}

UpdateRequest UserLayouts::update_request(const Program& program) const {
  UpdateRequest request = update_;
  for (const NamePattern& pattern : kept_) {
    const size_t before = request.kept.size();
    for (int v = 0; v < std::ssize(program.variables); ++v) {
      if (pattern.matches_any(program.variables[v].names)) request.kept.push_back(v);
    }
    if (request.kept.size() > before) continue;
    const auto names =
        mapped(program.variables, [](const auto& v) { return std::string_view(v.name); });
    fail("the pattern '{}' matches no variable{}", pattern.text(),
         suggestion(pattern.text(), names));
  }
  return request;
}

}  // namespace graphshard
