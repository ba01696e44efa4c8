#include "sharding/layout_rules.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {

bool LayoutRules::Entry::names_tensors() const {
  return split_tensor_name(pattern).first != pattern;
}

void LayoutRules::add(std::string_view text, const Mesh& mesh) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos || trim(text.substr(0, equals)).empty()) {
    fail_usage(
        "the layout '{}' cannot be read: write it as PATTERN=SPEC, such as 'dense*/kernel=_,model'",
        text);
  }
  Entry entry{std::string(text), std::string(trim(text.substr(0, equals))), {}};
  entry.layout = Layout::parse(text.substr(equals + 1), mesh, &entry.rank);
  entries_.push_back(std::move(entry));
}

void LayoutRules::add_lines(std::string_view text, const Mesh& mesh, std::string_view file) {
  constexpr std::string_view kVersionLine = "graphshard layouts ";
  int number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++number;
    line = trim(line.substr(0, line.find('#')));
    try {
      if (line.starts_with(kVersionLine) && line.substr(kVersionLine.size()) != "1") {
        fail_usage("version {} of the format needs a newer graphshard",
                   line.substr(kVersionLine.size()));
      }
      if (!line.empty() && !line.starts_with(kVersionLine)) add(line, mesh);
    } catch (const UsageError& error) {
      fail_usage("{}:{}: {}", file, number, error.what());
    }
  }
}

bool LayoutRules::has_tensor_patterns() const {
  return std::any_of(entries_.begin(), entries_.end(),
                     [](const Entry& entry) { return entry.names_tensors(); });
}

int LayoutRules::match(std::span<const std::string> names, bool is_tensor) {
  int last = -1;
  for (int i = 0; i < std::ssize(entries_); ++i) {
    Entry& entry = entries_[i];
    const auto matches = [&](const std::string& name) {
      return name == entry.pattern || glob_matches(entry.pattern, name);
    };
    if (entry.names_tensors() != is_tensor || std::none_of(names.begin(), names.end(), matches))
      continue;
    entry.was_matched = true;
    last = i;
  }
  return last;
}

const Layout& LayoutRules::layout_for(int rule, std::string_view name,
                                      const StaticShape& shape) const {
  const Entry& entry = entries_[rule];
  if (!shape.dims && entry.rank > 0) {
    fail("the layout '{}' cannot split '{}', whose rank is unknown (--input-shape pins an input's)",
         entry.text, name);
  }
  if (shape.dims && std::ssize(*shape.dims) < entry.rank) {
    fail("the layout '{}' splits dimension {} of '{}', which has the shape {}", entry.text,
         entry.rank - 1, name, shape.to_string());
  }
  return entry.layout;
}

void LayoutRules::check_all_matched(const std::vector<std::string>& names, bool is_tensor) const {
  for (const Entry& entry : entries_) {
    if (entry.was_matched || entry.names_tensors() != is_tensor) continue;
    fail("the layout pattern '{}' matches no {}{}", entry.pattern,
         is_tensor ? "tensor" : "input, variable or checkpoint key",
         suggestion(entry.pattern, std::vector<std::string_view>(names.begin(), names.end())));
  }
}

}  // namespace graphshard
