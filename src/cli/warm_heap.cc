#include "cli/warm_heap.h"

#include <malloc.h>
#include <unistd.h>

#include <cstdlib>
#include <system_error>

#include "support/huge_pages.h"

namespace graphshard {
namespace {

// Writes a byte back only if it is unchanged, as the heap is in use. MADV_POPULATE_WRITE would hold
// a lock that mapping the model then waits for.
void touch(char* byte) {
  char seen = 0;
  __atomic_compare_exchange_n(byte, &seen, seen, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

}  // namespace

WarmHeap::WarmHeap() {
  constexpr int kLargestFromHeap = 32 << 20;
  constexpr int kStep = 64 << 20;
  constexpr size_t kTouched = 32 << 20;  // Enough for 20,000 nodes.
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, -1);
  mallopt(M_TOP_PAD, kStep);
  char* start = static_cast<char*>(sbrk(0));
  void* volatile grows_the_heap = std::malloc(kHugePage);
  std::free(grows_the_heap);
  const auto size = static_cast<size_t>(static_cast<char*>(sbrk(0)) - start);
  prefer_huge_pages(start, size);
  try {
    toucher_ = std::thread([this, start, size] {
      for (size_t at = kHugePage; at < size && at < kTouched && !stops_; at += kHugePage)
        touch(start + at);
    });
  } catch (const std::system_error&) {
    return;  // Without the thread the run is only slower.
  }
}

WarmHeap::~WarmHeap() {
  stops_ = true;
  if (toucher_.joinable()) toucher_.join();
}

}  // namespace graphshard
