// Vector types of kLanes 32-bit lanes, and the operations that the compiler provides on any target.
#pragma once

#include "isa/target.h"

namespace tokenmill::TM_PATH {

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = Pair __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));  // One for each lane.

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

// Used in place of memcpy, which GCC types as integers. It would then keep a loaded sum in two
// registers.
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

}  // namespace tokenmill::TM_PATH
