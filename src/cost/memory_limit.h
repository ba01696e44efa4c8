#pragma once

#include <span>
#include <string_view>

#include "cost/estimate.h"

namespace graphshard {

// "16GiB", "1.5 GB" or a number of bytes. Anything else is a UsageError.
double parse_memory_size(std::string_view text);

// These raise an Error if a call would pass `most_bytes`, unless that is 0. It says what would do,
// and what takes the memory. The first is for the smallest plan that a search found.
void check_found_plan(std::span<const Estimate> calls, double most_bytes,
                      const LocalProgram& program, const std::string& assumed);
// `flags_that_fit` gives "" if there are none.
void check_given_plan(std::span<const Estimate> calls, double most_bytes,
                      const LocalProgram& program, const std::string& assumed,
                      const std::function<std::string()>& flags_that_fit);

}  // namespace graphshard
