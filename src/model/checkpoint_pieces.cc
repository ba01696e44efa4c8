#include "model/checkpoint_pieces.h"

#include <absl/strings/str_replace.h>

#include "model/checkpoint_writer.h"
#include "model/sorted_table.h"
#include "support/error.h"
#include "support/wire.h"

namespace graphshard {
namespace {

// Of a BundleEntryProto.
enum EntryField : uint8_t {
  kEntryType = 1,
  kEntryShape,
  kEntryFile,
  kEntryOffset,
  kEntrySize,
  kEntryChecksum,
  kEntrySlices
};

// So that numbers from -1 on sort as their bytes do: a 1 bit for each byte, a 0 bit, then the
// number.
std::string in_sorted_code(int64_t number) {
  if (number < 0) return "\x7f";
  const auto bits = static_cast<uint64_t>(number);
  const auto size = static_cast<unsigned>(std::bit_width(bits) / 7 + 1);
  if (size > 8) fail("a slice begins or ends at {}", number);
  const uint64_t marked = bits | ((uint64_t{1} << size) - 1) << (7 * size);
  std::string bytes;
  for (unsigned byte = size; byte-- > 0;) bytes += static_cast<char>(marked >> (8 * byte));
  return bytes;
}

// `slice` is a TensorSliceProto.
std::string key_of_slice(const std::string& key, std::string_view slice) {
  const std::vector<std::string_view> extents = repeated_bytes(slice, 1);
  std::string spelt =
      '\0' + absl::StrReplaceAll(key, {{{"\0", 1}, {"\0\xff", 2}}, {"\xff", {"\xff\0", 2}}});
  spelt += {'\0', '\1'};
  spelt +=
      extents.empty() ? std::string(1, '\0') : std::string{'\1', static_cast<char>(extents.size())};
  for (const std::string_view extent : extents) {
    std::array<int64_t, 3> fields = {0, 0, -1};
    for (WireReader in(extent); in.next();) fields.at(std::min(in.field(), 2U)) = in.integer();
    spelt += in_sorted_code(fields[1]) + in_sorted_code(fields[2]);
  }
  return spelt;
}

DataRange range_in(std::string_view entry) {
  DataRange range{integer_field(entry, kEntryFile),
                  static_cast<uint64_t>(integer_field(entry, kEntryOffset)),
                  static_cast<uint64_t>(integer_field(entry, kEntrySize)), 0};
  for (WireReader in(entry); in.next();) {
    if (in.field() == kEntryChecksum) range.checksum = std::bit_cast<uint32_t>(in.real());
  }
  return range;
}

}  // namespace

CheckpointPieces read_checkpoint_pieces(const std::filesystem::path& prefix) {
  if (is_v1_checkpoint(prefix))
    fail("it has TensorFlow's first format; give it to `shard` with --checkpoint");
  TableRows rows;
  read_sorted_table(prefix.string() + std::string(kIndexEnding),
                    [&](std::string_view key, std::string_view entry) {
                      return rows.emplace(key, entry).second;
                    });
  CheckpointPieces read{integer_field(rows[""], 1), {}};
  for (const auto& [key, entry] : rows) {
    if (key.empty() || key[0] == '\0') continue;
    const StaticShape whole = StaticShape::decode(bytes_field(entry, kEntryShape));
    if (!whole.is_fully_known()) fail("its tensor '{}' has the shape {}", key, whole.to_string());
    const std::vector<int64_t> sizes = whole.dims.value_or(std::vector<int64_t>());
    const auto type = static_cast<DataType>(integer_field(entry, kEntryType));
    const std::vector<std::string_view> slices = repeated_bytes(entry, kEntrySlices);
    if (slices.empty())
      read.pieces.push_back(
          {key, type, sizes, std::vector<int64_t>(sizes.size()), sizes, range_in(entry)});
    for (const std::string_view slice : slices) {
      const auto stored = rows.find(key_of_slice(key, slice));
      if (stored == rows.end()) fail("it lacks a slice of '{}'", key);
      const TensorSlice extents = decode_slice(slice, whole);
      read.pieces.push_back({key, type, sizes, mapped(extents, &SliceExtent::begin),
                             mapped(extents, &SliceExtent::size), range_in(stored->second)});
    }
  }
  return read;
}

std::string encode_index(const CheckpointPieces& checkpoint) {
  // Of a field that comes twice, the last counts.
  TableRows rows = {
      {"", encode_bundle_header() + WireWriter().integer(1, checkpoint.num_files).take()}};
  for (const auto& [key, type, whole, begin, shape, range] : checkpoint.pieces) {
    std::string entry = encode_bundle_entry(type, StaticShape::of(shape), range.offset, range.size,
                                            range.checksum) +
                        WireWriter().integer(kEntryFile, range.shard).take();
    if (shape == whole) {
      rows[key] = std::move(entry);
      continue;
    }
    WireWriter slice;
    for (size_t d = 0; d < shape.size(); ++d)
      slice.bytes(1, WireWriter().integer(1, begin.at(d)).integer(2, shape[d]).view());
    rows[key_of_slice(key, slice.view())] = std::move(entry);
    const std::string head = WireWriter()
                                 .integer(kEntryType, static_cast<int>(type))
                                 .bytes(kEntryShape, StaticShape::of(whole).encode())
                                 .take();
    rows.try_emplace(key, head).first->second +=
        WireWriter().bytes(kEntrySlices, slice.view()).view();
  }
  return encode_sorted_table(rows);
}

}  // namespace graphshard
