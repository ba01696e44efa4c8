#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace graphshard {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Page faults are most of the cost of filling a large buffer; huge pages save them.
inline void prefer_huge_pages([[maybe_unused]] const void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (bytes < skipped + kHugePage) return;
  madvise(const_cast<char*>(static_cast<const char*>(start)) + skipped,
          (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace graphshard
