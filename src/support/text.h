#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace graphshard {

// Empty pieces are kept: "a,,b" has three.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string_view trim(std::string_view text);
std::optional<int64_t> parse_integer(std::string_view text);

template <typename Range>
std::string join(const Range& pieces, std::string_view separator) {
  std::string text;
  bool first = true;
  for (const auto& piece : pieces) {
    if (!first) text += separator;
    text += piece;
    first = false;
  }
  return text;
}

// Shell-style match of the whole name: `*`, `?`, `[abc]`, `[a-z]`, `[!a]`.
bool glob_matches(std::string_view pattern, std::string_view name);

// "; did you mean 'a' or 'b'?" with the candidates nearest to `wanted`, or "" if there are none.
std::string suggestion(std::string_view wanted, std::span<const std::string_view> candidates);

// Text from a model with its control characters escaped, so that it cannot drive a terminal.
std::string printable(std::string_view text);

// "1.5 MiB".
std::string format_bytes(double bytes);

}  // namespace graphshard
