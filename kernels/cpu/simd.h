// Vectors of TM_LANES floats, and the arithmetic that differs between instruction sets.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <initializer_list>

#if defined(__x86_64__)
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics.
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define TM_INLINE inline __attribute__((always_inline))
#define TM_INLINED __attribute__((always_inline))  // For lambdas.
#define TM_UNROLL _Pragma("GCC unroll 16")

namespace tokenmill::TM_PATH {

constexpr int kLanes = TM_LANES;
#if defined(TM_AMX)
constexpr bool kHasMatrixUnit = true;
#else
constexpr bool kHasMatrixUnit = false;
#endif
#if defined(__AVX512BF16__)
constexpr bool kHasFloatOperands = false;
#else
constexpr bool kHasFloatOperands = true;
#endif
// A product may read its left side in chunks of this many inputs, padded with zeros, and read this
// many rows past the last, whatever they hold.
constexpr int kChunk = kHasMatrixUnit ? 32 : kStrip;
constexpr int kSpareRows = kHasMatrixUnit ? 15 : 0;

constexpr float kLog2E = 1.44269504088896341f;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = Pair __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class T>
TM_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

// Returns `a` when either is NaN.
template <class T>
TM_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

// Subtracting zero keeps the sign of a zero, so this compiles to a plain broadcast.
TM_INLINE Vec splat(float value) { return value - Vec{}; }

TM_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// GCC types a memcpy as integers, and then keeps a loaded sum in two registers.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V = Vec>
TM_INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

TM_INLINE void store(float* to, Vec value) { reinterpret_cast<Unaligned<Vec>*>(to)->value = value; }

// Reads no more than `count` values; the other lanes get `fill`.
TM_INLINE Vec load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec value = splat(fill);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

TM_INLINE void store_some(float* to, Vec value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

TM_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if TM_LANES == 16
  return _mm512_fmadd_ps(a, b, sum);
#elif TM_LANES == 8
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// Folds the lanes as a tree, in one fixed order.
template <class Combine>
TM_INLINE float fold(Vec value, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof value);
  for (int width = kLanes / 8; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) quads[i] = combine(quads[i], quads[i + width]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

TM_INLINE float sum_of(Vec value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

TM_INLINE float max_of(Vec value) {
  return fold(value, [](auto a, auto b) { return greater(a, b); });
}

// 2 ** x for x up to 127, to about one part in 10 ** 7. Exactly 1 at 0, and 0 below -126.
TM_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 1.5f * (1 << 23) + 127;  // Leaves the biased exponent in the low bits.
  const Vec shifted = x + kRounder;
  const Vec fraction = x - (shifted - kRounder);
  // The Taylor series: ln(2) ** n / n!.
  Vec power = splat(1.5403530e-4f);
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return x < -126.f ? Vec{} : power * Vec(Pairs(shifted) << 23);
}

TM_INLINE Bf16 to_bf16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  if (value != value) return 0x7fc0;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The type of a product's left side. Without a bf16 dot product, rounding would gain nothing.
#if defined(__AVX512BF16__)
using Operand = Bf16;
TM_INLINE void store_operands(Operand* to, Vec value) {
  const auto rounded = _mm512_cvtneps_pbh(value);
  std::memcpy(to, &rounded, sizeof rounded);
}
#else
using Operand = float;
TM_INLINE void store_operands(Operand* to, Vec value) { store(to, value); }
#endif

// Writes `count` values, and zeros up to `padded`, which is a multiple of the lanes.
TM_INLINE void to_operands(Operand* to, const float* from, int count, int padded,
                           float factor = 1) {
  for (int i = 0; i < padded; i += kLanes) {
    store_operands(to + i, load_some(from + i, count - i) * factor);
  }
}

}  // namespace tokenmill::TM_PATH
