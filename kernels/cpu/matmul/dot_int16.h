// Dot products of quantised weights and int16 inputs, two inputs to a lane. Paths that have no int8
// dot product use this.
#pragma once

#include "matmul/levels_fp4.h"

namespace tokenmill::TM_PATH {

using Input = int16_t;
using Factors = Pairs;  // One side of one dot product.

// Precedes each group of a row's inputs.
struct GroupHeader {
  float scale;
  float minus_sum;  // Of the rounded inputs. It is used to subtract the weights' zero point.
};

// Chooses the scale. `round_group` fills in the rest.
TM_INLINE GroupHeader measure_group(const float* from, int count, const Matrix&) {
  Vec peaks = splat(1e-30f), poison{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load_some(from + i, count - i);
    peaks = greater(peaks, Vec(Pairs(value) & 0x7fffffffu));
    poison += value * 0;  // An input that is not finite must show in the output.
  }
  return {.scale = max_of(peaks) * (1.f / INT16_MAX) + sum_of(poison)};
}

// Writes `count` values, and zeros for the rest of a group.
TM_INLINE void round_group(std::byte* to, GroupHeader& header, const float* from, int count,
                           const Matrix& matrix) {
  constexpr float kRounder = 1.5f * (1 << 23);  // Leaves the nearest integer in the low bits.
  const float inverse = 1 / header.scale;
  Vec sums{};
  for (int i = 0; i < matrix.group; i += kLanes) {
    const Vec shifted = load_some(from + i, count - i) * inverse + kRounder;
    const Shorts rounded = __builtin_convertvector(Ints(shifted), Shorts);
    std::memcpy(to + i * sizeof(Input), &rounded, sizeof rounded);
    sums += shifted - kRounder;
  }
  header.minus_sum = -sum_of(sums);
}

// The sum that a group starts from.
template <Format F>
TM_INLINE Ints first_sum(const GroupHeader&, const Pair*) {
  return Ints{};
}

// Loads the levels that are `shift` bits up in each half of a word.
template <Format F>
TM_INLINE Pairs levels_at(const Pair* word, int shift) {
  constexpr uint16_t kMask = (1 << bits_of(F)) - 1;
  const Halves shifted = load<Halves>(word) >> shift;
  const Pairs levels = Pairs(shift + bits_of(F) == 16 ? shifted : shifted & kMask);
  return F == Format::kE2M1 ? to_steps<F>(levels) & 0x00ff00ffu : levels;
}

TM_INLINE Factors inputs_at(const std::byte* left) { return load<Pair>(left) + Pairs{}; }

// Adds to each sum the products of its lane's two halves.
TM_INLINE Ints add_products(Ints sum, Pairs levels, Pairs inputs) {
  return add_int16_products(sum, levels, inputs);
}

}  // namespace tokenmill::TM_PATH
