// The primitives that simd.h lists, for AVX-512.
#pragma once

#include "isa/vectors.h"
#include "isa/x86.h"

namespace tokenmill::TM_PATH {

TM_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm512_fmadd_ps(a, b, sum); }

// With the intrinsic, GCC writes the result over a factor, and then moves and spills the sums.
TM_INLINE void fuse_into(Vec& sum, Vec a, Vec b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

TM_INLINE Pairs high_halves(Pairs both) { return both & 0xffff0000u; }

TM_INLINE Vec widen_f16(Shorts values) { return _mm512_cvtph_ps(__m256i(values)); }

TM_INLINE Vec permute(Vec values, Ints sources) {
  return _mm512_permutexvar_ps(__m512i(sources), values);
}

TM_INLINE Bytes shuffle_bytes(Bytes table, Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

TM_INLINE Halves interleave_bytes(Bytes lows, Bytes highs, bool last) {
  const auto low = __m512i(lows), high = __m512i(highs);
  return Halves(last ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}

TM_INLINE Bytes narrow_to_bytes(Halves first, Halves last) {
  return Bytes(_mm512_packus_epi16(__m512i(first), __m512i(last)));
}

TM_INLINE Ints add_int16_products(Ints sum, Pairs levels, Pairs inputs) {
  sum += Ints(_mm512_madd_epi16(__m512i(levels), __m512i(inputs)));
  asm("" : "+v"(sum));  // Without this, GCC regroups the additions and runs out of registers.
  return sum;
}

}  // namespace tokenmill::TM_PATH
