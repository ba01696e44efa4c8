#include "autoshard/saved_layouts.h"

#include <absl/strings/str_replace.h>

#include "sharding/layout_rules.h"
#include "sharding/layouts_file.h"
#include "sharding/op_rules.h"
#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

using Names = std::vector<std::vector<std::string>>;

// Things by the text that is to follow their patterns, in the order in which they come.
class SpecGroups {
 public:
  void add(const std::string& spec, int thing) {
    const auto [entry, is_new] = numbers_.try_emplace(spec, groups_.size());
    if (is_new) groups_.emplace_back(spec, std::vector<int>());
    groups_[entry->second].second.push_back(thing);
  }

  // A pattern that would match one of `others` too gets the prefix `kind`.
  void write(const Names& things, std::vector<LayoutsFile::Line>& lines, const Names& others = {},
             std::string_view kind = {}) const {
    for (const auto& [spec, wanted] : groups_) {
      for (const std::string& text : patterns_for(things, wanted)) {
        const NamePattern pattern(text);
        const bool is_shared = std::ranges::any_of(
            others, [&](const auto& names) { return pattern.matches_any(names); });
        lines.push_back({fmt::format("{}{} = {}", is_shared ? kind : "", text, spec)});
      }
    }
  }

 private:
  std::vector<std::pair<std::string, std::vector<int>>> groups_;
  absl::flat_hash_map<std::string, size_t> numbers_;
};

Names names_of_variables(const Program& program) {
  Names things;
  for (const Variable& variable : program.variables) {
    std::vector<std::string>& names = things.emplace_back(variable.names);
    const auto own = std::ranges::find(names, variable.name);
    if (own != names.end()) std::rotate(names.begin(), own, own + 1);
  }
  return things;
}

void write_step(const Plan& plan, LayoutsFile& file) {
  using Line = LayoutsFile::Line;
  const StepPlan& step = plan.step;
  if (step.micro_batches > 1) file.micro_batches = Line{std::to_string(step.micro_batches)};
  if (step.kept_share) file.recomputation = Line{fmt::format("{}", *step.kept_share)};
  if (step.has_stages()) file.pipeline = Line{plan.mesh.axes()[step.stage_axis].name};
  if (step.interleaving > 1) file.interleaving = Line{std::to_string(step.interleaving)};
}

void write_stages(const Plan& plan, const Program& program, LayoutsFile& file) {
  SpecGroups stages;
  for (int stage = 0; stage < plan.step.num_stages(plan.mesh); ++stage) {
    for (int v = 0; v < std::ssize(program.variables); ++v) {
      if (plan.step.stage_of(v) == stage) stages.add(std::to_string(stage), v);
    }
  }
  stages.write(names_of_variables(program), file.stages);
}

// The same plan, as far as it splits anything.
Plan without_replicated(Plan plan) {
  const auto is_replicated = [](const auto& given) { return given.layout.is_replicated(); };
  std::erase_if(plan.given.tensors, is_replicated);
  std::erase_if(plan.given.variables, is_replicated);
  return plan;
}

LayoutsFile main_lines(const Plan& plan, const Program& program,
                       std::span<const KeyedInput> inputs) {
  LayoutsFile file{.mesh = {plan.mesh.to_string()},
                   .sharding = plan.update.sharding,
                   .sharding_axes = {plan.mesh.names_of(plan.update.axes)},
                   .sequence_axes = {plan.mesh.names_of(plan.given.sequence_axes)}};
  write_step(plan, file);
  const Names variables = names_of_variables(program);
  Names things;
  absl::flat_hash_map<std::string_view, int> keys;
  absl::flat_hash_map<Value, int> input_things;
  for (const KeyedInput& input : inputs) {
    const auto [entry, is_new] = keys.try_emplace(input.key, things.size());
    if (is_new) things.push_back({std::string(input.key)});
    input_things[input.value] = entry->second;
  }
  SpecGroups input_specs;
  SpecGroups variable_specs;
  for (const auto& [input, layout, source] : plan.given.tensors) {
    if (source.kind == LayoutSource::Kind::kSearch)
      input_specs.add(layout.to_string(plan.mesh), input_things.at(input));
  }
  for (const auto& [variable, layout, source] : plan.given.variables) {
    if (source.kind == LayoutSource::Kind::kSearch)
      variable_specs.add(layout.to_string(plan.mesh), variable);
  }
  input_specs.write(things, file.rules, variables, LayoutRules::kInputsOnly);
  variable_specs.write(variables, file.rules, things, LayoutRules::kVariablesOnly);
  return file;
}

