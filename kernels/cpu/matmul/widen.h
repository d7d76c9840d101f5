// Loads a vector of weights as floats, exactly, from a line of bf16, float16 or float32.
#pragma once

#include "isa/simd.h"
#include "matmul/layout.h"

namespace tokenmill::TM_PATH {

template <Format F>
constexpr int kLineInputs = 32 / bits_of(F);

// Returns the weights of kLanes columns for one of a line's inputs.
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
