#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/varint.hpp>
#include <string>
#include <string_view>
#include <utility>

namespace graphshard {

// Walks the fields of a protobuf message. Damaged bytes raise protozero::exception.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : reader_(bytes.data(), bytes.size()) {}

  // Moves to the next field, whether or not the last one was read.
  bool next() {
    if (unread_) reader_.skip();
    start_ = reader_.data().data();
    unread_ = reader_.next();
    return unread_;
  }
  uint32_t field() const { return reader_.tag(); }
  bool is_delimited() const { return reader_.wire_type() == Type::length_delimited; }

  std::string_view bytes() {
    take(Type::length_delimited);
    const protozero::data_view view = reader_.get_view();
    return {view.data(), view.size()};
  }
  int64_t integer() {
    take(Type::varint);
    return reader_.get_int64();
  }
  float real() {
    take(Type::fixed32);
    return reader_.get_float();
  }
  // The field with its tag, to be written back as it came.
  std::string_view whole_field() {
    if (unread_) reader_.skip();
    unread_ = false;
    return {start_, static_cast<size_t>(reader_.data().data() - start_)};
  }

  // Repeated numbers come packed or one to a field.
  template <typename Visit>
  void each_integer(Visit visit) {
    if (!is_delimited()) return visit(integer());
    take(Type::length_delimited);
    for (const int64_t value : reader_.get_packed_int64()) visit(value);
  }
  template <typename Visit>
  void each_real(Visit visit) {
    if (!is_delimited()) return visit(real());
    take(Type::length_delimited);
    for (const float value : reader_.get_packed_float()) visit(value);
  }

 private:
  using Type = protozero::pbf_wire_type;
  void take(Type expected) {
    if (reader_.wire_type() != expected) throw protozero::unknown_pbf_wire_type_exception();
    unread_ = false;
  }

  protozero::pbf_reader reader_;
  const char* start_ = nullptr;
  bool unread_ = false;
};

// The last occurrence of a field, as protobuf reads it; empty or 0 if there is none.
inline std::string_view bytes_field(std::string_view message, uint32_t field) {
  std::string_view found;
  for (WireReader in(message); in.next();) {
    if (in.field() == field) found = in.bytes();
  }
  return found;
}

inline int64_t integer_field(std::string_view message, uint32_t field) {
  int64_t found = 0;
  for (WireReader in(message); in.next();) {
    if (in.field() == field) found = in.integer();
  }
  return found;
}

// Appends fields to a protobuf message.
class WireWriter {
 public:
  WireWriter& bytes(uint32_t field, std::string_view value) {
    return tag(field, Type::length_delimited).varint(value.size()).raw(value);
  }
  WireWriter& integer(uint32_t field, int64_t value) {
    return tag(field, Type::varint).varint(static_cast<uint64_t>(value));
  }
  WireWriter& real(uint32_t field, float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const std::array<char, 4> little_endian = {
        static_cast<char>(bits), static_cast<char>(bits >> 8U), static_cast<char>(bits >> 16U),
        static_cast<char>(bits >> 24U)};
    return tag(field, Type::fixed32).raw({little_endian.data(), little_endian.size()});
  }
  template <typename Range>
  WireWriter& packed(uint32_t field, const Range& values) {
    if (std::begin(values) == std::end(values)) return *this;
    return nested(field, [&] {
      for (const auto value : values) varint(static_cast<uint64_t>(static_cast<int64_t>(value)));
    });
  }
  // One entry of a map<string, ...>.
  WireWriter& entry(uint32_t field, std::string_view key, std::string_view value) {
    const auto delimited = [](std::string_view text) {
      return 1 + protozero::length_of_varint(text.size()) + text.size();
    };
    tag(field, Type::length_delimited).varint(delimited(key) + delimited(value));
    return bytes(1, key).bytes(2, value);
  }
  // A field whose content is whatever `write` appends to this writer.
  template <typename Write>
  WireWriter& nested(uint32_t field, Write write) {
    tag(field, Type::length_delimited).varint(0);
    const size_t start = size_;
    write();
    const size_t length = size_ - start;
    if (const size_t more = protozero::length_of_varint(length) - 1; more > 0) {
      room_for(more);
      std::memmove(&out_[start + more], &out_[start], length);
      size_ += more;
    }
    protozero::add_varint_to_buffer(&out_[start - 1], length);
    return *this;
  }
  // Fields that are already encoded.
  WireWriter& raw(std::string_view fields) {
    if (!fields.empty()) std::memcpy(room_for(fields.size()), fields.data(), fields.size());
    size_ += fields.size();
    return *this;
  }

  void reserve(size_t size) { out_.reserve(size); }
  void clear() { size_ = 0; }
  std::string_view view() const { return {out_.data(), size_}; }
  std::string take() {
    out_.resize(std::exchange(size_, 0));
    return std::move(out_);
  }

 private:
  using Type = protozero::pbf_wire_type;

  // `out_` runs a little ahead of `size_`, so that most fields are written with one test.
  char* room_for(size_t count) {
    if (size_ + count > out_.size()) grow(count);
    return &out_[size_];
  }
  [[gnu::noinline]] void grow(size_t count) {
    constexpr size_t kMostAhead = 1 << 14;
    out_.resize(std::max(size_ + count, std::min(out_.capacity(), size_ + kMostAhead)));
  }
  WireWriter& varint(uint64_t value) {
    size_ += protozero::add_varint_to_buffer(room_for(protozero::max_varint_length), value);
    return *this;
  }
  WireWriter& tag(uint32_t field, Type type) {
    return varint(field << 3U | static_cast<uint32_t>(type));
  }

  std::string out_;
  size_t size_ = 0;
};

}  // namespace graphshard
