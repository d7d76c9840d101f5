// Sums of one group's levels times inputs that are rounded to 8 bits, four to a lane with VNNI.
//
// A model has a few huge activations, and a scale that covered one in 8 bits would leave little of
// its neighbours. So the four inputs around a group's largest get 16 bits, for one more product,
// and the scale need only cover the others.
#pragma once

#include "quads.h"

namespace tokenmill::TM_PATH {

using Input = int8_t;
using Factors = Pairs;  // What one product takes of either side.

// Stands before each group of a row's inputs.
struct GroupHead {
  float scale;
  float minus_sum;     // Of the rounded inputs, to take the weights' zero out with.
  uint32_t wide_quad;  // Which four inputs have 16 bits,
  Pair high_bytes;     // and their upper halves.
};

// Chooses the scale and the wide inputs. `round_group` fills in the rest.
TM_INLINE GroupHead measure_group(const float* from, int count, const Matrix& matrix) {
  constexpr int kQuadBits = kLargestGroup / 4 - 1;
  // Sizes are compared as integers, with their quad's number in the low bits. NaN is the largest.
  Ints firsts{}, seconds{};
  for (int i = 0; i < count; i += kLanes) {
    Ints sizes = Ints(load_as_packed(from + i, count - i, matrix.bits)) & (INT32_MAX - kQuadBits);
    sizes = greater(sizes, Ints(_mm512_shuffle_epi32(__m512i(sizes), _MM_PERM_CDAB)));
    sizes = greater(sizes, Ints(_mm512_shuffle_epi32(__m512i(sizes), _MM_PERM_BADC)));
    sizes |= (lane_numbers() + i) >> 2;
    seconds = greater(seconds, lesser(firsts, sizes));
    firsts = greater(firsts, sizes);
  }
  const int first = _mm512_reduce_max_epi32(__m512i(firsts));
  const int second = _mm512_reduce_max_epi32(__m512i(firsts == first ? seconds : firsts));
  const auto size = [](int bits) { return std::bit_cast<float>(bits | kQuadBits); };
  // An input that is not finite makes this NaN, and so shows in the output.
  const float scale =
      greater(size(first) * (1.f / 257), greater(size(second), 1e-30f)) * (1.f / 127);
  return {.scale = scale, .wide_quad = uint32_t(first & kQuadBits)};
}

// Writes `count` values, and zeros for the rest of a group.
TM_INLINE void round_group(std::byte* to, GroupHead& head, const float* from, int count,
                           const Matrix& matrix) {
  const float inverse = 1 / head.scale;
  Ints sums{}, highs{};
  for (int i = 0; i < matrix.group; i += kLanes) {
    const Vec value = load_as_packed(from + i, count - i, matrix.bits);
    const Pairs rounded = Pairs(_mm512_cvtps_epi32(value * inverse));
    const __m128i lows = _mm512_cvtepi32_epi8(__m512i(rounded));
    std::memcpy(to + i, &lows, sizeof lows);
    highs |= Ints(rounded + 128) >> 8;  // The low byte is signed, so it may borrow.
    sums = Ints(Pairs(sums) + rounded);
  }
  const auto quads = __v4si(_mm512_cvtepi32_epi8(__m512i(highs)));
  head.minus_sum = -sum_of(__builtin_convertvector(sums, Vec));
  head.high_bytes = quads[0] | quads[1] | quads[2] | quads[3];
}

template <int Bits>
TM_INLINE Factors levels_at(const Pair* word, int shift) {
  return quad_at<Bits>(word, shift);
}

TM_INLINE Factors inputs_at(const std::byte* left) { return load<Pair>(left) + Pairs{}; }

// Adds to each sum the products of its lane's four bytes.
TM_INLINE Ints add_products(Ints sum, Pairs levels, Pairs inputs) {
  // With the intrinsic, GCC moves and spills the sums.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
  return sum;
}

// The sum that a group starts from: what the upper halves of its wide inputs add.
template <int Bits>
TM_INLINE Ints first_sum(const GroupHead& head, const Pair* words) {
  constexpr int kQuads = 8 / Bits;  // In a word.
  const Pairs levels = levels_at<Bits>(words + size_t(head.wide_quad / kQuads) * kStrip,
                                       head.wide_quad % kQuads * Bits);
  return Ints(Pairs(add_products(Ints{}, levels, head.high_bytes + Pairs{})) << 8);
}

}  // namespace tokenmill::TM_PATH
