#include "model/file_format.h"

#include "ir/text_scanner.h"
#include "support/error.h"
#include "support/files.h"
#include "support/wire.h"

namespace graphshard {
namespace {

constexpr std::string_view kGitLfsStart = "version https://git-lfs";
constexpr std::string_view kSafetensors = "a safetensors file";

bool is_checkpoint_index(std::string_view bytes) {
  return bytes.ends_with("\x57\xfb\x80\x8b\x24\x75\x47\xdb");
}

// Empty if it is not known.
std::string_view format_of_weights(std::string_view start, std::string_view extension) {
  if (start.starts_with("\x89HDF")) return "a Keras HDF5 file";
  if (start.starts_with("\x93NUMPY")) return "a NumPy array";
  if (start.starts_with("GGUF")) return "a GGUF file";
  if (start.starts_with("PK\x03\x04")) {
    return extension == ".keras" ? "a Keras archive"
           : extension == ".npz" ? "a NumPy npz archive"
                                 : "a zip archive, as PyTorch and Keras write";
  }
  // The length of a JSON header, in 8 bytes, and then that header.
  if (start.size() > 8 && start[7] == '\0' && start[8] == '{') return kSafetensors;
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5)
    return "a pickle, as PyTorch writes";
  return {};
}

// The first delimited occurrence; empty if there is none, or if the message is damaged before it.
std::string_view first_field(std::string_view message, uint32_t field) {
  try {
    for (WireReader in(message); in.next();) {
      if (in.field() == field && in.is_delimited()) return in.bytes();
    }
  } catch (const protozero::exception&) {
    return {};
  }
  return {};
}

// A node's field 2 is its op's name. In the messages that may stand in its place, that field is
// absent or a list of ops, which begins with a tag.
bool begins_with_node(std::string_view graph_def) {
  const std::string_view op = first_field(first_field(graph_def, 1), 2);
  return !op.empty() && op[0] != '\n';
}

void refuse_other_binary_formats(std::string_view bytes) {
  constexpr std::string_view kAdvice = "export the model as a SavedModel first";
  if (bytes.starts_with("\x89HDF")) fail("this is a Keras HDF5 file; {}", kAdvice);
  if (bytes.starts_with("PK\x03\x04"))
    fail("this is a zip or .keras archive; unpack it or {}", kAdvice);
  if (bytes.size() > 8 && bytes.substr(4, 4) == "TFL3")
    fail("this is a TensorFlow Lite file; {}", kAdvice);
  if (bytes.size() > 262 && bytes.substr(257, 5) == "ustar")
    fail("this is a tar archive; unpack it first");
  if (is_checkpoint_index(bytes)) {
    fail("this is a checkpoint, which holds no graph; give its .meta file and --checkpoint");
  }
}

std::string_view first_line_with_content(std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (!TextScanner(line).at_end()) return line;
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  fail("the file is empty");
}

}  // namespace

bool is_git_lfs_pointer(const std::filesystem::path& file) {
  return read_part(file, 0, kGitLfsStart.size()) == kGitLfsStart;
}

void require_checkpoint_format(const std::filesystem::path& file) {
  constexpr size_t kJudged = 16;
  const std::string start = read_part(file, 0, kJudged);
  const uint64_t last = std::filesystem::file_size(file) - start.size();
  if (is_checkpoint_index(read_part(file, last, kJudged))) return;
  if (is_git_lfs_pointer(file))
    fail("the checkpoint {} is a Git LFS pointer; fetch it with `git lfs pull`", file.string());
  const std::string_view format = format_of_weights(start, file.extension().string());
  if (format.empty())
    fail("{} is cut short, damaged, or no part of a TensorFlow checkpoint", file.string());
  if (format == kSafetensors)
    fail("{} is {}, which only `shard` takes, under a name that ends in .safetensors",
         file.string(), format);
  fail(
      "{} is {}, not a TensorFlow checkpoint; load it into the model, and save that with "
      "tf.saved_model.save",
      file.string(), format);
}

ModelFormat format_of_binary(std::string_view bytes) {
  refuse_other_binary_formats(bytes);
  if (begins_with_node(bytes)) return ModelFormat::kGraphDef;
  const std::string_view second = first_field(bytes, 2);
  // A graph may have functions alone; but a node has a name, where a MetaInfoDef seldom has a
  // version.
  const bool begins_with_meta_info =
      bytes.starts_with('\n') && first_field(first_field(bytes, 1), 1).empty();
  if (begins_with_node(second) || (begins_with_meta_info && !second.empty()))
    return ModelFormat::kMetaGraph;
  const bool has_schema_version = bytes.starts_with('\x08');
  return has_schema_version || begins_with_node(first_field(second, 2)) ? ModelFormat::kSavedModel
                                                                        : ModelFormat::kGraphDef;
}

ModelFormat format_of_text(std::string_view text) {
  if (text.starts_with(kGitLfsStart)) {
    fail("this is a Git LFS pointer, not the model; fetch the file with `git lfs pull`");
  }
  TextScanner line(first_line_with_content(text));
  const bool is_quoted = line.peek() == '"';
  const std::string_view word = line.word();
  const auto is_among = [&](std::initializer_list<std::string_view> words) {
    return is_one_of(word, words);
  };
  if (is_quoted || line.peek() == '=' || is_among({"graphshard", "function"}) ||
      (word == "versions" && !line.word().empty())) {
    return ModelFormat::kGraphText;
  }
  if (is_among({"node", "library", "versions", "version", "debug_info"}))
    return ModelFormat::kGraphDef;
  if (is_among({"saved_model_schema_version", "meta_graphs"})) return ModelFormat::kSavedModel;
  if (is_among({"meta_info_def", "graph_def", "saver_def", "collection_def", "signature_def",
                "asset_file_def", "object_graph_def"})) {
    return ModelFormat::kMetaGraph;
  }
  constexpr size_t kShown = 40;
  fail("this text is not a GraphDef, MetaGraphDef, SavedModel or .gs graph: it begins with '{}'",
       first_line_with_content(text).substr(0, kShown));
}

}  // namespace graphshard
