#include "io/model_writer.h"

#include <algorithm>
#include <cctype>

#include "io/checkpoint_reader.h"
#include "io/file_format.h"
#include "io/meta_graph.h"
#include "io/model_paths.h"
#include "io/text_protobuf.h"
#include "ir/graph_def.h"
#include "ir/text_form.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

std::string lower_case_extension(const ModelDestination& destination) {
  std::string extension = fs::path(destination.path).extension().string();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

std::string within_limit(std::string message) {
  if (message.size() > kLargestMessage) {
    fail("the output would take {}, and TensorFlow reads no protobuf file past 2 GiB",
         format_bytes(static_cast<double>(message.size())));
  }
  return message;
}

void link_into_place(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  link_or_copy(from, to);
}

// A symbolic link stays one, so that a model cannot have someone's own files packed with it.
void refer_to(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  fs::create_symlink(fs::weakly_canonical(fs::absolute(from)), to);
}

void link_asset(const fs::path& from, const fs::path& to) {
  fs::is_symlink(from) ? refer_to(from, to) : link_into_place(from, to);
}

void link_tree(const fs::path& from, const fs::path& to) {
  if (!fs::is_directory(from)) return;
  if (fs::is_symlink(from)) return link_asset(from, to);
  fs::create_directories(to);
  for (const auto& entry : fs::recursive_directory_iterator(from)) {
    if (entry.is_symlink() || entry.is_regular_file()) {
      link_asset(entry, to / entry.path().lexically_relative(from));
    }
  }
}

// A lone MetaGraphDef's assets are looked for beside it.
fs::path home_of(const Model& model) {
  return model.folder.empty() ? model.file.parent_path() : model.folder;
}

void link_assets(const Model& model, const fs::path& folder) {
  const fs::path home = home_of(model);
  const std::vector<Asset> assets = model.all_assets();
  for (const Asset& asset : assets) {
    const fs::path name = fs::path(asset.filename).lexically_normal();
    if (name.empty() || name.is_absolute() || *name.begin() == "..") {
      fail("the asset '{}' lies outside the model's assets folder", asset.filename);
    }
    if (!asset.contents.empty()) {
      fs::create_directories(folder / "assets");
      write_file(folder / "assets" / name, asset.contents);
    } else if (!fs::exists(home / "assets" / name)) {
      fail("the asset {} is missing", (home / "assets" / name).string());
    }
  }
  const auto is_new = [](const Asset& asset) { return !asset.contents.empty(); };
  if (model.folder.empty() && std::all_of(assets.begin(), assets.end(), is_new)) return;
  for (const char* tree : {"assets", "assets.extra", "debug"})
    link_tree(home / tree, folder / tree);
  // Keras's record of its layers refers to the object graph.
  if (!model.object_graph.empty() && fs::exists(home / "keras_metadata.pb")) {
    link_asset(home / "keras_metadata.pb", folder / "keras_metadata.pb");
  }
}

// A save over the prefix replaces the data files, but writes into the index, so that is no link.
void copy_index(const fs::path& from, const fs::path& to, const fs::path& home) {
  Arena owner;
  if (!is_within(from, home) &&
      !(fs::is_regular_file(from) && is_checkpoint_index(map_file(from, owner)))) {
    fail("{} leads out of the model, to what is not a checkpoint's index", from.string());
  }
  copy_to_new_file(from, to);
}

bool reads_only_v1_checkpoints(const Model& model) {
  const std::vector<Node*> nodes = model.module->graph().nodes();
  return std::any_of(nodes.begin(), nodes.end(), [](const Node* node) {
    return node->is("Restore") || node->is("RestoreSlice");
  });
}

void link_checkpoint(const Model& model, const fs::path& folder) {
  const fs::path& prefix = model.checkpoint;
  fs::create_directories(folder / "variables");
  if (prefix.empty()) return;
  const std::vector<fs::path> files = checkpoint_files(prefix);
  if (files.size() == 1 && files[0].extension() == ".index") {
    fail("the checkpoint's data is missing: there is no {}.data-* file", prefix.string());
  }
  const bool is_own = !model.folder.empty() && prefix == model.folder / "variables" / "variables";
  const fs::path home = is_own ? model.folder : fs::absolute(prefix).parent_path();
  if (is_v1_checkpoint(prefix) &&
      (files != std::vector{prefix} || !reads_only_v1_checkpoints(model)))
    return convert_v1_checkpoint(prefix, folder / "variables" / "variables");
  for (const fs::path& file : files) {
    const std::string ending = file.filename().string().substr(prefix.filename().string().size());
    const fs::path place = folder / "variables" / ("variables" + ending);
    if (file.extension() == ".index") {
      copy_index(file, place, home);
    } else {
      is_within(file, home) ? link_into_place(file, place) : refer_to(file, place);
    }
  }
}

void write_saved_model(const Model& model, const fs::path& folder) {
  const std::vector<std::string> serve = {"serve"};
  WireWriter out;
  out.integer(1, 1);
  out.nested(2, [&] { write_meta_graph(model, model.tags.empty() ? serve : model.tags, out); });
  for (const std::string_view other : model.other_meta_graphs) out.bytes(2, other);
  fs::create_directory(folder);
  write_file(folder / "saved_model.pb", within_limit(out.take()));
  link_checkpoint(model, folder);
  link_assets(model, folder);
}

std::string encode_single_file(const Model& model, const ModelDestination& destination) {
  const ModelFormat format = format_of(destination);
  if (format == ModelFormat::kGraphText) return print_text_form(*model.module);
  if (format == ModelFormat::kMetaGraph) {
    WireWriter out;
    write_meta_graph(model, model.tags, out);
    return within_limit(out.take());
  }
  std::string graph_def = within_limit(write_graph_def(*model.module));
  if (lower_case_extension(destination) == ".pb") return graph_def;
  return graph_def_to_text_protobuf(graph_def);
}

}  // namespace

bool overlaps_input(const Model& model, const fs::path& out) {
  std::vector<fs::path> inputs;
  if (!model.checkpoint.empty()) inputs = checkpoint_files(model.checkpoint);
  if (!model.file.empty()) inputs.push_back(model.file);
  for (const Asset& asset : model.all_assets()) {
    const fs::path file = home_of(model) / "assets" / asset.filename;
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

ModelFormat format_of(const ModelDestination& destination) {
  const std::string extension = lower_case_extension(destination);
  if (extension == ".pb" || extension == ".pbtxt") return ModelFormat::kGraphDef;
  if (extension == ".meta") return ModelFormat::kMetaGraph;
  return extension == ".gs" ? ModelFormat::kGraphText : ModelFormat::kSavedModel;
}

void check_destination(const Model& model, const ModelDestination& destination) {
  const fs::path out = destination.path;
  if (out.empty()) fail_usage("the output's path is empty");
  if (overlaps_input(model, out)) {
    fail_usage("the output {} would be written over or into the input", destination.path);
  }
  if (!fs::exists(fs::symlink_status(out))) return;
  if (!destination.force) fail_usage("{} exists; --force replaces it", destination.path);
  if (is_within(fs::current_path(), out)) {
    fail_usage("the output {} would replace the current folder", destination.path);
  }
}

void write_model(const Model& model, const ModelDestination& destination) {
  check_destination(model, destination);
  if (format_of(destination) != ModelFormat::kSavedModel)
    return replace_file(destination.path, encode_single_file(model, destination));
  StagedOutput output(destination.path);
  write_saved_model(model, output.path());
  output.commit();
}

}  // namespace graphshard
