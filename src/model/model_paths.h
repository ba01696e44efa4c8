// Where the parts of a model lie on disk.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace graphshard {

// Of the folder that --emit stablehlo writes.
inline constexpr std::string_view kManifestFile = "graphshard_stablehlo.json";
inline constexpr std::string_view kModulesFolder = "stablehlo";

std::optional<std::filesystem::path> saved_model_file_in(const std::filesystem::path& folder);

// The file that holds the graph: `path` itself, the one in that SavedModel folder, or the one in
// its highest numbered version. Such versions may lie in a folder `saved_model`.
std::filesystem::path find_model_file(const std::filesystem::path& path);

// A checkpoint's prefix, from that prefix, one of its files, or the folder that holds it. For
// a V1 checkpoint in shards, it is the pattern that TensorFlow takes.
std::filesystem::path find_checkpoint(const std::filesystem::path& path);

// The index and the data shards of a checkpoint, or the files of the V1 format, in order of
// name. Empty if there is no checkpoint at `prefix`.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& prefix);

}  // namespace graphshard
