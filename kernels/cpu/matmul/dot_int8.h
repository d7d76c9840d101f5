// What the int8 dot products share: they take four levels to a lane, in the order in which a word
// holds them.
#pragma once

#include "matmul/levels_fp4.h"

namespace tokenmill::TM_PATH {

// Loads inputs, permuted into the order of the packed levels.
TM_INLINE Vec load_as_packed(const float* from, int count, int bits) {
  const Ints lane = lane_numbers();
  const Ints eight = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;  // 0, 2, 1, 3, 4, 6, 5, 7
  const Ints four = (lane & ~7) | (lane & 1) << 2 | (lane & 6) >> 1;   // 0, 4, 1, 5, 2, 6, 3, 7
  return permute(load_some(from, count), bits == 8 ? eight : four);
}

// Loads the levels that are `shift` bits up in each byte of a word.
template <Format F>
TM_INLINE Pairs load_level_bytes(const Pair* word, int shift) {
  if constexpr (bits_of(F) == 8) return load<Pairs>(word);
  return to_steps<F>(load<Pairs>(word) >> shift & 0x0f0f0f0fu);
}

}  // namespace tokenmill::TM_PATH
