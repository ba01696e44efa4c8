#include "support/text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

namespace graphshard {
namespace {

// Matches one character against the pattern's element at `at`, and moves `at` past that element.
bool element_matches(std::string_view pattern, size_t& at, char c) {
  const size_t close = pattern[at] == '[' ? pattern.find(']', at + 2) : std::string_view::npos;
  if (close == std::string_view::npos) {
    const char wanted = pattern[at++];
    return wanted == '?' || wanted == c;
  }
  std::string_view set = pattern.substr(at + 1, close - at - 1);
  at = close + 1;
  const bool negated = set[0] == '!' || set[0] == '^';
  if (negated) set.remove_prefix(1);
  for (size_t i = 0; i < set.size(); ++i) {
    const char first = set[i];
    if (i + 2 < set.size() && set[i + 1] == '-') i += 2;
    if (first <= c && c <= set[i]) return !negated;
  }
  return negated;
}

// Edit distance, where a `*` in the pattern takes any text for free.
size_t distance(std::string_view pattern, std::string_view name) {
  std::vector<size_t> row(name.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : pattern) {
    size_t diagonal = row[0];
    if (c != '*') ++row[0];
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t above = row[j];
      const size_t changed = diagonal + (c == name[j - 1] || c == '?' ? 0 : 1);
      row[j] =
          c == '*' ? std::min(above, row[j - 1]) : std::min({above + 1, row[j - 1] + 1, changed});
      diagonal = above;
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t end = text.find(separator); end != std::string_view::npos;
       end = text.find(separator)) {
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  pieces.push_back(text);
  return pieces;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

bool glob_matches(std::string_view pattern, std::string_view name) {
  size_t at = 0;
  size_t after_star = std::string_view::npos;
  size_t star_took_until = 0;
  for (size_t i = 0; i < name.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      after_star = ++at;
      star_took_until = i;
    } else if (at < pattern.size() && element_matches(pattern, at, name[i])) {
      ++i;
    } else if (after_star != std::string_view::npos) {
      at = after_star;
      i = ++star_took_until;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

std::string suggestion(std::string_view wanted, std::span<const std::string_view> candidates) {
  constexpr size_t kShown = 3;
  constexpr size_t kLongestCompared = 200;
  std::vector<std::pair<size_t, std::string_view>> ranked;
  wanted = wanted.substr(0, kLongestCompared);
  const std::string anywhere = fmt::format("*{}*", wanted);
  for (const std::string_view name : candidates) {
    const std::string_view start = name.substr(0, kLongestCompared);
    // A match of part of a name costs a little more than one edit.
    ranked.emplace_back(std::min(2 * distance(wanted, start), 2 * distance(anywhere, start) + 3),
                        name);
  }
  std::sort(ranked.begin(), ranked.end());
  ranked.erase(std::unique(ranked.begin(), ranked.end()), ranked.end());
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(kShown, ranked.size()); ++i) {
    names.push_back(fmt::format("'{}'", ranked[i].second));
  }
  return names.empty() ? "" : fmt::format("; did you mean {}?", join(names, " or "));
}

std::string printable(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if ((byte < 0x20 && c != '\n') || byte == 0x7f) {
      safe += fmt::format("\\x{:02x}", byte);
    } else {
      safe += c;
    }
  }
  return safe;
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits[unit]);
}

}  // namespace graphshard
