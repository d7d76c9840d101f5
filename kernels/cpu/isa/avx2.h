// The primitives that simd.h lists, for AVX2 with FMA and F16C.
#pragma once

#include "isa/vectors.h"
#include "isa/x86.h"

namespace tokenmill::TM_PATH {

TM_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }

// With the intrinsic, GCC writes the result over a factor, and then moves and spills the sums.
TM_INLINE void fuse_into(Vec& sum, Vec a, Vec b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

TM_INLINE Pairs high_halves(Pairs both) {
  static constexpr Pairs kMask = Pairs{} + 0xffff0000u;
  // The mask is read from memory, because there is no register to spare for it.
  asm("vpand %1, %0, %0" : "+x"(both) : "m"(kMask));
  return both;
}

TM_INLINE Vec widen_f16(Shorts values) { return _mm256_cvtph_ps(__m128i(values)); }

TM_INLINE Vec permute(Vec values, Ints sources) {
  return _mm256_permutevar8x32_ps(values, __m256i(sources));
}

TM_INLINE Bytes shuffle_bytes(Bytes table, Bytes indices) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

TM_INLINE Halves interleave_bytes(Bytes lows, Bytes highs, bool last) {
  const auto low = __m256i(lows), high = __m256i(highs);
  return Halves(last ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
}

TM_INLINE Bytes narrow_to_bytes(Halves first, Halves last) {
  return Bytes(_mm256_packus_epi16(__m256i(first), __m256i(last)));
}

}  // namespace tokenmill::TM_PATH
