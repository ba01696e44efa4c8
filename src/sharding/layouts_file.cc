#include "sharding/layouts_file.h"

#include <absl/strings/str_replace.h>
#include <zlib.h>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kVersionLine = "graphshard layouts ";
constexpr const char* kRulesHeading = "Inputs and variables, from which all else follows.";
// Version 0.1 wrote this heading, and no checksum.
constexpr const char* kFirstRulesHeading = "Inputs and variables. All else follows from them.";

std::string checksum_line(std::string_view text) {
  return fmt::format("\n# --save-layouts replaces this file unless it has been edited: {:08x}\n",
                     crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size()));
}

// The keywords that came with version 3.
bool take_step_line(LayoutsFile& file, std::string_view keyword, const LayoutsFile::Line& rest) {
  if (keyword == "micro-batches") {
    file.micro_batches = rest;
  } else if (keyword == "recompute") {
    file.recomputation = rest;
  } else if (keyword == "pipeline") {
    file.pipeline = rest;
  } else if (keyword == "interleave") {
    file.interleaving = rest;
  } else if (keyword == "stage") {
    file.stages.push_back(rest);
  } else if (keyword == "shard-sequence") {
    file.sequence_axes = rest;
  } else {
    return false;
  }
  return true;
}

// From version 2 on, a line may begin with a keyword.
bool take_keyword_line(LayoutsFile& file, const LayoutsFile::Line& line) {
  const std::string_view text = line.text;
  const std::string_view keyword = text.substr(0, text.find_first_of(" \t"));
  const LayoutsFile::Line rest{std::string(trim(text.substr(keyword.size()))), line.number};
  // An input may be called `mesh`.
  if (file.version < 2 || rest.text.starts_with('=')) return false;
  if (keyword == "shard-update" || keyword == "shard-weights") {
    file.sharding = keyword == "shard-update" ? StateSharding::kUpdate : StateSharding::kWeights;
    file.sharding_axes = rest;
  } else if (keyword == "mesh") {
    file.mesh = rest;
  } else if (keyword == "keep" || keyword == "op") {
    (keyword == "keep" ? file.kept : file.ops).push_back(rest);
  } else {
    return file.version >= 3 && take_step_line(file, keyword, rest);
  }
  return true;
}

void add_section(std::string& text, std::string_view comment, std::string_view keyword,
                 const std::vector<LayoutsFile::Line>& lines) {
  if (!lines.empty()) text += fmt::format("\n# {}\n", comment);
  for (const LayoutsFile::Line& line : lines)
    text += fmt::format("{}\n", trim(fmt::format("{} {}", keyword, line.text)));
}

void add_line(std::string& text, std::string_view comment, std::string_view keyword,
              const std::optional<LayoutsFile::Line>& line) {
  if (line) add_section(text, comment, keyword, {*line});
}

}  // namespace

LayoutsFile LayoutsFile::parse(std::string_view text, std::string_view path) {
  LayoutsFile file{.path = std::string(path), .version = 1};
  int number = 0;
  const std::string spaced = plain_spaces(text);
  for (const std::string_view whole : split(spaced, '\n')) {
    const Line line{std::string(trim(whole.substr(0, whole.find('#')))), ++number};
    if (line.text.starts_with(kVersionLine)) {
      const std::string_view version =
          trim(std::string_view(line.text).substr(kVersionLine.size()));
      file.version = version.size() == 1 ? version[0] - '0' : 0;
      if (file.version < 1 || file.version > kNewestVersion)
        fail_usage("{}:{}: version {} of the format needs a newer graphshard", path, number,
                   version);
    } else if (!line.text.empty() && !take_keyword_line(file, line)) {
      file.rules.push_back(line);
    }
  }
  return file;
}

std::string LayoutsFile::to_text() const {
  std::string text = fmt::format("{}{}\nmesh {}\n", kVersionLine, version, mesh.text);
  add_section(text, kRulesHeading, "", rules);
  if (sharding == StateSharding::kUpdate)
    add_section(text, "Optimizer slots are split further.", "shard-update", {sharding_axes});
  if (sharding == StateSharding::kWeights)
    add_section(text, "Weights and slots are split further.", "shard-weights", {sharding_axes});
  add_section(text, "These are not split further.", "keep", kept);
  if (!sequence_axes.text.empty()) {
    add_section(text, "Activations that would be replicated are split along the sequence.",
                "shard-sequence", {sequence_axes});
  }
  add_line(text, "Each device works through its rows in so many pieces.", "micro-batches",
           micro_batches);
  add_line(text, "Activations are computed again, but for about this share of them.", "recompute",
           recomputation);
  add_line(text, "This axis holds stages.", "pipeline", pipeline);
  add_line(text, "Each stage has so many runs of layers.", "interleave", interleaving);
  add_section(text, "The variables' stages, which the ops follow.", "stage", stages);
  add_section(text, "Ops that are split otherwise than would follow: operands -> results.", "op",
              ops);
  return text;
}

LayoutsFile::Line LayoutsFile::rule_line(std::string_view flag) {
  const std::string rule = plain_spaces(trim(flag));
  const std::string_view pattern = trim(std::string_view(rule).substr(0, rule.rfind('=')));
  Line line{absl::StrReplaceAll(printable(pattern), {{"#", hex_escaped("#")}})};
  // What follows the pattern has been parsed, so its control characters are all white space.
  for (const char c : rule.substr(pattern.size())) line.text += std::max(c, ' ');
  LayoutsFile unused;
  if (line.text.starts_with(kVersionLine) || take_keyword_line(unused, line))
    line.text.replace(0, 1, hex_escaped(pattern.substr(0, 1)));
  return line;
}

std::string LayoutsFile::to_saved_text() const {
  const std::string text = to_text();
  return text + checksum_line(text);
}

bool LayoutsFile::is_as_saved(std::string_view text) {
  if (!text.starts_with(kVersionLine)) return false;
  const std::string_view body = text.substr(0, text.rfind("\n#"));
  if (text.substr(body.size()) == checksum_line(body)) return true;
  if (!text.starts_with(fmt::format("{}2\n", kVersionLine))) return false;
  try {
    return text ==
           absl::StrReplaceAll(parse(text, "").to_text(), {{kRulesHeading, kFirstRulesHeading}});
  } catch (const UsageError&) {
    return false;
  }
}

void LayoutsFile::read(const Line& line,
                       const std::function<void(std::string_view)>& action) const {
  try {
    action(line.text);
  } catch (const UsageError& error) {
    fail_usage("{}:{}: {}", path, line.number, error.what());
  }
}

}  // namespace graphshard
