#include "model/model_writer.h"

#include "ir/graph_def.h"
#include "ir/text_form.h"
#include "model/file_format.h"
#include "model/meta_graph.h"
#include "model/text_protobuf.h"
#include "support/error.h"
#include "support/files.h"
#include "support/staged_output.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {
namespace {

std::string within_limit(std::string message) {
  if (message.size() > kLargestMessage) {
    fail("the output would take {}, and TensorFlow reads no protobuf file past 2 GiB",
         format_bytes(static_cast<double>(message.size())));
  }
  return message;
}

std::string encode_saved_model(const Model& model) {
  const std::vector<std::string> serve = {"serve"};
  WireWriter out;
  out.integer(1, 1);
  out.nested(2, [&] { write_meta_graph(model, model.tags.empty() ? serve : model.tags, out); });
  for (const std::string_view other : model.other_meta_graphs) out.bytes(2, other);
  return within_limit(out.take());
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
  if (!is_text_protobuf(destination)) return graph_def;
  return graph_def_to_text_protobuf(graph_def);
}

}  // namespace

std::vector<std::string> write_model(const Model& model, const ModelDestination& destination,
                                     const CopyProgress& progress) {
  check_destination(model, destination);
  if (format_of(destination) != ModelFormat::kSavedModel) {
    replace_file(destination.path, encode_single_file(model, destination));
    return {};
  }
  std::map<std::string, std::string> files;
  files["saved_model.pb"] = encode_saved_model(model);
  return write_model_folder(model, files, destination, progress);
}

std::vector<std::string> write_model_folder(const Model& model,
                                            const std::map<std::string, std::string>& files,
                                            const ModelDestination& destination,
                                            const CopyProgress& progress) {
  const PackedFiles packed(model, destination);
  StagedOutput output(destination.path);
  for (const auto& [name, bytes] : files) {
    std::filesystem::create_directories((output.path() / name).parent_path());
    write_file(output.path() / name, bytes);
  }
  packed.write(output.path(), progress);
  // Something may have been put there during a long copy.
  check_destination(model, destination);
  // An earlier batching_params.pbtxt may be the user's own, and goes only if the model brings one.
  const auto is_spared = [&](const std::filesystem::path& name) {
    return !std::filesystem::exists(output.path() / name);
  };
  output.commit(filtered(other_files_in(destination.path), is_spared));
  return packed.notes();
}

}  // namespace graphshard
