// The product with a quantised matrix: exact integer sums within a group, floats across groups.
//
// Inputs become integers, with a scale for each group of each row.
#pragma once

#include "tile.h"
#if defined(__AVX512VNNI__)
#include "byte_products.h"
#elif TM_LANES == 8
#include "narrow_products.h"
#else
#include "short_products.h"
#endif

namespace tokenmill::TM_PATH {

// On AVX2, the factors of a product take half the registers.
constexpr int kIntegerTileRows = kLanes == 8 ? 4 : kTileRows;

constexpr int integer_tile_vectors(int rows) {
  return kLanes == 4 && rows == 1 ? 4 : tile_vectors(rows);
}

TM_INLINE int group_bytes(const Matrix& matrix) {
  return sizeof(GroupHead) + matrix.group * sizeof(Input);
}

inline void to_integer_operands(std::byte* to, const float* from, const Matrix& shared) {
  const Matrix matrix = shared;  // So that no store can change it.
  // Measuring a group is one long chain, so several are measured before any is rounded.
  constexpr int kTogether = 16;
  for (int first = 0; first < matrix.depth; first += kTogether * matrix.group) {
    const int count = lesser(kTogether * matrix.group, matrix.depth - first);
    const float* values = from + first;
    float gathered[kTogether * kLargestGroup];
    if (matrix.order) {
      for (int i = 0; i < count; ++i) gathered[i] = from[matrix.order[first + i]];
      values = gathered;
    }
    GroupHead heads[kTogether];
    for (int g = 0, at = 0; at < count; ++g, at += matrix.group) {
      heads[g] = measure_group(values + at, lesser(matrix.group, count - at), matrix);
    }
    for (int g = 0, at = 0; at < count; ++g, at += matrix.group, to += group_bytes(matrix)) {
      GroupHead head = heads[g];
      round_group(to + sizeof head, head, values + at, lesser(matrix.group, count - at), matrix);
      std::memcpy(to, &head, sizeof head);
    }
  }
}

// totals[row][column] += left[row] . right[column], group by group in their order.
// `each_word` runs for each word of levels, for prefetches.
template <int Bits, int Rows, int Vectors, class EachWord>
TM_INLINE void accumulate_groups(float* totals, const std::byte* left, size_t left_stride,
                                 const Pair* const (&right)[Vectors], const Matrix& matrix,
                                 size_t words, EachWord each_word) {
  // A product takes this many Pairs of a row's inputs. Their levels span kShift bits of each part
  // of a word that is as wide as an Input, and so may reach into the next word.
  constexpr size_t kPairs = sizeof(Factors) / sizeof(Pairs), kShift = kPairs * Bits;
  constexpr size_t kWords = ceil_div(kShift, 8 * sizeof(Input));
  const size_t group_words = matrix.group_words();
  for (size_t first = 0; first < words; first += group_words) {
    const std::byte* heads = left;
    left += sizeof(GroupHead);
    Ints sums[Rows][Vectors];
    TM_UNROLL for (int row = 0; row < Rows; ++row) {
      const auto head = load<GroupHead>(heads + row * left_stride);
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = first_sum<Bits>(head, right[v] + (first + 1) * kStrip);
      }
    }
    size_t word = first + 1;
    do {
      TM_UNROLL for (size_t i = 0; i < kWords; ++i) each_word(word + i);
      TM_UNROLL for (size_t shift = 0; shift < 8 * sizeof(Input); shift += kShift) {
        Factors levels[Vectors];
        TM_UNROLL for (int v = 0; v < Vectors; ++v) {
          levels[v] = levels_at<Bits>(right[v] + word * kStrip, shift);
        }
        TM_UNROLL for (int row = 0; row < Rows; ++row) {
          const Factors inputs = inputs_at(left + row * left_stride);
          TM_UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[row][v] = add_products(sums[row][v], levels[v], inputs);
          }
        }
        left += kPairs * sizeof(Pair);
        asm volatile("" ::: "memory");  // As in `accumulate`.
      }
    } while ((word += kWords) < first + group_words);
    TM_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Pairs both = load<Pairs>(right[v] + first * kStrip);
      const Vec scale = Vec(both & ~kZeroBits);
      const Vec zero = __builtin_convertvector(Ints(both & kZeroBits), Vec);
      TM_UNROLL for (int row = 0; row < Rows; ++row) {
        const auto head = load<GroupHead>(heads + row * left_stride);
        const Vec sum =
            multiply_add(zero, splat(head.minus_sum), __builtin_convertvector(sums[row][v], Vec));
        float* total = totals + row * kPanel + v * kLanes;
        store(total, multiply_add(sum * scale, splat(head.scale), load(total)));
      }
    }
  }
}

}  // namespace tokenmill::TM_PATH