void write_ops(const Plan& plan, const ProgramFacts& facts, std::span<const int> signatures,
               LayoutsFile& file) {
  if (plan.given.ops.empty()) return;
  absl::flat_hash_map<const Node*, const GivenLayouts::Op*> given;
  for (const GivenLayouts::Op& op : plan.given.ops) given[op.node] = &op;
  const NamedOps ops(facts, signatures);
  SpecGroups specs;
  for (int i = 0; i < std::ssize(ops.nodes); ++i) {
    if (const GivenLayouts::Op* op = value_or(given, ops.nodes[i]))
      specs.add(OpRules::describe(*op, facts, plan.mesh), i);
  }
  specs.write(ops.names, file.ops);
}

}  // namespace

std::string layouts_text(const Plan& plan, const ProgramFacts& facts,
                         std::span<const int> signatures, std::span<const KeyedInput> inputs,
                         std::span<const std::string> user_rules) {
  LayoutsFile file = main_lines(plan, facts.program(), inputs);
  for (const std::string& rule : user_rules) file.rules.push_back(LayoutsFile::rule_line(rule));
  for (const std::string& pattern :
       patterns_for(names_of_variables(facts.program()), plan.update.kept))
    file.kept.push_back({pattern});
  write_stages(plan, facts.program(), file);
  write_ops(plan, facts, signatures, file);
  return file.to_saved_text();
}

std::vector<std::string> outline_of(const Plan& plan, const Program& program,
                                    std::span<const KeyedInput> inputs) {
  std::vector<std::string> lines;
  try {
    const std::string text = main_lines(without_replicated(plan), program, inputs).to_text();
    for (const std::string_view line : split(text, '\n')) {
      if (!line.empty() && line[0] != '#') lines.emplace_back(line);
    }
    lines.erase(lines.begin());
  } catch (const Error& error) {
    // A plan that no layouts file can express is still valid.
    lines = {fmt::format("# {}", error.what())};
  }
  if (!plan.given.ops.empty())
    lines.push_back(
        fmt::format("# {} op(s) are split in ways of their own", plan.given.ops.size()));
  return lines;
}

std::string flags_of(const Plan& plan, const Program& program, std::span<const KeyedInput> inputs,
                     double most_bytes) {
  std::string flags = fmt::format("--mesh {}", plan.mesh.to_string());
  Plan weights = without_replicated(plan);
  weights.given.tensors.clear();
  try {
    for (const LayoutsFile::Line& rule : main_lines(weights, program, inputs).rules) {
      flags += fmt::format(" --layout '{}'",
                           absl::StrReplaceAll(rule.text, {{" = ", "="}, {"'", "'\\''"}}));
    }
  } catch (const Error&) {
    flags += " --layout ...";  // No pattern tells the weights apart.
  }
  if (plan.update.sharding == StateSharding::kUpdate) flags += " --shard-update";
  if (plan.update.sharding == StateSharding::kWeights) flags += " --shard-weights";
  const StepPlan& step = plan.step;
  if (step.has_stages()) flags += " --pipeline " + plan.mesh.axes()[step.stage_axis].name;
  if (step.micro_batches > 1) flags += fmt::format(" --micro-batches {}", step.micro_batches);
  if (step.kept_share) flags += " --recompute";
  if (step.kept_share > 0) flags += fmt::format(" --memory {:.0f}", most_bytes);
  return flags;
}

}  // namespace graphshard
