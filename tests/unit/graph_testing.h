// For tests that are written as `.gs` graphs; docs/text-form.md describes the form.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "graphshard/error.h"
#include "ir/module.h"
#include "ir/text_form.h"
#include "ir/verifier.h"
#include "passes/pass_manager.h"

namespace graphshard {

inline std::unique_ptr<Module> parse_graph(std::string_view text) {
  auto module = std::make_unique<Module>();
  parse_text_form(text, *module);
  return module;
}

// The text as it is printed, to compare with a printed module.
inline std::string canonical(std::string_view text) { return print_text_form(*parse_graph(text)); }

// The module after one pass, verified.
inline std::unique_ptr<Module> after_pass(void (*pass)(Module&, const PassOptions&),
                                          std::string_view text, const PassOptions& options = {}) {
  std::unique_ptr<Module> module = parse_graph(text);
  pass(*module, options);
  verify_module(*module);
  return module;
}

// The message of the Error that `action` raises.
inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

// EXPECT_TRUE(contains(error_of(...), "cycle"));
inline testing::AssertionResult contains(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in:\n" << text;
}

}  // namespace graphshard
