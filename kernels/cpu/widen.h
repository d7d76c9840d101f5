// Loading a vector of weights as floats, exactly, from a line of bf16, float16 or float32.
#pragma once

#include "simd.h"

namespace tokenmill::TM_PATH {

using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));

TM_INLINE Pairs high_halves(Pairs both) {
  static constexpr Pairs kMask = Pairs{} + 0xffff0000u;
#if TM_LANES == 8
  asm("vpand %1, %0, %0" : "+x"(both) : "m"(kMask));  // There is no register to spare for it.
  return both;
#else
  return both & kMask;
#endif
}

TM_INLINE Vec widen_f16(Shorts values) {
#if TM_LANES == 16
  return _mm512_cvtph_ps(__m256i(values));
#elif TM_LANES == 8
  return _mm256_cvtph_ps(__m128i(values));
#elif defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(values));
#else
  // Scaling a denormal float would be shorter, but takes Intel's cores 100 cycles.
  const Ints bits = __builtin_convertvector(values, Ints), rest = bits & 0x7fff;
  const Ints normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
  const Ints size = rest < 0x400 ? Ints(__builtin_convertvector(rest, Vec) * 0x1p-24f) : normal;
  return Vec(size | (bits & INT32_MIN));
#endif
}

template <Format F>
constexpr int kLineInputs = 32 / bits_of(F);

// Some columns' weights for one of a line's inputs.
template <Format F>
TM_INLINE Vec widen(const Pair* columns, int input) {
  if constexpr (F == Format::kBf16) {
    const Pairs both = load<Pairs>(columns);
    return Vec(input == 0 ? both << 16 : high_halves(both));
  } else if constexpr (F == Format::kF32) {
    return load(columns);
  } else {
    static_assert(F == Format::kF16);
    return widen_f16(load<Shorts>(columns + input * kStrip / 2));
  }
}

}  // namespace tokenmill::TM_PATH
