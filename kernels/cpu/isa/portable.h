// The primitives that simd.h lists, for any processor.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "isa/vectors.h"

namespace tokenmill::TM_PATH {

TM_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

TM_INLINE void fuse_into(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }

TM_INLINE Pairs high_halves(Pairs both) { return both & 0xffff0000u; }

TM_INLINE Vec widen_f16(Shorts values) {
#if defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(values));
#else
  // Scaling a denormal float would be shorter, but takes Intel's cores 100 cycles.
  const Ints bits = __builtin_convertvector(values, Ints), rest = bits & 0x7fff;
  const Ints normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
  const Ints size = rest < 0x400 ? Ints(__builtin_convertvector(rest, Vec) * 0x1p-24f) : normal;
  return Vec(size | (bits & INT32_MIN));
#endif
}

TM_INLINE Ints add_int16_products(Ints sum, Pairs levels, Pairs inputs) {
  return sum + Ints(levels & 0xffff) * (Ints(inputs << 16) >> 16) +
         Ints(levels >> 16) * (Ints(inputs) >> 16);
}

}  // namespace tokenmill::TM_PATH
