#pragma once

#include <string>
#include <string_view>

namespace graphshard {

bool is_gzipped(std::string_view bytes);
// Refuses to produce more than `limit` bytes.
std::string gunzip(std::string_view bytes, size_t limit);

// Judged by the first bytes: UTF-16, or no control characters but white space.
bool looks_like_text(std::string_view bytes);

// UTF-8 with "\n" line ends, from UTF-8 or UTF-16 with or without a byte-order mark, and from
// "\r\n" or "\r" line ends.
std::string decode_text(std::string_view bytes);

}  // namespace graphshard
