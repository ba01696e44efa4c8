#include "support/arena.h"

#include <absl/base/config.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "support/huge_pages.h"

namespace graphshard {

std::string_view Arena::adopt(std::string text) {
  auto owner = std::make_shared<const std::string>(std::move(text));
  owners_.push_back(owner);
  return *owner;
}

void Arena::grow(size_t at_least) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  // A block for each allocation, so that the sanitizer sees where it ends.
  next_ = static_cast<char*>(::operator new(at_least));
  owners_.push_back(std::shared_ptr<void>(next_, [](void* block) { ::operator delete(block); }));
  left_ = at_least;
  return;
#endif
  size_t size = std::max(at_least, block_size_);
  block_size_ = std::min(block_size_ * 4, 2 * kHugePage);
  const size_t alignment = size >= kHugePage ? kHugePage : alignof(std::max_align_t);
  size = (size + alignment - 1) / alignment * alignment;
  void* block = std::aligned_alloc(alignment, size);
  if (block == nullptr) throw std::bad_alloc();
  prefer_huge_pages(block, size);
  owners_.push_back(std::shared_ptr<void>(block, std::free));
  next_ = static_cast<char*>(block);
  left_ = size;
}

}  // namespace graphshard
