// Fetching a stretch of memory evenly over some work.
#pragma once

#include "tile.h"

namespace tokenmill::TM_PATH {

// It follows four runs side by side. A Sapphire Rapids core reads those two fifths faster than one.
class Fetcher {
 public:
  static constexpr int kRuns = 4;

  // Runs of `bytes` that start `apart`, over `work` units.
  Fetcher(const void* start, size_t apart, size_t bytes, int work)
      : start_(start), apart_(apart), pace_((bytes << kFractionBits) / work) {}

  TM_INLINE void advance(int work) {
    for (due_ += pace_ * work; at_ << kFractionBits < due_; at_ += kLine) {
      TM_UNROLL for (int run = 0; run < kRuns; ++run) prefetch(beyond(start_, run * apart_ + at_));
    }
  }

 private:
  static constexpr int kFractionBits = 8;

  const void* start_;
  size_t apart_, pace_, due_ = 0, at_ = 0;
};

}  // namespace tokenmill::TM_PATH
