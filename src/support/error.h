#pragma once

#include <fmt/core.h>

#include "graphshard/error.h"

namespace graphshard {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

// For what only a fault in graphshard can break.
inline void expect(bool holds, const char* what) {
  if (!holds) fail("internal error: expected {}", what);
}

}  // namespace graphshard
