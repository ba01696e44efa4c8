#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "ir/types.h"

namespace graphshard {

// Whether it has no index: each of its files is then a table of tensors.
bool is_v1_checkpoint(const std::filesystem::path& prefix);

// By key. It reads no tensor.
std::map<std::string, StaticShape> checkpoint_shapes(const std::filesystem::path& prefix);

// Writes it in the V2 format, the only one that every loader finds in a SavedModel.
void convert_v1_checkpoint(const std::filesystem::path& prefix, const std::filesystem::path& to);

}  // namespace graphshard
