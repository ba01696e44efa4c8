#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace graphshard {

// Memory that is freed all at once. It also owns the files that a model's views point into.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  template <typename T>
  T* allocate(size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): T may well be a pointer.
    const size_t bytes = (count * sizeof(T) + kAlignment - 1) & ~(kAlignment - 1);
    if (bytes > left_) grow(bytes);
    void* start = next_;
    next_ += bytes;
    left_ -= bytes;
    return static_cast<T*>(start);
  }

  template <typename T>
  T* make(const T& value) {
    return new (allocate<T>(1)) T(value);
  }

  std::string_view copy(std::string_view text) {
    if (text.empty()) return {};
    char* start = allocate<char>(text.size());
    std::memcpy(start, text.data(), text.size());
    return {start, text.size()};
  }

  std::string_view join(std::initializer_list<std::string_view> parts) {
    size_t size = 0;
    for (const std::string_view part : parts) size += part.size();
    char* start = allocate<char>(size);
    char* end = start;
    for (const std::string_view part : parts) end += part.copy(end, part.size());
    return {start, size};
  }

  // Takes a large string without copying it.
  std::string_view adopt(std::string text);
  void keep_alive(std::shared_ptr<const void> owner) { owners_.push_back(std::move(owner)); }

 private:
  static constexpr size_t kAlignment = 8;
  void grow(size_t at_least);

  char* next_ = nullptr;
  size_t left_ = 0;
  size_t block_size_ = size_t{1} << 16;
  std::vector<std::shared_ptr<const void>> owners_;
};

// A growable array in an arena. It needs no destructor, so neither does what holds it.
template <typename T>
class ArenaVector {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t i) const { return data_[i]; }
  T& back() const { return data_[size_ - 1]; }
  std::span<const T> view() const { return {data_, size_}; }

  void reserve(Arena& arena, size_t capacity) {
    if (capacity <= capacity_) return;
    T* larger = arena.allocate<T>(capacity);
    if (size_ > 0) std::uninitialized_copy(begin(), end(), larger);
    data_ = larger;
    capacity_ = static_cast<uint32_t>(capacity);
  }
  void push_back(Arena& arena, T value) {
    if (size_ == capacity_) reserve(arena, size_ == 0 ? 2 : size_t{2} * size_);
    data_[size_++] = value;
  }
  void pop_back() { --size_; }
  void clear() { size_ = 0; }

 private:
  T* data_ = nullptr;
  uint32_t size_ = 0;
  uint32_t capacity_ = 0;
};

}  // namespace graphshard
