#include "model/packed_files.h"

#include "model/checkpoint_index.h"
#include "model/checkpoint_writer.h"
#include "model/model_paths.h"
#include "model/v1_checkpoint.h"
#include "support/error.h"
#include "support/files.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kAdviceToFollow = "give --follow-links";

[[noreturn]] void refuse_link(const fs::path& link, std::string_view advice) {
  fail(
      "{} leads through a symbolic link to {}, which is no part of the model. If that belongs in "
      "the output, {}",
      link.string(), fs::canonical(link).string(), advice);
}

bool reads_only_v1_checkpoints(const Model& model) {
  return std::ranges::any_of(model.module->graph().nodes(), [](const Node* node) {
    return node->is("Restore") || node->is("RestoreSlice");
  });
}

// The user named the prefix, so its links are followed. But a stranger's checkpoint may be named
// too: a data file that is a link must be the one that goes with the index.
void check_named_data_file(const fs::path& prefix, const CheckpointIndex& index, int64_t shard) {
  const fs::path file = index.data_file(shard);
  const fs::path folder = fs::absolute(prefix).parent_path();
  const bool is_in_store = !is_within(file, folder) && FolderBoundary(folder).holds(file);
  if (!fs::is_symlink(file) || is_in_store) return;
  fs::path beside_index = fs::canonical(prefix.string() + std::string(kIndexEnding));
  beside_index.replace_extension(file.extension());
  if (fs::canonical(file) == beside_index || index.describes_data_file(shard)) return;
  fail(
      "{} leads through a symbolic link to {}, which does not match the checksums in the "
      "checkpoint's index. If it does belong to it, give --follow-links",
      file.string(), fs::canonical(file).string());
}

}  // namespace

fs::path assets_folder_of(const Model& model) {
  return (model.folder.empty() ? model.file.parent_path() : model.folder) / "assets";
}

void check_links(const Model& model, bool with_checkpoint) {
  if (!model.given_folder.empty() && !FolderBoundary(model.given_folder).holds(model.file))
    refuse_link(model.file, "name that model itself, or give --follow-links");
  if (!with_checkpoint || model.checkpoint.empty() || model.given_checkpoint_folder.empty()) return;
  const FolderBoundary boundary(model.given_checkpoint_folder);
  for (const fs::path& file : checkpoint_files(model.checkpoint)) {
    if (fs::exists(file) && !boundary.holds(file))
      refuse_link(file, fmt::format("name it with --checkpoint {}", model.checkpoint.string()));
  }
}

PackedFiles::PackedFiles(const Model& model, const ModelDestination& destination)
    : model_(model), destination_(destination) {
  if (!destination.follow_links) check_links(model, /*with_checkpoint=*/true);
  folders_.insert("variables");
  if (!model.checkpoint.empty()) add_checkpoint();
  const fs::path home = assets_folder_of(model).parent_path();
  const FolderBoundary boundary(model.given_folder.empty() ? home : model.given_folder);
  for (const Asset& asset : model.all_assets()) add_named_asset(asset, boundary);
  // What else lies beside a lone file is the user's.
  if (model.folder.empty()) return;
  // TensorFlow Serving reads the last, and its warm-up requests from assets.extra.
  for (const char* name : {"assets", "assets.extra", "debug", "batching_params.pbtxt"})
    add_tree(home / name, name, boundary, /*is_needed=*/false);
  // Keras's record of its layers refers to the object graph.
  if (!model.object_graph.empty())
    add_tree(home / "keras_metadata.pb", "keras_metadata.pb", boundary, /*is_needed=*/false);
}

void PackedFiles::add_checkpoint() {
  const fs::path& prefix = model_.checkpoint;
  const std::string name = "variables/variables";
  const CheckpointIndex index(prefix);
  if (is_v1_checkpoint(prefix)) {
    converts_checkpoint_ = !fs::is_regular_file(prefix) || !reads_only_v1_checkpoints(model_);
    if (!converts_checkpoint_) files_[name] = fs::canonical(prefix);
    return;
  }
  files_[name + std::string(kIndexEnding)] =
      fs::canonical(prefix.string() + std::string(kIndexEnding));
  std::set<int64_t> shards;
  for (const auto& [key, tensor] : index.tensors()) {
    for (const DataRange& range : tensor.ranges) shards.insert(range.shard);
  }
  // One that holds only what the model does not restore may be absent.
  for (const int64_t shard : shards) {
    const fs::path file = index.data_file(shard);
    if (!fs::exists(file)) continue;
    if (model_.given_checkpoint_folder.empty() && !destination_.follow_links)
      check_named_data_file(prefix, index, shard);
    files_[name + file.extension().string()] = fs::canonical(file);
  }
  if (!shards.empty() && files_.size() == 1)
    fail("the checkpoint's data is missing: there is no {}",
         index.data_file(*shards.begin()).string());
}

