// The product with a squeezed panel. A band's first tile expands the weights just ahead of its own
// sums, in the units that those leave idle, and the other tiles read what it wrote.
#pragma once

#include "band.h"
#include "squeeze.h"

namespace tokenmill::TM_PATH {

// Far enough that a patch has reached the cache before its line is loaded.
constexpr int kPairsAhead = 8;

// Bytes to fetch, spread evenly over the arithmetic.
struct Upcoming {
  const void* start;
  size_t pace;  // For each pair of each pass of a tile.
};

template <int Rows>
constexpr int kPasses = kPanel / kLanes / tile_vectors(Rows);

template <int Rows, bool Expands>
__attribute__((noinline)) void squeezed_tile(float* results, const Operand* left, size_t stride,
                                             Pair* weights, int pairs, Expander& shared,
                                             Upcoming upcoming) {
  constexpr int kVectors = tile_vectors(Rows);
  const auto pass = [&](int column, auto each_pair) __attribute__((always_inline)) {
    const Pair* columns[kVectors];
    TM_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = weights + column + v * kLanes;
    accumulate_into<Rows>(results + column, left, stride, columns, kPanel, pairs, each_pair);
  };
  // Over four passes, one line at a time is enough.
  const auto fetch = [&](int lines) __attribute__((always_inline)) {
    TM_UNROLL for (int line = 0; line < (kPasses<Rows> == 4 ? 1 : lines); ++line)
        prefetch(beyond(upcoming.start, line * kLine));
    upcoming.start = beyond(upcoming.start, upcoming.pace);
  };
  if constexpr (Expands) {
    Expander expander = shared;  // A copy can stay in registers.
    for (int pair = 0; pair < lesser(kPairsAhead, pairs); ++pair) {
      expander.next(weights + pair * kPanel);
    }
    pass(0, [&](size_t pair) __attribute__((always_inline)) {
      fetch(3);
      if (pair + kPairsAhead < size_t(pairs))
        expander.next(weights + (pair + kPairsAhead) * kPanel);
    });
    shared = expander;
  }
  for (int column = Expands * kVectors * kLanes; column < kPanel; column += kVectors * kLanes) {
    pass(column, [&](size_t) __attribute__((always_inline)) { fetch(2); });
  }
}

#if TM_LANES == 8
// One row's sums for a whole panel fit in the registers, so its weights need not be stored.
__attribute__((noinline)) inline void squeezed_row(const Linear& op, const Operands& operands,
                                                   int panel, int row) {
  constexpr int kPairsFetched = 8;
  const int pairs = op.weight.column_words();
  const auto* left = reinterpret_cast<const float*>(operands.start + row * operands.stride);
  Expander expander(Squeezed(op.weight.panel(panel), pairs));
  prepare_finish(op, panel, row, 1);

  Vec sums[kPanel / kLanes] = {};
  const void* ahead = beyond(expander.source(), kPairsFetched * kSqueezedPairBytes);
  for (int pair = 0; pair < pairs; ++pair, ahead = beyond(ahead, kSqueezedPairBytes)) {
    if (pair + kPairsFetched == pairs) ahead = op.weight.panel(panel + 1);
    TM_UNROLL for (size_t at = 0; at < kSqueezedPairBytes; at += kLine)
        prefetch<1>(beyond(ahead, at));
    const Vec first = splat(left[2 * pair]), second = splat(left[2 * pair + 1]);
    expander.next_to([&](int v, Pairs both) TM_INLINED {
      fuse_into(sums[v], Vec(both << 16), first);
      fuse_into(sums[v], Vec(high_halves(both)), second);
    });
  }
  alignas(64) float results[kPanel];
  TM_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) store(results + v * kLanes, sums[v]);
  finish_rows(op, results, panel, row, 1);
}
#endif

// What is expanded for a tile alone stays in the first-level cache.
constexpr int kShortStretch = 96;

inline void squeezed_band(const Linear& op, const Operands& operands, int panel, int first,
                          int rows, Pair* expanded) {
#if TM_LANES == 8
  if (rows == 1) return squeezed_row(op, operands, panel, first);
#endif
  const int pairs = op.weight.column_words();
  const Pair* start = op.weight.panel(panel);
  const int step =
      ceil_div(pairs, ceil_div(2 * pairs, rows > kTileRows ? kStretch : kShortStretch));
  Expander expander(Squeezed(start, pairs));

  alignas(64) float results[kRowsPerTask][kPanel];
  std::memset(results, 0, rows * sizeof results[0]);
  for (int pair = 0; pair < pairs; pair += step) {
    const int count = lesser(step, pairs - pair);
    const bool last = pair + step >= pairs;
    const void* next = last ? start + size_t(pairs) * kPanel
                            : beyond(expander.source(), count * kSqueezedPairBytes);
    for_each_tile(0, rows, [&]<int Rows>(int row) {
      const auto* left =
          reinterpret_cast<const Operand*>(operands.start + (first + row) * operands.stride);
      const Upcoming upcoming{
          beyond(next, step * kSqueezedPairBytes * row / rows),
          size_t(ceil_div(step * kSqueezedPairBytes * Rows, count * rows * kPasses<Rows>))};
      auto tile = squeezed_tile<Rows, true>;
      if constexpr (2 * Rows >= kTileRows) tile = row == 0 ? tile : squeezed_tile<Rows, false>;
      if (last) prepare_finish(op, panel, first + row, Rows);
      tile(results[row], left + 2 * pair, operands.stride / sizeof(Operand), expanded, count,
           expander, upcoming);
      if (last) finish_rows(op, results[row], panel, first + row, Rows);
    });
  }
}

}  // namespace tokenmill::TM_PATH
