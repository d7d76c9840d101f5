// The one matrix product under linear layers and attention: a tile of sums held in registers.
#pragma once

#include "widen.h"

namespace tokenmill::TM_PATH {

constexpr int kTileRows = kLanes == 4 ? 4 : 6;

// As many vectors across as the registers hold, so that few rows still have independent sums.
constexpr int tile_vectors(int rows) { return kLanes == 16 || rows == 2 ? 4 : rows == 1 ? 8 : 2; }

// Left to choose, GCC writes the result over a factor, and then moves and spills the sums.
TM_INLINE void fuse_into(Vec& sum, Vec a, Vec b) {
#if TM_LANES == 16
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif TM_LANES == 8
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// The same place in each of a tile's rows. Left to itself, GCC keeps an address for each, and runs
// out of registers.
template <int Rows>
class RowCursor {
  static_assert(Rows <= 6);

 public:
  TM_INLINE RowCursor(const Operand* first, size_t stride)
      : upper_(first), lower_(first + (Rows > 3 ? 3 * stride : 0)), stride_(stride) {}

  TM_INLINE const Operand* operator[](int row) const {
    return (row < 3 ? upper_ : lower_) + row % 3 * stride_;
  }
  TM_INLINE void advance(int count) {
    upper_ += count, lower_ += count;
    asm("" : "+r"(upper_), "+r"(lower_));
  }

 private:
  const Operand *upper_, *lower_;
  size_t stride_;
};

// sums[row][vector] += left[row] . right[vector], over `pairs` lines and strictly in their order.
// `each_pair` runs once an iteration, for prefetches.
template <Format F = Format::kBf16, int Rows, int Vectors, class EachPair>
TM_INLINE void accumulate(Vec (&sums)[Rows][Vectors], const Operand* left, size_t left_stride,
                          const Pair* const (&right)[Vectors], size_t right_stride, int pairs,
                          EachPair each_pair) {
  static_assert(kHasFloatOperands || F == Format::kBf16);
#if TM_LANES == 8
  RowCursor<Rows> rows(left, left_stride);
#endif
  for (size_t pair = 0; pair < size_t(pairs); ++pair) {
    each_pair(pair);
#if defined(__AVX512BF16__)
    Pairs columns[Vectors];
    TM_UNROLL for (int v = 0; v < Vectors; ++v) {
      columns[v] = load<Pairs>(right[v] + pair * right_stride);
    }
    TM_UNROLL for (int row = 0; row < Rows; ++row) {
      const __m512i value = _mm512_set1_epi32(load<Pair>(left + row * left_stride + 2 * pair));
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = _mm512_dpbf16_ps(sums[row][v], __m512bh(columns[v]), __m512bh(value));
      }
    }
#else
    TM_UNROLL for (int input = 0; input < kLineInputs<F>; ++input) {
      const auto column = [&](int v) TM_INLINED {
        return widen<F>(right[v] + pair * right_stride, input);
      };
      // One row uses each column once, and AVX2 has no registers to hold them all meanwhile.
      constexpr bool kHeld = Rows > 1 || F == Format::kBf16;
      Vec columns[Vectors];
      TM_UNROLL for (int v = 0; v < (kHeld ? Vectors : 0); ++v) columns[v] = column(v);
      TM_UNROLL for (int row = 0; row < Rows; ++row) {
#if TM_LANES == 8
        const Vec value = splat(rows[row][input]);
#else
        const Vec value = splat(left[row * left_stride + kLineInputs<F> * pair + input]);
#endif
        TM_UNROLL for (int v = 0; v < Vectors; ++v) {
          fuse_into(sums[row][v], kHeld ? columns[v] : column(v), value);
        }
      }
      // Loading the columns again is cheaper than the spills that keeping them would cause.
      asm volatile("" ::: "memory");
    }
#endif
#if TM_LANES == 8
    rows.advance(kLineInputs<F>);
#endif
  }
}

// The same, for sums that are kept between calls as [row][kPanel].
template <int Rows, Format F = Format::kBf16, int Vectors, class EachPair>
TM_INLINE void accumulate_into(float* kept, const Operand* left, size_t left_stride,
                               const Pair* const (&right)[Vectors], size_t right_stride, int pairs,
                               EachPair each_pair) {
  Vec sums[Rows][Vectors];
  TM_UNROLL for (int r = 0; r < Rows; ++r) {
    TM_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(kept + r * kPanel + v * kLanes);
  }
  accumulate<F>(sums, left, left_stride, right, right_stride, pairs, each_pair);
  TM_UNROLL for (int r = 0; r < Rows; ++r) {
    TM_UNROLL for (int v = 0; v < Vectors; ++v) store(kept + r * kPanel + v * kLanes, sums[r][v]);
  }
}

template <int Rows = kTileRows, class Body>
TM_INLINE void with_rows(int rows, Body body) {
  if (rows == Rows) return body.template operator()<Rows>();
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// Calls body.operator()<Rows>(first_row) on tiles of nearly equal height.
template <int MostRows = kTileRows, class Body>
TM_INLINE void for_each_tile(int first, int end, Body body) {
  for (int tiles = ceil_div(end - first, MostRows); tiles > 0; --tiles) {
    const int rows = ceil_div(end - first, tiles);
    with_rows<MostRows>(rows, [&]<int Rows>() { body.template operator()<Rows>(first); });
    first += rows;
  }
}

// By way of an integer, because a prefetch may look past an array's end.
TM_INLINE const void* beyond(const void* start, size_t bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + bytes);
}

template <int CacheLevel = 2>
TM_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 4 - CacheLevel);
  // GCC takes a function that only prefetches for one with no effect, and drops the calls to it.
  asm volatile("");
}

}  // namespace tokenmill::TM_PATH
