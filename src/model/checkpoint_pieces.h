// A checkpoint as the pieces of its data files, for those who read and write these themselves.
#pragma once

#include "model/checkpoint_index.h"

namespace graphshard {

// A tensor, or a slice of one.
struct CheckpointPiece {
  std::string key;
  DataType type;
  std::vector<int64_t> whole;
  std::vector<int64_t> begin;
  std::vector<int64_t> shape;
  DataRange range;
};

struct CheckpointPieces {
  int64_t num_files;
  std::vector<CheckpointPiece> pieces;
};

CheckpointPieces read_checkpoint_pieces(const std::filesystem::path& prefix);
std::string encode_index(const CheckpointPieces& checkpoint);

}  // namespace graphshard
