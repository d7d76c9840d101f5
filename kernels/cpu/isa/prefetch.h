// Software prefetching.
#pragma once

#include "isa/target.h"

namespace tokenmill::TM_PATH {

// Adds to an address as an integer, because a prefetch may point past an array's end.
TM_INLINE const void* byte_offset(const void* start, size_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + bytes);
}

template <int CacheLevel = 2>
TM_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 4 - CacheLevel);
  // Without this, GCC decides that the function has no effect, and drops the calls to it.
  asm volatile("");
}

// Spreads the prefetches for some memory evenly over some work. It reads four runs side by side,
// which a Sapphire Rapids core does 40% faster than it reads one.
class Prefetcher {
 public:
  static constexpr int kRuns = 4;

  // Each run is `bytes` long, and they start `apart` bytes apart. They are done after `work` units.
  Prefetcher(const void* start, size_t apart, size_t bytes, int work)
      : start_(start), apart_(apart), pace_((bytes << kFractionBits) / work) {}

  TM_INLINE void advance(int work) {
    for (due_ += pace_ * work; at_ << kFractionBits < due_; at_ += kLine) {
      TM_UNROLL for (int run = 0; run < kRuns; ++run)
          prefetch(byte_offset(start_, run * apart_ + at_));
    }
  }

 private:
  static constexpr int kFractionBits = 8;

  const void* start_;
  size_t apart_, pace_, due_ = 0, at_ = 0;
};

}  // namespace tokenmill::TM_PATH
