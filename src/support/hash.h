#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace graphshard {

// For tables of names and other short keys, where a call to a library's hash would cost more than
// the lookup. No output may depend on it.
inline uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0) {
  constexpr uint64_t kLeft = 0x9E3779B97F4A7C15;
  constexpr uint64_t kRight = 0xC2B2AE3D27D4EB4F;
  const auto mix = [](uint64_t a, uint64_t b) {
    const auto product = static_cast<__uint128_t>(a ^ kLeft) * (b ^ kRight);
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64U);
  };
  const auto read = [&](size_t at, auto word) -> uint64_t {
    std::memcpy(&word, bytes.data() + at, sizeof word);
    return word;
  };
  const size_t size = bytes.size();
  uint64_t hash = seed + size;
  if (size >= 16) {
    for (size_t at = 0; at + 16 < size; at += 16)
      hash = mix(read(at, uint64_t{}), read(at + 8, uint64_t{}) ^ hash);
    return mix(read(size - 16, uint64_t{}), read(size - 8, uint64_t{}) ^ hash);
  }
  if (size >= 8) return mix(read(0, uint64_t{}), read(size - 8, uint64_t{}) ^ hash);
  if (size >= 4) return mix(read(0, uint32_t{}) << 32U | read(size - 4, uint32_t{}), hash);
  if (size == 0) return mix(0, hash);
  return mix(
      read(0, uint8_t{}) << 16U | read(size / 2, uint8_t{}) << 8U | read(size - 1, uint8_t{}),
      hash);
}

struct BytesHash {
  size_t operator()(std::string_view bytes) const { return hash_bytes(bytes); }
};

}  // namespace graphshard
