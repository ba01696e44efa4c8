#include "model/destination.h"

#include <absl/strings/ascii.h>

#include <array>

#include "model/model_paths.h"
#include "model/packed_files.h"
#include "support/error.h"
#include "support/files.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

std::string lower_case_extension(const ModelDestination& destination) {
  return absl::AsciiStrToLower(fs::path(destination.path).extension().string());
}

bool is_part_of_saved_model(std::string_view name) {
  constexpr std::array<std::string_view, 12> kParts = {"saved_model.pb",    "saved_model.pbtxt",
                                                       "saved_model.pb.gz", "saved_model.pbtxt.gz",
                                                       "saved_model.cpb",   "fingerprint.pb",
                                                       "keras_metadata.pb", "tfhub_module.pb",
                                                       "variables",         "assets",
                                                       "assets.extra",      "debug"};
  return is_one_of(name, kParts) || name == kManifestFile;
}

// Empty if --force may replace it.
std::string_view reason_to_spare(const ModelDestination& destination) {
  const fs::path out = without_trailing_slash(destination.path);
  if (!fs::exists(out)) return {};  // A link to nothing.
  if (format_of(destination) != ModelFormat::kSavedModel)
    return fs::is_regular_file(out) ? "" : "is not a file, and the output would be one";
  if (!fs::is_directory(out)) return "is not a folder, and the output would be one";
  const bool holds_model = saved_model_file_in(out) || fs::exists(out / kManifestFile);
  return holds_model || fs::is_empty(out) ? "" : "is a folder that holds no model";
}

}  // namespace

ModelFormat format_of(const ModelDestination& destination) {
  const std::string extension = lower_case_extension(destination);
  if (extension == ".pb" || extension == ".pbtxt") return ModelFormat::kGraphDef;
  if (extension == ".meta") return ModelFormat::kMetaGraph;
  return extension == ".gs" ? ModelFormat::kGraphText : ModelFormat::kSavedModel;
}

bool is_text_protobuf(const ModelDestination& destination) {
  return lower_case_extension(destination) == ".pbtxt";
}

bool overlaps_input(const Model& model, const fs::path& out) {
  std::vector<fs::path> inputs;
  if (!model.checkpoint.empty()) inputs = checkpoint_files(model.checkpoint);
  if (!model.file.empty()) inputs.push_back(model.file);
  for (const Asset& asset : model.all_assets()) {
    const fs::path file = assets_folder_of(model) / asset.filename;
    std::error_code missing;
    if (fs::exists(file, missing)) inputs.push_back(file);
  }
  for (const fs::path& input : inputs) {
    // An input that is a link lies in two places.
    if (is_within(input, out) || is_within(fs::absolute(input).parent_path(), out)) return true;
  }
  // A SavedModel file under another name does not make its folder the model's.
  const bool owns_folder =
      !model.folder.empty() && model.file.filename().string().starts_with("saved_model.pb");
  return owns_folder && is_within(out, model.folder);
}

void check_destination(const Model& model, const ModelDestination& destination) {
  const fs::path out = without_trailing_slash(destination.path);
  if (out.empty()) fail_usage("the output's path is empty");
  if (overlaps_input(model, out)) {
    fail_usage("the output {} would be written over or into the input", destination.path);
  }
  if (!destination.follow_links)
    check_links(model, format_of(destination) == ModelFormat::kSavedModel);
  if (!fs::exists(fs::symlink_status(out))) return;
  if (const std::string_view reason = reason_to_spare(destination); !reason.empty())
    fail_usage("{} exists and {}; give another path, or remove it yourself", destination.path,
               reason);
  if (!destination.force) fail_usage("{} exists; --force replaces it", destination.path);
  if (is_within(fs::current_path(), out)) {
    fail_usage("the output {} would replace the current folder", destination.path);
  }
}

std::vector<fs::path> other_files_in(const fs::path& folder) {
  std::vector<fs::path> names;
  const auto add_from = [&](const fs::path& part, bool (*is_part)(std::string_view)) {
    // Of a link only the link is replaced, so all behind it stays.
    if (!fs::is_directory(fs::symlink_status(without_trailing_slash(folder / part)))) return false;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder / part)) {
      const fs::path name = entry.path().filename();
      if (!is_part(name.string())) names.push_back(part / name);
    }
    return true;
  };
  if (!add_from("", is_part_of_saved_model)) return names;
  if (fs::exists(folder / kManifestFile)) std::erase(names, kModulesFolder);
  // Checkpoints are often saved beside the model's own.
  add_from("variables", [](std::string_view name) {
    return name == "variables" || name == "variables.index" || name.starts_with("variables.data-");
  });
  return names;
}

}  // namespace graphshard
