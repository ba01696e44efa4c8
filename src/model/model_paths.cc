#include "model/model_paths.h"

#include "model/file_format.h"
#include "model/text_protobuf.h"
#include "support/encoding.h"
#include "support/error.h"
#include "support/glob.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

// A V1 checkpoint in shards has the files PREFIX-00000-of-00002 and so on. TensorFlow names it by a
// pattern, with question marks for the first number.
constexpr std::string_view kShardEnding = "-00000-of-00000";

bool has_shard_ending(std::string_view name) {
  return Glob("*-[0-9?][0-9?][0-9?][0-9?][0-9?]-of-[0-9][0-9][0-9][0-9][0-9]").matches(name) &&
         !name.substr(0, name.size() - kShardEnding.size()).ends_with(".data");
}

std::string pattern_of_shard(std::string name) {
  return name.replace(name.size() - kShardEnding.size() + 1, 5, 5, '?');
}

std::vector<std::string> sorted_names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder, missing)) {
    names.push_back(entry.path().filename().string());
  }
  std::ranges::sort(names);
  return names;
}

// `prefix` may be the pattern, or lack the ending.
std::vector<fs::path> v1_shards(const fs::path& prefix) {
  const std::string given = prefix.filename().string();
  std::vector<fs::path> shards;
  for (const std::string& name : sorted_names_in(prefix.parent_path())) {
    if (has_shard_ending(name) && (pattern_of_shard(name) == given ||
                                   name.substr(0, name.size() - kShardEnding.size()) == given))
      shards.push_back(prefix.parent_path() / name);
  }
  return shards;
}

// The name under which TensorFlow restores the checkpoint.
fs::path with_shard_pattern(const fs::path& prefix) {
  if (fs::exists(prefix.string() + ".index") || fs::is_regular_file(prefix)) return prefix;
  const std::vector<fs::path> shards = v1_shards(prefix);
  if (shards.empty()) return prefix;
  const std::string pattern = pattern_of_shard(shards[0].string());
  const int64_t count = parse_integer(pattern.substr(pattern.size() - 5)).value_or(0);
  if (count != std::ssize(shards))
    fail("the checkpoint {} must have {} file(s), but {} are there", pattern, count, shards.size());
  return pattern;
}

// The newest one, by the `checkpoint` file that TensorFlow's savers keep.
std::optional<fs::path> checkpoint_named_in(const fs::path& folder) {
  if (!fs::is_regular_file(folder / "checkpoint")) return std::nullopt;
  std::string state;
  try {
    state = checkpoint_state_to_wire(read_text_file(folder / "checkpoint"));
  } catch (const Error&) {
    return std::nullopt;  // It is needed only to choose among several, which is then an error.
  }
  // The path may be that of another machine, and of Windows.
  const std::string_view path = bytes_field(state, 1);
  const fs::path prefix = folder / path.substr(path.find_last_of("/\\") + 1);
  return checkpoint_files(prefix).empty() ? std::nullopt : std::optional(prefix);
}

fs::path checkpoint_in(const fs::path& folder) {
  if (const std::optional<fs::path> newest = checkpoint_named_in(folder)) return *newest;
  if (fs::exists(folder / "variables/variables.index")) return folder / "variables/variables";
  std::vector<std::string> prefixes;
  for (const std::string& name : sorted_names_in(folder)) {
    if (name.ends_with(".index")) prefixes.push_back(fs::path(name).stem().string());
    if (has_shard_ending(name) && name.find("-00000-of-") != std::string::npos)
      prefixes.push_back(name.substr(0, name.size() - kShardEnding.size()));
  }
  if (prefixes.empty())
    fail("the folder {} holds no checkpoint in TensorFlow's format", folder.string());
  if (prefixes.size() > 1) {
    fail(
        "the folder {} holds several checkpoints, and no readable `checkpoint` file picks one; "
        "name one of {}",
        folder.string(), join(prefixes, ", "));
  }
  return folder / prefixes[0];
}

}  // namespace

std::optional<fs::path> saved_model_file_in(const fs::path& folder) {
  for (const char* name :
       {"saved_model.pb", "saved_model.pbtxt", "saved_model.pb.gz", "saved_model.pbtxt.gz"}) {
    if (fs::is_regular_file(folder / name)) return folder / name;
  }
  return std::nullopt;
}

fs::path find_model_file(const fs::path& path) {
  if (!fs::exists(path)) fail("{}: there is no such file or folder", path.string());
  if (!fs::is_directory(path)) return path;
  if (const std::optional<fs::path> file = saved_model_file_in(path)) return *file;
  std::optional<std::pair<int64_t, fs::path>> newest;
  for (const std::string& name : sorted_names_in(path)) {
    const std::optional<int64_t> version = parse_integer(name);
    const std::optional<fs::path> file = version ? saved_model_file_in(path / name) : std::nullopt;
    if (file && (!newest || *version > newest->first)) newest.emplace(*version, *file);
  }
  if (newest) return newest->second;
  // As the `save_pretrained` of transformers writes it.
  if (fs::is_directory(fs::symlink_status(path / "saved_model")))
    return find_model_file(path / "saved_model");
  if (fs::exists(path / kManifestFile)) {
    fail(
        "{}: the folder holds StableHLO, which only graphshard.load and verify open. Give the "
        "original",
        path.string());
  }
  if (fs::exists(path / "config.json")) {
    fail(
        "{}: the folder holds a model's settings, but no graph. Save it with save_pretrained(..., "
        "saved_model=True), "
        "or give the model itself to graphshard.shard in Python",
        path.string());
  }
  fail("{}: the folder holds no saved_model.pb and no numbered versions", path.string());
}

fs::path find_checkpoint(const fs::path& path) {
  if (fs::exists(path.string() + ".index")) return path;
  if (fs::is_directory(path)) return with_shard_pattern(checkpoint_in(path));
  const std::string extension = path.extension().string();
  const bool is_part =
      extension == ".index" || extension == ".meta" || extension.starts_with(".data-");
  fs::path prefix = is_part ? fs::path(path).replace_extension() : path;
  if (has_shard_ending(prefix.filename().string())) prefix = pattern_of_shard(prefix.string());
  if (checkpoint_files(prefix).empty()) {
    fail("there is no checkpoint at {}: {}.index is missing", path.string(), prefix.string());
  }
  if (!fs::exists(prefix.string() + ".index") && fs::is_regular_file(prefix))
    require_checkpoint_format(prefix);
  return with_shard_pattern(prefix);
}

std::vector<fs::path> checkpoint_files(const fs::path& prefix) {
  const std::string stem = prefix.filename().string();
  if (!fs::exists(prefix.string() + ".index")) {
    return fs::is_regular_file(prefix) ? std::vector{prefix} : v1_shards(prefix);
  }
  std::vector<fs::path> files;
  for (const std::string& name : sorted_names_in(prefix.parent_path())) {
    const bool is_shard =
        name.starts_with(stem) && Glob(".data-*-of-*[0-9]").matches(name.substr(stem.size()));
    if (is_shard || name == stem + ".index") files.push_back(prefix.parent_path() / name);
  }
  return files;
}

}  // namespace graphshard
