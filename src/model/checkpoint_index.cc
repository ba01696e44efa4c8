#include "model/checkpoint_index.h"

#include <absl/strings/str_replace.h>

#include "model/checkpoint_writer.h"
#include "model/file_format.h"
#include "model/model_paths.h"
#include "model/sorted_table.h"
#include "support/error.h"
#include "support/files.h"
#include "support/wire.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

constexpr uint64_t kReadSize = 1 << 20;

// A slice's key is a zero byte, its tensor's key with two bytes escaped, "\0\1", and its extents.
std::string key_of_sliced_tensor(std::string_view key) {
  key = key.substr(1, key.find(std::string_view("\0\1", 2), 1) - 1);
  return absl::StrReplaceAll(std::string(key),
                             {{{"\0\xff", 2}, {"\0", 1}}, {{"\xff\0", 2}, "\xff"}});
}

// Strings are stored as their lengths in varints, a checksum of those, and their bytes. The
// tensor's checksum takes each length as 4 bytes. Returns those, and moves `range` past the
// varints.
std::string take_string_lengths(const fs::path& file, DataRange& range) {
  constexpr size_t kMostRead = 16 << 20;
  const std::string start = read_part(file, range.offset, std::min(range.size, kMostRead));
  std::string lengths;
  const char* at = start.data();
  for (uint64_t bytes = 0; at - start.data() + sizeof(uint32_t) + bytes < range.size;) {
    const uint64_t length = protozero::decode_varint(&at, start.data() + start.size());
    lengths += fixed32(length);
    bytes += length;
  }
  range.offset += at - start.data();
  range.size -= at - start.data();
  return lengths;
}

bool matches_checksum(const fs::path& file, DataType type, DataRange range) {
  Checksum checksum;
  try {
    if (type == DataType::kString) checksum.add(take_string_lengths(file, range));
  } catch (const protozero::exception&) {
    return false;
  }
  for (uint64_t done = 0; done < range.size; done += kReadSize)
    checksum.add(read_part(file, range.offset + done, std::min(kReadSize, range.size - done)));
  return checksum.masked() == range.checksum;
}

}  // namespace

bool is_v1_checkpoint(const fs::path& prefix) {
  return !prefix.empty() && !fs::exists(prefix.string() + std::string(kIndexEnding));
}

bool has_data_files(const fs::path& prefix) {
  return std::ranges::any_of(checkpoint_files(prefix), [](const fs::path& file) {
    return file.extension() != kIndexEnding && fs::exists(file) && !is_git_lfs_pointer(file);
  });
}

TensorSlice decode_slice(std::string_view slice, const StaticShape& whole) {
  TensorSlice extents;
  if (!whole.dims) return extents;
  for (const int64_t size : *whole.dims) extents.push_back({0, size});
  size_t d = 0;
  for (WireReader in(slice); in.next() && d < extents.size(); ++d) {
    for (WireReader extent(in.bytes()); extent.next();)
      (extent.field() == 1 ? extents[d].begin : extents[d].size) = extent.integer();
  }
  return extents;
}

CheckpointIndex::CheckpointIndex(fs::path prefix) : prefix_(std::move(prefix)) {
  if (!is_v1_checkpoint(prefix_)) {
    const fs::path index = prefix_.string() + std::string(kIndexEnding);
    require_checkpoint_format(index);
    read_sorted_table(index, [&](std::string_view key, std::string_view entry) {
      add_v2_row(key, entry);
      return true;
    });
    return;
  }
  for (const fs::path& file : checkpoint_files(prefix_)) {
    require_checkpoint_format(file);
    read_sorted_table(file, [&](std::string_view, std::string_view first_row) {
      add_v1_tensors(first_row);
      return false;
    });
  }
}

// The row is a SavedTensorSlices, whose list has a SavedSliceMeta for each tensor.
void CheckpointIndex::add_v1_tensors(std::string_view first_row) {
  constexpr uint32_t kSlices = 4;
  for (const std::string_view meta : repeated_bytes(bytes_field(first_row, 1), 1)) {
    CheckpointTensor& tensor = tensors_[std::string(bytes_field(meta, 1))];
    tensor.type = static_cast<DataType>(integer_field(meta, 3));
    tensor.shape = StaticShape::decode(bytes_field(meta, 2));
    for (const std::string_view slice : repeated_bytes(meta, kSlices))
      tensor.slices.push_back(decode_slice(slice, tensor.shape));
  }
}

// The row with the empty key is a BundleHeaderProto, and each other a BundleEntryProto.
void CheckpointIndex::add_v2_row(std::string_view key, std::string_view entry) {
  enum Field : uint8_t { kType = 1, kShape, kShard, kOffset, kSize, kChecksum, kSlices };
  if (key.empty()) {
    num_shards_ = integer_field(entry, 1);
    return;
  }
  const bool is_slice = key[0] == '\0';
  CheckpointTensor& tensor = tensors_[is_slice ? key_of_sliced_tensor(key) : std::string(key)];
  if (!is_slice) {
    tensor.type = static_cast<DataType>(integer_field(entry, kType));
    tensor.shape = StaticShape::decode(bytes_field(entry, kShape));
  }
  DataRange range{};
  for (WireReader in(entry); in.next();) {
    if (in.field() == kShard) range.shard = in.integer();
    if (in.field() == kOffset) range.offset = in.integer();
    if (in.field() == kSize) range.size = in.integer();
    if (in.field() == kChecksum) range.checksum = std::bit_cast<uint32_t>(in.real());
    if (in.field() == kSlices) tensor.slices.push_back(decode_slice(in.bytes(), tensor.shape));
  }
  if (is_slice || tensor.slices.empty()) tensor.ranges.push_back(range);
}

const CheckpointTensor* CheckpointIndex::find(const std::string& key) const {
  const auto found = tensors_.find(key);
  return found == tensors_.end() ? nullptr : &found->second;
}

fs::path CheckpointIndex::data_file(int64_t shard) const {
  return fmt::format("{}.data-{:05}-of-{:05}", prefix_.string(), shard, num_shards_);
}

void CheckpointIndex::stream(const DataRange& range,
                             const std::function<void(std::string_view)>& take) const {
  const fs::path file = data_file(range.shard);
  for (uint64_t done = 0; done < range.size; done += kReadSize) {
    const uint64_t size = std::min(kReadSize, range.size - done);
    const std::string bytes = read_part(file, range.offset + done, size);
    if (bytes.size() != size) fail("the checkpoint's file {} is cut short", file.string());
    take(bytes);
  }
}

bool CheckpointIndex::describes_data_file(int64_t shard) const {
  const fs::path file = data_file(shard);
  const uint64_t size = fs::file_size(file);
  std::vector<std::pair<DataRange, DataType>> parts;
  for (const auto& [key, tensor] : tensors_) {
    for (const DataRange& range : tensor.ranges) {
      if (range.shard == shard && range.size > 0) parts.emplace_back(range, tensor.type);
    }
  }
  std::ranges::sort(parts, {}, [](const auto& part) { return part.first.offset; });
  uint64_t end = 0;
  for (const auto& [range, type] : parts) {
    if (range.offset != end || range.size > size - end || !matches_checksum(file, type, range))
      return false;
    end += range.size;
  }
  return end == size;
}

}  // namespace graphshard
