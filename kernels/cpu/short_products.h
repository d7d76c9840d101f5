// Sums of one group's levels times inputs that are rounded to 16 bits.
#pragma once

#include "simd.h"

namespace tokenmill::TM_PATH {

using Input = int16_t;
using Factors = Pairs;  // What one product takes of either side.

// Stands before each group of a row's inputs.
struct GroupHead {
  float scale;
  float minus_sum;  // Of the rounded inputs, to take the weights' zero out with.
};

// Chooses the scale. `round_group` fills in the rest.
TM_INLINE GroupHead measure_group(const float* from, int count, const Matrix&) {
  Vec peaks = splat(1e-30f), poison{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load_some(from + i, count - i);
    peaks = greater(peaks, Vec(Pairs(value) & 0x7fffffffu));
    poison += value * 0;  // An input that is not finite must show in the output.
  }
  return {.scale = max_of(peaks) * (1.f / INT16_MAX) + sum_of(poison)};
}

// Writes `count` values, and zeros for the rest of a group.
TM_INLINE void round_group(std::byte* to, GroupHead& head, const float* from, int count,
                           const Matrix& matrix) {
  using Shorts = Input __attribute__((vector_size(2 * kLanes)));
  constexpr float kRounder = 1.5f * (1 << 23);  // Leaves the nearest integer in the low bits.
  const float inverse = 1 / head.scale;
  Vec sums{};
  for (int i = 0; i < matrix.group; i += kLanes) {
    const Vec shifted = load_some(from + i, count - i) * inverse + kRounder;
    const Shorts rounded = __builtin_convertvector(Ints(shifted), Shorts);
    std::memcpy(to + i * sizeof(Input), &rounded, sizeof rounded);
    sums += shifted - kRounder;
  }
  head.minus_sum = -sum_of(sums);
}

// The sum that a group starts from.
template <int Bits>
TM_INLINE Ints first_sum(const GroupHead&, const Pair*) {
  return Ints{};
}

// The levels of a word that stand `shift` bits up in its halves.
template <int Bits>
TM_INLINE Pairs levels_at(const Pair* word, int shift) {
  constexpr uint16_t kMask = (1 << Bits) - 1;
  const Halves shifted = load<Halves>(word) >> shift;
  return Pairs(shift + Bits == 16 ? shifted : shifted & kMask);
}

TM_INLINE Factors inputs_at(const std::byte* left) { return load<Pair>(left) + Pairs{}; }

// Adds to each sum the products of its lane's two halves.
TM_INLINE Ints add_products(Ints sum, Pairs levels, Pairs inputs) {
#if TM_LANES == 16
  sum += Ints(_mm512_madd_epi16(__m512i(levels), __m512i(inputs)));
  asm("" : "+v"(sum));  // Left alone, GCC regroups the additions, and runs out of registers.
  return sum;
#else
  return sum + Ints(levels & 0xffff) * (Ints(inputs << 16) >> 16) +
         Ints(levels >> 16) * (Ints(inputs) >> 16);
#endif
}

}  // namespace tokenmill::TM_PATH
