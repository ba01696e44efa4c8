#include "graphshard/stablehlo.h"

#include "backend/stablehlo/module_writer.h"
#include "driver/guard.h"
#include "ir/diagnostics.h"
#include "ir/graph_def.h"
#include "local/text.h"
#include "model/checkpoint_pieces.h"
#include "model/model_paths.h"
#include "model/sorted_table.h"
#include "support/files.h"
#include "support/text.h"

namespace graphshard {
namespace {

using nlohmann::json;

std::string dumped(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string located(const Node* node, const std::string& message) {
  return printable(node == nullptr ? message : fmt::format("{}: {}", describe(*node), message));
}

}  // namespace

std::string specialize(const std::string& program, int entry,
                       const std::vector<std::vector<int64_t>>& input_shapes) {
  json answer;
  guard_errors(program, [&] {
    Module module;
    register_local_ops(module);
    read_graph_def(map_file(program, module.arena()), module);
    const LocalProgram local = read_annotations(module).program;
    if (entry < 0 || entry >= std::ssize(local.entries)) fail("it has no entry {}", entry);
    try {
      hlo::WrittenModule written = hlo::write_module(local, local.entries[entry], input_shapes);
      answer = std::move(written.interface);
      answer["text"] = std::move(written.text);
    } catch (const hlo::Invalid& error) {
      answer["failure"] = located(error.node, error.message);
    } catch (const hlo::Unsupported& error) {
      fail("XLA cannot run it for inputs of these shapes: {}", located(error.node, error.message));
    }
  });
  return dumped(answer);
}

std::string describe_checkpoint(const std::string& path) {
  json described;
  guard_errors(path, [&] {
    const std::filesystem::path prefix = find_checkpoint(path);
    const CheckpointPieces read = read_checkpoint_pieces(prefix);
    described = {{"prefix", prefix.string()}, {"files", read.num_files}, {"pieces", json::array()}};
    for (const CheckpointPiece& piece : read.pieces) {
      described["pieces"].push_back({{"key", piece.key},
                                     {"dtype", type_name(piece.type)},
                                     {"whole", piece.whole},
                                     {"begin", piece.begin},
                                     {"shape", piece.shape},
                                     {"file", piece.range.shard},
                                     {"offset", piece.range.offset},
                                     {"size", piece.range.size},
                                     {"checksum", piece.range.checksum}});
    }
  });
  return dumped(described);
}

std::string encode_checkpoint_index(const std::string& described) {
  const json given = json::parse(described);
  CheckpointPieces all{given.at("files"), {}};
  for (const json& piece : given.at("pieces")) {
    all.pieces.push_back(
        {piece.at("key"),
         parse_type(piece.at("dtype").get<std::string>()).value_or(DataType::kInvalid),
         piece.at("whole"),
         piece.at("begin"),
         piece.at("shape"),
         {piece.at("file"), piece.at("offset"), piece.at("size"), piece.at("checksum")}});
  }
  return encode_index(all);
}

uint32_t checkpoint_checksum(std::string_view bytes) { return checksum_of({bytes}); }

}  // namespace graphshard
