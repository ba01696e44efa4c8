#pragma once

#include "sharding/layout.h"
#include "sharding/name_pattern.h"

namespace graphshard {

// The user's "PATTERN=SPEC" lines. The last that matches wins.
class LayoutRules {
 public:
  // A pattern that begins so names nothing of the other kind.
  static constexpr std::string_view kInputsOnly = "input:";
  static constexpr std::string_view kVariablesOnly = "variable:";
  static constexpr std::string_view kTablesOnly = "table:";

  struct Entry {
    std::string text;
    NamePattern pattern;
    Layout layout;
    int rank = 0;  // The least that a tensor needs for it.
    bool was_matched = false;
    // What follows such a beginning.
    std::optional<NamePattern> after_kind = {};

    // It ends in ":N", and so names tensors rather than inputs and variables.
    bool names_tensors() const;
  };

  void add(std::string_view text, const Mesh& mesh);
  int size() const { return static_cast<int>(entries_.size()); }
  std::vector<std::string> texts() const { return mapped(entries_, &Entry::text); }

  bool has_tensor_patterns() const { return std::ranges::any_of(entries_, &Entry::names_tensors); }
  // The number of the rule for something that goes by these names, or -1. Its `kind` is
  // one of those above, or empty for a tensor.
  int match(std::span<const std::string> names, std::string_view kind = {});
  bool suits(int rule, const StaticShape& shape) const {
    return !shape.dims || std::ssize(*shape.dims) >= entries_[rule].rank;
  }
  // An error if it does not suit this shape.
  const Layout& layout_for(int rule, std::string_view name, const StaticShape& shape) const;
  std::string_view text_of(int rule) const { return entries_[rule].text; }
  // An error, with the nearest of `names`, if a rule has matched nothing.
  void check_all_matched(const std::vector<std::string_view>& names, bool is_tensor) const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace graphshard
