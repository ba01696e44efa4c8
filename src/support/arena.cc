#include "support/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace graphshard {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

std::string_view Arena::adopt(std::string text) {
  auto owner = std::make_shared<const std::string>(std::move(text));
  owners_.push_back(owner);
  return *owner;
}

void Arena::grow(size_t at_least) {
  size_t size = std::max(at_least, block_size_);
  block_size_ = std::min(block_size_ * 4, 2 * kHugePage);
  // Page faults are most of the cost of building a large graph; huge pages save them.
  const size_t alignment = size >= kHugePage ? kHugePage : alignof(std::max_align_t);
  size = (size + alignment - 1) / alignment * alignment;
  void* block = std::aligned_alloc(alignment, size);
  if (block == nullptr) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(block, size, MADV_HUGEPAGE);
#endif
  owners_.push_back(std::shared_ptr<void>(block, std::free));
  next_ = static_cast<char*>(block);
  left_ = size;
}

}  // namespace graphshard
