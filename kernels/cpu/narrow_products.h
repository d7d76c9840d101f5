// Sums of one group's levels times inputs that are rounded to 8 bits, eight to a lane with AVX2.
//
// Its byte product has sums of 16 bits, and widening one costs as much again. So four products
// share a sum before it is widened. It holds a level of 255 times 128, so with 8-bit levels the
// scale is such that neither the positive nor the negative inputs of any four add up to more.
//
// A model has a few huge activations, and a scale that covered one would leave little of its
// neighbours. So a group's largest input is taken out, and gets a 16-bit product of its own.
#pragma once

#include "quads.h"

namespace tokenmill::TM_PATH {

using Input = int8_t;

// What four inputs of one sign may add up to before rounding, which can add 2. Four equal ones get
// whole steps.
constexpr int kMostSteps = 124;

// Stands before each group of a row's inputs.
struct GroupHead {
  float scale;
  float minus_sum;      // Of the rounded inputs, to take the weights' zero out with.
  uint32_t wide_shift;  // How far up in its word the wide input's level stands.
  uint16_t wide_word;   // How many words into the group's strip that is.
  int16_t wide_input;
};

// What one product takes of either side: two quads for each lane.
struct Factors {
  Pairs first, second;
};

// In each lane, the one whose number differs in this bit.
template <int Bit, class V>
TM_INLINE V across(V values) {
  return V(permute(Vec(values), lane_numbers() ^ Bit));
}

// Chooses the scale and the wide input. `round_group` fills in the rest, and turns its index
// into its place.
TM_INLINE GroupHead measure_group(const float* from, int count, const Matrix& matrix) {
  constexpr int kPlaceBits = kLargestGroup - 1;
  // Sizes are compared as integers, with their place in the low bits. NaN is the largest.
  Ints sizes{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints bits = Ints(load_as_packed(from + i, count - i, matrix.bits));
    sizes = greater(sizes, (bits & (INT32_MAX - kPlaceBits)) | (lane_numbers() + i));
  }
  sizes = greater(sizes, across<4>(sizes));
  sizes = greater(sizes, across<2>(sizes));
  sizes = greater(sizes, across<1>(sizes));

  Vec loads = splat(1e-30f);  // Quartered, so that adding four cannot overflow.
  for (int i = 0; i < count; i += kLanes) {
    const Ints kept = lane_numbers() + i != (sizes & kPlaceBits);
    const Vec value = Vec(Ints(load_as_packed(from + i, count - i, matrix.bits)) & kept) * 0.25f;
    if (matrix.bits == 4) {  // Four products of such levels always fit.
      loads = greater(loads, greater(value, -value));
      continue;
    }
    // The first of two neighbours sums the positive inputs of a four, and the second the negative.
    const Vec sign{1, -1, 1, -1, 1, -1, 1, -1};
    const Vec two = greater(value * sign, Vec{}) + greater(across<1>(value) * sign, Vec{});
    loads = greater(loads, two + across<4>(two));
  }
  // An input that is not finite makes the scale NaN, and so shows in the output.
  const float widest = std::bit_cast<float>(sizes[0] | kPlaceBits);
  return {.scale = greater(widest * (1.f / INT16_MAX), max_of(loads) * (4.f / kMostSteps)),
          .wide_word = uint16_t(sizes[0] & kPlaceBits)};
}

// Writes `count` values, and zeros for the rest of a group.
TM_INLINE void round_group(std::byte* to, GroupHead& head, const float* from, int count,
                           const Matrix& matrix) {
  const float inverse = 1 / head.scale;
  const int place = head.wide_word;
  Pairs sums{};
  Ints wide{};
  for (int i = 0; i < matrix.group; i += kLanes) {
    const Vec value = load_as_packed(from + i, count - i, matrix.bits);
    const Ints rounded = Ints(_mm256_cvtps_epi32(value * inverse));
    const Ints taken = rounded & (lane_numbers() + i == place);
    const __m256i rest = __m256i(rounded ^ taken);
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(rest), _mm256_extracti128_si256(rest, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to + i), _mm_packs_epi16(shorts, shorts));
    wide |= taken;
    sums += Pairs(rounded);
  }
  head.minus_sum = -sum_of(__builtin_convertvector(Ints(sums), Vec));
  head.wide_shift = place % 4 * 8 + (matrix.bits == 4 ? place & 4 : 0);
  head.wide_word = place * matrix.bits / 32 * kStrip;
  head.wide_input = wide[place % kLanes];
}

// Both halves of a word's bytes, or two whole words.
template <int Bits>
TM_INLINE Factors levels_at(const Pair* word, int) {
  return {quad_at<Bits>(word, 0), quad_at<Bits>(Bits == 8 ? word + kStrip : word, 4)};
}

TM_INLINE Factors inputs_at(const std::byte* left) {
  return {load<Pair>(left) + Pairs{}, load<Pair>(left + sizeof(Pair)) + Pairs{}};
}

// Adds to each sum the products of its lane's eight bytes.
TM_INLINE Ints add_products(Ints sum, Factors levels, Factors inputs) {
  static constexpr Halves kOnes = Halves{} + 1;
  // With intrinsics, GCC interleaves the products of a tile, and spills the sums.
  Halves first, second;
  asm volatile(
      "vpmaddubsw %5, %3, %1; vpmaddubsw %6, %4, %2; vpaddw %1, %2, %2;"
      "vpmaddwd %7, %2, %2; vpaddd %2, %0, %0"
      : "+x"(sum), "=&x"(first), "=&x"(second)
      : "x"(levels.first), "x"(levels.second), "x"(inputs.first), "x"(inputs.second), "m"(kOnes));
  return sum;
}

// The sum that a group starts from: the product of its wide input.
template <int Bits>
TM_INLINE Ints first_sum(const GroupHead& head, const Pair* words) {
  const Pairs word = load<Pairs>(words + head.wide_word);
  const Pairs level = Pairs(_mm256_srlv_epi32(__m256i(word), _mm256_set1_epi32(head.wide_shift))) &
                      ((1 << Bits) - 1);
  return Ints(_mm256_madd_epi16(__m256i(level), _mm256_set1_epi16(head.wide_input)));
}

}  // namespace tokenmill::TM_PATH
