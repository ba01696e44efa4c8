// What a checkpoint says about its tensors. No tensor is read for it.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/types.h"

namespace graphshard {

// Whether it has no index: each of its files is then a table of tensors.
bool is_v1_checkpoint(const std::filesystem::path& prefix);

// False if its data files are all absent, or are Git LFS pointers.
bool has_data_files(const std::filesystem::path& prefix);

// Where a slice lies in one dimension.
struct SliceExtent {
  int64_t begin;
  int64_t size;
};
using TensorSlice = std::vector<SliceExtent>;

// From a TensorSliceProto, in which an extent without a length covers its dimension.
TensorSlice decode_slice(std::string_view slice, const StaticShape& whole);

// The bytes of a tensor, or of one slice, in a data file of the V2 format.
struct DataRange {
  int64_t shard;
  uint64_t offset;
  uint64_t size;
  uint32_t checksum;
};

struct CheckpointTensor {
  DataType type = DataType::kInvalid;
  StaticShape shape;
  std::vector<TensorSlice> slices;  // None if it was saved whole.
  std::vector<DataRange> ranges;
};

class CheckpointIndex {
 public:
  // Refuses an index that is damaged, or of another format.
  explicit CheckpointIndex(std::filesystem::path prefix);

  const absl::flat_hash_map<std::string, CheckpointTensor>& tensors() const { return tensors_; }
  const CheckpointTensor* find(const std::string& key) const;

  std::filesystem::path data_file(int64_t shard) const;
  // Hands over its bytes in pieces.
  void stream(const DataRange& range, const std::function<void(std::string_view)>& take) const;
  // Whether every byte of that file belongs to a tensor, and matches its checksum. It reads them.
  bool describes_data_file(int64_t shard) const;

 private:
  void add_v1_tensors(std::string_view first_row);
  void add_v2_row(std::string_view key, std::string_view entry);

  std::filesystem::path prefix_;
  int64_t num_shards_ = 0;
  absl::flat_hash_map<std::string, CheckpointTensor> tensors_;
};

}  // namespace graphshard
