// A V1 table's rows are SavedTensorSlices: the first lists the tensors, and each other holds a
// slice. Both formats give a slice the same key.
#include "io/checkpoint_reader.h"

#include <fstream>

#include "io/checkpoint_writer.h"
#include "io/model_paths.h"
#include "io/sorted_table.h"
#include "support/error.h"
#include "support/wire.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

struct ListedTensor {
  DataType type = DataType::kInvalid;
  StaticShape shape;
};

void list_v1_tensors(std::string_view first_row, std::map<std::string, ListedTensor>& tensors) {
  for (WireReader in(bytes_field(first_row, 1)); in.next();) {
    if (in.field() != 1) continue;
    const std::string_view meta = in.bytes();
    tensors[std::string(bytes_field(meta, 1))] = {static_cast<DataType>(integer_field(meta, 3)),
                                                  StaticShape::decode(bytes_field(meta, 2))};
  }
}

// An extent without a length covers its dimension.
StaticShape shape_of_slice(std::string_view slice, StaticShape shape) {
  size_t d = 0;
  for (WireReader in(slice); in.next() && shape.dims && d < shape.dims->size(); ++d) {
    for (WireReader extent(in.bytes()); extent.next();) {
      if (extent.field() == 2) (*shape.dims)[d] = extent.integer();
    }
  }
  return shape;
}

// A tensor as a V2 data file holds it.
struct StoredTensor {
  std::string bytes;
  uint32_t checksum = 0;
  int64_t elements = 0;
};

// The lengths come first, then their checksum, then the strings.
StoredTensor store_strings(std::string_view tensor_proto) {
  constexpr uint32_t kStrings = 8;
  StoredTensor stored;
  std::string lengths;
  std::string strings;
  for (WireReader in(tensor_proto); in.next();) {
    if (in.field() != kStrings) continue;
    const std::string_view text = in.bytes();
    stored.bytes += varints({text.size()});
    lengths += fixed32(text.size());
    strings += text;
    ++stored.elements;
  }
  const std::string length_sum = fixed32(checksum_of({lengths}));
  stored.bytes += length_sum + strings;
  stored.checksum = checksum_of({lengths, length_sum, strings});
  return stored;
}

// A TensorProto packs floats as they are, and all else as varints.
StoredTensor store_numbers(std::string_view tensor_proto, DataType type) {
  constexpr uint32_t kFirstWithElements = 5;
  const bool is_packed_plainly =
      type == DataType::kFloat || type == DataType::kDouble || is_complex(type);
  const size_t size = std::max(byte_size(type), 1);
  StoredTensor stored;
  for (WireReader in(tensor_proto); in.next();) {
    if (in.field() < kFirstWithElements) continue;
    if (is_packed_plainly) {
      stored.bytes += in.bytes();
      continue;
    }
    in.each_integer([&](int64_t number) {
      const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
      stored.bytes.append(bytes.data(), std::min(size, bytes.size()));
    });
  }
  stored.checksum = checksum_of({stored.bytes});
  stored.elements = static_cast<int64_t>(stored.bytes.size() / size);
  return stored;
}

class V1Converter {
 public:
  explicit V1Converter(std::string prefix)
      : prefix_(std::move(prefix)),
        data_(prefix_ + std::string(kSoleDataEnding), std::ios::binary) {}

  void add_file(const fs::path& file) {
    read_sorted_table(file, [&](std::string_view key, std::string_view row) {
      key.empty() ? list_v1_tensors(row, tensors_) : add_slice(file, key, bytes_field(row, 2));
      return true;
    });
  }

  void finish() {
    std::ofstream index(prefix_ + std::string(kIndexEnding), std::ios::binary);
    index << encode_sorted_table(rows_);
    index.close();
    data_.close();
    if (!index || !data_) fail("cannot write the checkpoint {}: {}", prefix_, std::strerror(errno));
  }

 private:
  void add_slice(const fs::path& file, std::string_view key, std::string_view saved_slice) {
    constexpr uint32_t kSlices = 7;
    const std::string name(bytes_field(saved_slice, 1));
    const std::string_view slice = bytes_field(saved_slice, 2);
    const std::string_view values = bytes_field(saved_slice, 3);
    const ListedTensor& whole = tensors_[name];
    const StaticShape shape = shape_of_slice(slice, whole.shape);
    const StoredTensor stored =
        whole.type == DataType::kString ? store_strings(values) : store_numbers(values, whole.type);
    if (stored.elements != shape.num_elements())
      fail("{}: the tensor '{}' is damaged", file.string(), name);
    data_ << stored.bytes;
    const size_t size = stored.bytes.size();
    std::string entry = encode_bundle_entry(
        whole.type, shape, std::exchange(offset_, offset_ + size), size, stored.checksum);
    if (shape == whole.shape) {
      rows_[name] = std::move(entry);
      return;
    }
    rows_[std::string(key)] = std::move(entry);
    rows_.try_emplace(name, encode_bundle_entry(whole.type, whole.shape, 0, 0, 0)).first->second +=
        WireWriter().bytes(kSlices, slice).view();
  }

  std::string prefix_;
  std::ofstream data_;
  size_t offset_ = 0;
  std::map<std::string, ListedTensor> tensors_;
  TableRows rows_ = {{"", encode_bundle_header()}};
};

}  // namespace

bool is_v1_checkpoint(const fs::path& prefix) {
  return !prefix.empty() && !fs::exists(prefix.string() + std::string(kIndexEnding));
}

std::map<std::string, StaticShape> checkpoint_shapes(const fs::path& prefix) {
  std::map<std::string, StaticShape> shapes;
  if (!is_v1_checkpoint(prefix)) {
    read_sorted_table(prefix.string() + std::string(kIndexEnding),
                      [&](std::string_view key, std::string_view entry) {
                        // A slice's key starts with a zero byte.
                        if (!key.empty() && key[0] != '\0')
                          shapes.emplace(key, StaticShape::decode(bytes_field(entry, 2)));
                        return true;
                      });
    return shapes;
  }
  std::map<std::string, ListedTensor> tensors;
  for (const fs::path& file : checkpoint_files(prefix)) {
    read_sorted_table(file, [&](std::string_view, std::string_view first_row) {
      list_v1_tensors(first_row, tensors);
      return false;
    });
  }
  for (const auto& [key, tensor] : tensors) shapes.emplace(key, tensor.shape);
  return shapes;
}

void convert_v1_checkpoint(const fs::path& prefix, const fs::path& to) {
  V1Converter converter(to.string());
  for (const fs::path& file : checkpoint_files(prefix)) converter.add_file(file);
  converter.finish();
}

}  // namespace graphshard
