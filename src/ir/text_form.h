// The `.gs` text form: one node to a line. docs/text-form.md describes it.
#pragma once

#include <string>
#include <string_view>

#include "ir/module.h"

namespace graphshard {

inline constexpr int kTextFormVersion = 1;

std::string print_text_form(Module& module);

// Fills an empty module. Errors give the line.
void parse_text_form(std::string_view text, Module& module);

}  // namespace graphshard
