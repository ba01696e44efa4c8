#include "sharding/layout_rules.h"

#include "support/error.h"
#include "support/text.h"

namespace graphshard {

bool LayoutRules::Entry::names_tensors() const {
  return split_tensor_name(pattern.text()).first != pattern.text();
}

void LayoutRules::add(std::string_view text, const Mesh& mesh) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos || trim(text.substr(0, equals)).empty()) {
    fail_usage(
        "the layout '{}' cannot be read: write it as PATTERN=SPEC, such as 'dense*/kernel=_,model'",
        text);
  }
  Entry entry{std::string(text), NamePattern(trim(text.substr(0, equals))), {}};
  entry.layout = Layout::parse(text.substr(equals + 1), mesh, &entry.rank);
  for (const std::string_view kind : {kInputsOnly, kVariablesOnly, kTablesOnly}) {
    if (entry.pattern.text().starts_with(kind))
      entry.after_kind.emplace(entry.pattern.text().substr(kind.size()));
  }
  entries_.push_back(std::move(entry));
}

int LayoutRules::match(std::span<const std::string> names, std::string_view kind) {
  int last = -1;
  for (int i = 0; i < std::ssize(entries_); ++i) {
    Entry& entry = entries_[i];
    if (entry.names_tensors() != kind.empty()) continue;
    const bool names_kind =
        !kind.empty() && entry.after_kind && entry.pattern.text().starts_with(kind);
    // A pattern for variables must not split a table by chance.
    if (kind == kTablesOnly && !names_kind) continue;
    if (!entry.pattern.matches_any(names) && !(names_kind && entry.after_kind->matches_any(names)))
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

void LayoutRules::check_all_matched(const std::vector<std::string_view>& names,
                                    bool is_tensor) const {
  for (const Entry& entry : entries_) {
    if (entry.was_matched || entry.names_tensors() != is_tensor) continue;
    fail("the layout pattern '{}' matches no {}{}", entry.pattern.text(),
         is_tensor                                       ? "tensor"
         : entry.pattern.text().starts_with(kTablesOnly) ? "hash table"
                                                         : "input, variable or checkpoint key",
         suggestion(entry.pattern.text(), names));
  }
}

}  // namespace graphshard
