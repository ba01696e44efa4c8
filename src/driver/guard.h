#pragma once

#include <functional>
#include <string>

namespace graphshard {

// Runs work on the model at `path`. Whatever goes wrong in it comes out as an Error that begins
// with that path, or as a UsageError: damaged bytes, which may show late since attrs and functions
// are decoded on demand, faults of the file system, and lack of memory.
void guard_errors(const std::string& path, const std::function<void()>& work);

}  // namespace graphshard
