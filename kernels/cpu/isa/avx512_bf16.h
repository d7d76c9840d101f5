// The primitives that simd.h lists under TM_HAS_BF16_DOT, for AVX-512 BF16.
#pragma once

#include <cstring>
#include <initializer_list>

#include "isa/avx512.h"

namespace tokenmill::TM_PATH {

TM_INLINE void store_operands(Operand* to, Vec value) {
  const auto rounded = _mm512_cvtneps_pbh(value);
  std::memcpy(to, &rounded, sizeof rounded);
}

TM_INLINE Pairs round_to_bf16(Vec first, Vec last) {
  return Pairs(_mm512_cvtne2ps_pbh(last, first));
}

TM_INLINE Pairs splat_pair(Pair value) { return Pairs(_mm512_set1_epi32(value)); }

TM_INLINE Vec add_bf16_products(Vec sum, Pairs a, Pairs b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

TM_INLINE Vec exp2_for_bf16(Vec x) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec power = splat(0.07706704f);  // A cubic, within one part in 10 ** 4.
  for (float term : {0.22764499f, 0.69511679f, 1.f}) {
    power = multiply_add(power, fraction, splat(term));
  }
  if (kHasAmx) return _mm512_maskz_scalef_ps(0xffff, power, x);  // Denormals are off.
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126), _CMP_NLT_UQ), power, x);
}

}  // namespace tokenmill::TM_PATH
