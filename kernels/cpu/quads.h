// Levels as byte products take them: four to a lane, in the order in which a word holds them.
#pragma once

#include "simd.h"

namespace tokenmill::TM_PATH {

TM_INLINE Vec permute(Vec values, Ints sources) {
#if TM_LANES == 16
  return _mm512_permutexvar_ps(__m512i(sources), values);
#else
  return _mm256_permutevar8x32_ps(values, __m256i(sources));
#endif
}

// Inputs in that order.
TM_INLINE Vec load_as_packed(const float* from, int count, int bits) {
  const Ints lane = lane_numbers();
  const Ints eight = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;  // 0, 2, 1, 3, 4, 6, 5, 7
  const Ints four = (lane & ~7) | (lane & 1) << 2 | (lane & 6) >> 1;   // 0, 4, 1, 5, 2, 6, 3, 7
  return permute(load_some(from, count), bits == 8 ? eight : four);
}

// The levels of a word that stand `shift` bits up in its bytes.
template <int Bits>
TM_INLINE Pairs quad_at(const Pair* word, int shift) {
  return Bits == 8 ? load<Pairs>(word) : load<Pairs>(word) >> shift & 0x0f0f0f0fu;
}

}  // namespace tokenmill::TM_PATH
