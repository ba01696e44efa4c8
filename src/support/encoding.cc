#include "support/encoding.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

enum class TextEncoding : uint8_t { kUtf8, kUtf16Little, kUtf16Big };

TextEncoding encoding_of(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe")) return TextEncoding::kUtf16Little;
  if (bytes.starts_with("\xfe\xff")) return TextEncoding::kUtf16Big;
  // Without a mark, ASCII in UTF-16 has a zero in every other byte.
  constexpr size_t kJudged = 8;
  const auto has_zeros_at = [&](size_t parity) {
    for (size_t i = 0; i < kJudged; ++i) {
      if (i >= bytes.size() || (bytes[i] == '\0') != (i % 2 == parity)) return false;
    }
    return true;
  };
  if (has_zeros_at(1)) return TextEncoding::kUtf16Little;
  return has_zeros_at(0) ? TextEncoding::kUtf16Big : TextEncoding::kUtf8;
}

void append_utf8(uint32_t code, std::string& text) {
  constexpr std::array<uint32_t, 4> kLeads = {0x00, 0xc0, 0xe0, 0xf0};
  uint32_t more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(kLeads[more] | code >> (6 * more));
  while (more-- > 0) text += static_cast<char>(0x80U | (code >> (6 * more) & 0x3fU));
}

std::string from_utf16(std::string_view bytes, bool little_endian) {
  if (bytes.size() % 2 != 0) fail("the UTF-16 text is cut short");
  const auto unit = [&](size_t at) {
    const auto first = static_cast<uint32_t>(static_cast<unsigned char>(bytes[at]));
    const auto second = static_cast<uint32_t>(static_cast<unsigned char>(bytes[at + 1]));
    return little_endian ? second << 8U | first : first << 8U | second;
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >= 0xd800 && code < 0xdc00 && at + 2 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3ffU) << 10U) + (unit(at) & 0x3ffU);
    }
    append_utf8(code, text);
  }
  return text;
}

// Returns the size of the whole, of which `plain` gets about the first `kept` bytes.
size_t unpack(std::string_view bytes, size_t limit, size_t kept, std::string& plain) {
  constexpr int kGzipWindow = 16 + MAX_WBITS;
  if (bytes.size() > limit)
    fail("the file is larger than {}", format_bytes(static_cast<double>(limit)));
  z_stream stream{};
  if (inflateInit2(&stream, kGzipWindow) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> closer(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
  stream.avail_in = static_cast<uInt>(bytes.size());
  size_t size = 0;
  std::array<char, 1 << 16> chunk{};
  while (true) {
    stream.next_out = reinterpret_cast<Bytef*>(chunk.data());
    stream.avail_out = chunk.size();
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) fail("the gzip data is damaged or cut short");
    if (size < kept) plain.append(chunk.data(), chunk.size() - stream.avail_out);
    size += chunk.size() - stream.avail_out;
    if (size > limit) fail("it unpacks to more than {}", format_bytes(static_cast<double>(limit)));
    if (status != Z_STREAM_END) continue;
    // Several members may follow one another.
    if (!is_gzipped(bytes.substr(bytes.size() - stream.avail_in))) return size;
    inflateReset(&stream);
  }
}

}  // namespace

bool is_gzipped(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

std::string gunzip(std::string_view bytes, size_t limit) {
  // What grows more than models do is measured before any more of it is kept.
  const size_t usual = std::max<size_t>(64 << 20, 16 * bytes.size());
  std::string plain;
  const size_t size = unpack(bytes, limit, usual, plain);
  if (plain.size() == size) return plain;
  plain.clear();
  plain.reserve(size);
  unpack(bytes, limit, size, plain);
  return plain;
}

bool looks_like_text(std::string_view bytes) {
  const std::string_view start = bytes.substr(0, 1024);
  return encoding_of(bytes) != TextEncoding::kUtf8 ||
         std::none_of(start.begin(), start.end(), [](char c) {
           return static_cast<unsigned char>(c) < ' ' && (c < '\t' || c > '\r');
         });
}

std::string decode_text(std::string_view bytes) {
  const TextEncoding encoding = encoding_of(bytes);
  std::string text = encoding == TextEncoding::kUtf8
                         ? std::string(bytes)
                         : from_utf16(bytes, encoding == TextEncoding::kUtf16Little);
  size_t marks = 0;
  while (text.compare(marks, kUtf8Mark.size(), kUtf8Mark) == 0) marks += kUtf8Mark.size();
  text.erase(0, marks);
  size_t kept = std::min(text.find('\r'), text.size());
  for (size_t at = kept; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] == '\n') continue;
    text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
  return text;
}

}  // namespace graphshard
