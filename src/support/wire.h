#pragma once

#include <cstdint>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <string>
#include <string_view>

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
    protozero::pbf_writer(out_).add_bytes(field, value.data(), value.size());
    return *this;
  }
  WireWriter& integer(uint32_t field, int64_t value) {
    protozero::pbf_writer(out_).add_int64(field, value);
    return *this;
  }
  WireWriter& real(uint32_t field, float value) {
    protozero::pbf_writer(out_).add_float(field, value);
    return *this;
  }
  template <typename Range>
  WireWriter& packed(uint32_t field, const Range& values) {
    std::string run;
    for (const auto value : values) {
      protozero::add_varint_to_buffer(&run, static_cast<uint64_t>(static_cast<int64_t>(value)));
    }
    return run.empty() ? *this : bytes(field, run);
  }
  // One entry of a map<string, ...>.
  WireWriter& entry(uint32_t field, std::string_view key, std::string_view value) {
    const auto delimited = [](std::string_view text) {
      return 1 + protozero::length_of_varint(text.size()) + text.size();
    };
    protozero::add_varint_to_buffer(&out_, field << 3U | 2U);
    protozero::add_varint_to_buffer(&out_, delimited(key) + delimited(value));
    return bytes(1, key).bytes(2, value);
  }
  // Fields that are already encoded.
  WireWriter& raw(std::string_view fields) {
    out_ += fields;
    return *this;
  }

  void reserve(size_t size) { out_.reserve(size); }
  void clear() { out_.clear(); }
  std::string_view view() const { return out_; }
  std::string take() { return std::move(out_); }

 private:
  std::string out_;
};

}  // namespace graphshard
