#include "backend/stablehlo/obstacles.h"

#include <set>

#include "analysis/compiled.h"
#include "ir/diagnostics.h"
#include "ops/stablehlo/translation.h"
#include "ops/traits.h"
#include "support/text.h"

namespace graphshard::hlo {
namespace {

int stream_slot(Op& c) { return c.counter_slot(fmt::format("stream {}", c.integer(1))); }

// spmd/handlers/random.cc keeps its counts in a table. With another it asks whether signatures
// share an op's stream, which here they do, as in a Session.
const Translation* counting_translation(const Node& node) {
  static const Translations kRows = {
      {"MutableHashTableV2", +[](Op&) {}},
      {"HashTableV2", +[](Op&) {}},
      {"LookupTableImportV2", +[](Op&) {}},
      {"LookupTableSizeV2", +[](Op& c) { return c.code.integer(1, c.type()); }},
      {"LookupTableFindV2", +[](Op& c) { return c.state(stream_slot(c)).tensor; }},
      {"LookupTableInsertV2", +[](Op& c) { c.set_state(stream_slot(c), c[2]); }},
  };
  const auto row = std::ranges::find(kRows, node.op(), &Translation::ops);
  if (row == kRows.end()) return nullptr;
  const Node& table = node.num_inputs() > 0 ? *node.input(0).node : node;
  const bool is_ours = node.has_attr(kBookkeepingAttr) ||
                       table.attr("shared_name").string() == "graphshard/loader_probe";
  return is_ours ? &*row : nullptr;
}

bool is_string(DataType type) { return type == DataType::kString; }

// Empty if there is none.
std::string obstacle_in(const Node& node) {
  if (is_interface(node) || has_regions(node) || node.is(kShardIndexOp)) return {};
  const Translation* translation = is_collective(node) ? nullptr : translation_of(node);
  const bool passes_on = translation != nullptr && !has_trait(node, kReadsShape) &&
                         (translation->takes_padding() || has_trait(node, kAsserts));
  std::vector<DataType> types = types_of(node.inputs());
  types.insert(types.end(), node.output_types().begin(), node.output_types().end());
  for (const DataType type : types) {
    const bool is_container = type == DataType::kResource || type == DataType::kVariant;
    if (!is_supported(type) && !is_container && !(is_string(type) && passes_on))
      return fmt::format("XLA has no {} tensors", type_name(type));
  }
  if (is_compiled(node) && node.op().starts_with("StatelessRandom"))
    return "under jit_compile it draws other numbers than TensorFlow's kernel";
  if (translation != nullptr || is_collective(node)) return {};
  if (has_trait(node, kLookupTable)) return "XLA has no tables";
  if (has_trait(node, kDataDependentSize) || has_trait(node, kSelectsRows))
    return "its result's shape depends on the values of tensors";
  return node.is_stateful() ? "its effect needs TensorFlow" : "it has no translation";
}

bool only_spells(const Node& node) {
  return !node.is_stateful() && std::ranges::all_of(node.output_types(), is_string);
}

std::vector<const Node*> obstacles_within(const std::vector<Node*>& nodes) {
  std::vector<const Node*> found;
  any_within(nodes, [&](const Node& node) {
    if (!obstacle_in(node).empty()) found.push_back(&node);
    return false;
  });
  return found;
}

std::string feeds_for(const Node& node) {
  std::set<std::string> feeds;
  for (const Use use : data_uses(node)) {
    if (is_supported(use.value().type()) && obstacle_in(*use.user).empty())
      feeds.insert(fmt::format("--feed {}:{}", node.origin().node, use.value().index));
  }
  return join(feeds, " ");
}

}  // namespace

const Translation* translation_of(const Node& node) {
  const Translation* own = find_translation(node);
  return own != nullptr ? own : counting_translation(node);
}

absl::flat_hash_set<const Node*> nodes_to_leave_out(const Entry& entry) {
  absl::flat_hash_set<const Node*> left_out;
  for (Node* node : region_order(*entry.function)) {
    const std::vector<const Node*> obstacles = obstacles_within({node});
    left_out.insert(obstacles.begin(), obstacles.end());
    if (entry.is_signature) continue;
    const bool lacks_operand = std::ranges::any_of(
        node->inputs(), [&](Value input) { return left_out.contains(input.node); });
    if (lacks_operand ||
        !std::ranges::all_of(obstacles, [](const Node* each) { return only_spells(*each); }))
      left_out.insert(node);
  }
  return left_out;
}

std::string advice_for(const Node& node) {
  const std::string feeds = feeds_for(node);
  if (feeds.empty() || is_collective(node)) return {};
  return node.origin().function.empty() ? fmt::format("; {} cuts it off", feeds)
                                        : "; it lies in a function, where --feed cannot cut: "
                                          "export a signature that takes its result";
}

void refuse_obstacles(const LocalProgram& program) {
  std::vector<std::string> lines;
  absl::flat_hash_set<std::string> said;
  const auto say = [&](const std::string& subject, std::string line) {
    if (said.insert(subject).second) lines.push_back(std::move(line));
  };
  for (const Entry& entry : program.entries) {
    if (!entry.is_signature) continue;
    const std::vector<const Node*> obstacles = obstacles_within(region_order(*entry.function));
    const auto has_no_tensor = [](const Node* result) {
      return !is_supported(result->input(0).type());
    };
    const std::vector<Node*> results = filtered(entry.function->results(), has_no_tensor);
    if (results.empty() &&
        std::ranges::all_of(obstacles, [](const Node* node) { return only_spells(*node); }))
      continue;
    for (const Node* node : obstacles) {
      if (!is_collective(*node))
        say(describe(*node),
            fmt::format("{}: {}{}", describe(*node), obstacle_in(*node), advice_for(*node)));
    }
    for (const Node* result : results) {
      say(entry.key,
          fmt::format("the signature '{}' has a {} result; --fetch or --signature leaves it out",
                      entry.key, type_name(result->input(0).type())));
    }
  }
  if (!lines.empty())
    throw_error("XLA cannot run all of the model, so --emit stablehlo is refused", lines);
}

}  // namespace graphshard::hlo
