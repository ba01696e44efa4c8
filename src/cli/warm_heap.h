#pragma once

#include <atomic>
#include <thread>

namespace graphshard {

// Up to half of a run would go to page faults on memory that is touched for the first time. While
// this lives, the heap keeps what is freed, lies on huge pages, and is touched by another core
// first.
class WarmHeap {
 public:
  WarmHeap();
  WarmHeap(const WarmHeap&) = delete;
  WarmHeap& operator=(const WarmHeap&) = delete;
  ~WarmHeap();

 private:
  std::atomic<bool> stops_ = false;
  std::thread toucher_;
};

}  // namespace graphshard
