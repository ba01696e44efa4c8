#include "driver/planning_sizes.h"

#include <set>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

std::optional<int64_t> parse_size(std::string_view text) {
  const int64_t size = parse_integer(trim(text)).value_or(0);
  return size < 1 || size > INT32_MAX ? std::nullopt : std::optional(size);
}

void state_sizes(Program& program, std::span<const EntryPoint> entries, std::string_view text) {
  const size_t equals = text.rfind('=');
  const std::string_view key = equals == std::string_view::npos ? "" : trim(text.substr(0, equals));
  std::vector<int64_t> sizes;
  for (const std::string_view piece : split(text.substr(equals + 1), ',')) {
    if (!parse_size(piece))
      fail_usage("--sizes takes sizes such as 8,2048 or ids=8,2048, not '{}'", text);
    sizes.push_back(*parse_size(piece));
  }
  std::vector<std::string_view> keys;
  int64_t most_open = 0;
  for (size_t e = 0; e < entries.size(); ++e) {
    for (size_t i = 0; i < entries[e].inputs.size(); ++i) {
      const EntryPoint::Input& input = entries[e].inputs[i];
      if (!input.key.empty()) keys.push_back(input.key);
      if (!input.feed.shape.dims || (!key.empty() && key != input.key)) continue;
      most_open = std::max<int64_t>(most_open, std::ranges::count(*input.feed.shape.dims, -1));
      program.entries[e].function->args()[i]->set_attr(kTypicalSizesAttr, attr::integers(sizes));
    }
  }
  if (!key.empty() && !is_one_of(key, keys))
    fail_usage("--sizes names '{}', which is no input{}", key, suggestion(key, keys));
  if (std::ssize(sizes) > most_open) {
    fail_usage("--sizes {} gives {} size(s), but {} has at most {} open dimension(s)", text,
               sizes.size(), key.empty() ? "an input" : "that input", most_open);
  }
}

}  // namespace

void state_planning_sizes(Program& program, std::span<const EntryPoint> entries,
                          const EntryOptions& options) {
  std::vector<std::string> sizes = options.sizes;
  std::stable_partition(sizes.begin(), sizes.end(), [](const std::string& text) {
    return text.find('=') == std::string::npos;
  });
  for (const std::string& text : sizes) state_sizes(program, entries, text);
  if (options.batch.empty()) return;
  const std::optional<int64_t> batch = parse_size(options.batch);
  if (!batch) fail_usage("--batch takes a size such as 256, not '{}'", options.batch);
  for (const Entry& entry : program.entries) {
    for (Node* arg : entry.function->args()) arg->set_attr(kTypicalSizeAttr, attr::integer(*batch));
  }
}

std::string assumed_sizes(const ProgramFacts& facts, std::span<const EntryPoint> entries) {
  std::set<std::string> inputs;
  for (size_t e = 0; e < entries.size(); ++e) {
    for (size_t i = 0; i < entries[e].inputs.size(); ++i) {
      const Dims& sizes = facts.of(facts.program().entries[e].function->args()[i]->output()).dims;
      if (entries[e].inputs[i].key.empty() || all_static(sizes)) continue;
      const auto taken = [&](Dim size) {
        return static_cast<int64_t>(facts.symbols().estimate(size));
      };
      inputs.insert(fmt::format("'{}' {}", entries[e].inputs[i].key,
                                StaticShape::of(mapped(sizes, taken)).to_string()));
    }
  }
  if (inputs.empty()) return "";
  return fmt::format("the open sizes were assumed to be {}; --sizes gives others",
                     join(inputs, ", "));
}

}  // namespace graphshard