void PackedFiles::add_named_asset(const Asset& asset, const FolderBoundary& boundary) {
  const fs::path name = without_trailing_slash(fs::path(asset.filename).lexically_normal());
  if (name.empty() || name.is_absolute() || *name.begin() == ".." || name == "." ||
      asset.filename.find('\0') != std::string::npos) {
    fail("the asset '{}' lies outside the model's assets folder", asset.filename);
  }
  folders_.insert(("assets" / name).parent_path());
  if (!asset.contents.empty()) return;
  const fs::path folder = assets_folder_of(model_);
  const fs::path file = folder / name;
  if (!fs::exists(file)) fail("the asset {} is missing", file.string());
  if (!model_.folder.empty()) return add_tree(file, "assets" / name, boundary, /*is_needed=*/true);
  // Of the folder around a lone file, only `assets` is the model's.
  if (fs::is_symlink(folder) && !destination_.follow_links) refuse_link(folder, kAdviceToFollow);
  add_tree(file, "assets" / name, FolderBoundary(folder), /*is_needed=*/true);
}

void PackedFiles::add_tree(const fs::path& from, const fs::path& name,
                           const FolderBoundary& boundary, bool is_needed) {
  if (files_.contains(name) || !fs::exists(fs::symlink_status(from))) return;
  std::error_code loop;
  if (!fs::exists(from, loop)) {
    left_out_.insert(name);
  } else if (!destination_.follow_links && !boundary.holds(from)) {
    if (is_needed) refuse_link(from, kAdviceToFollow);
    left_out_.insert(name);
  } else if (fs::is_regular_file(from)) {
    files_[name] = fs::canonical(from);
  } else if (fs::is_directory(from)) {
    // Links to folders can loop, or multiply the files.
    const fs::path place = fs::canonical(fs::absolute(from).parent_path()) / from.filename();
    if (fs::is_symlink(from) &&
        (is_within(place.parent_path(), from) || !followed_links_.insert(place).second)) {
      if (!folders_.contains(name)) left_out_.insert(name);
      return;
    }
    folders_.insert(name);
    const std::set<fs::path> entries(fs::directory_iterator(from), fs::directory_iterator{});
    for (const fs::path& entry : entries)
      add_tree(entry, name / entry.filename(), boundary, is_needed);
  } else if (is_needed) {
    fail("the asset {} is not a file", from.string());
  }
}

void PackedFiles::write(const fs::path& folder, const CopyProgress& progress) const {
  constexpr uint64_t kBytesBetweenReports = 8 << 20;
  uint64_t total = 0;
  for (const auto& [name, file] : files_) total += fs::file_size(file);
  if (converts_checkpoint_) {
    for (const fs::path& file : checkpoint_files(model_.checkpoint)) total += fs::file_size(file);
  }
  uint64_t done = 0;
  const CopyWatcher watcher = [&](uint64_t bytes) {
    const uint64_t before = std::exchange(done, done + bytes);
    if (progress && done / kBytesBetweenReports != before / kBytesBetweenReports)
      progress(std::min(done, total), total);
  };
  for (const fs::path& name : folders_) fs::create_directories(folder / name);
  for (const Asset& asset : model_.assets) {
    if (!asset.contents.empty()) write_file(folder / "assets" / asset.filename, asset.contents);
  }
  if (converts_checkpoint_)
    convert_v1_checkpoint(model_.checkpoint, folder / "variables/variables", watcher);
  for (const auto& [name, file] : files_) {
    // A save over the prefix replaces the data files, but writes into the index.
    const bool is_ours = model_.is_checkpoint_temporary && *name.begin() == "variables";
    const bool wants_link = (destination_.link || is_ours) && name.extension() != kIndexEnding;
    std::error_code cannot_link;
    if (wants_link) fs::create_hard_link(file, folder / name, cannot_link);
    if (!wants_link || cannot_link) copy_to_new_file(file, folder / name, watcher);
  }
}

std::vector<std::string> PackedFiles::notes() const {
  if (left_out_.empty()) return {};
  return {fmt::format(
      "{} symbolic link(s) that lead out of the model or nowhere are left out, such as {}",
      left_out_.size(), left_out_.begin()->string())};
}

}  // namespace graphshard
