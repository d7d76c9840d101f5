// Multiplies a block of rows by one bf16 panel that is packed to 12 bits. The block's first tile
// unpacks the weights just ahead of its own arithmetic, on execution units that would otherwise be
// idle. The other tiles read what it wrote.
#pragma once

#include "matmul/pack_12bit.h"
#include "matmul/panel.h"

namespace tokenmill::TM_PATH {

// How far unpacking runs ahead: enough for a patch to reach the cache before its line is loaded.
constexpr int kPairsAhead = 8;

// Memory to prefetch, spread evenly over the arithmetic.
struct Upcoming {
  const void* start;
  size_t pace;  // The bytes for each pair, in each pass of a tile.
};

template <int Rows>
constexpr int kPasses = kPanel / kLanes / tile_vectors(Rows);

template <int Rows, bool Unpacks>
__attribute__((noinline)) void matmul_tile_12bit(float* results, const Operand* left, size_t stride,
                                                 Pair* weights, int pairs, Unpacker& shared,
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
        prefetch(byte_offset(upcoming.start, line * kLine));
    upcoming.start = byte_offset(upcoming.start, upcoming.pace);
  };
  if constexpr (Unpacks) {
    Unpacker unpacker = shared;  // A copy can stay in registers.
    for (int pair = 0; pair < lesser(kPairsAhead, pairs); ++pair) {
      unpacker.next(weights + pair * kPanel);
    }
    pass(0, [&](size_t pair) __attribute__((always_inline)) {
      fetch(3);
      if (pair + kPairsAhead < size_t(pairs))
        unpacker.next(weights + (pair + kPairsAhead) * kPanel);
    });
    shared = unpacker;
  }
  for (int column = Unpacks * kVectors * kLanes; column < kPanel; column += kVectors * kLanes) {
    pass(column, [&](size_t) __attribute__((always_inline)) { fetch(2); });
  }
}

#if defined(TM_AVX2)
// One row's sums for a whole panel fit in the registers, so its weights need not be stored.
__attribute__((noinline)) inline void matmul_row_12bit(const Linear& op, const Operands& operands,
                                                       int panel, int row) {
  constexpr int kPairsFetched = 8;
  const int pairs = op.weight.column_words();
  const auto* left = reinterpret_cast<const float*>(operands.start + row * operands.stride);
  Unpacker unpacker(Panel12Bit(op.weight.panel(panel), pairs));
  prefetch_epilogue(op, panel, row, 1);

  Vec sums[kPanel / kLanes] = {};
  const void* ahead = byte_offset(unpacker.source(), kPairsFetched * kPairBytes12Bit);
  for (int pair = 0; pair < pairs; ++pair, ahead = byte_offset(ahead, kPairBytes12Bit)) {
    if (pair + kPairsFetched == pairs) ahead = op.weight.panel(panel + 1);
    TM_UNROLL for (size_t at = 0; at < kPairBytes12Bit; at += kLine)
        prefetch<1>(byte_offset(ahead, at));
    const Vec first = splat(left[2 * pair]), second = splat(left[2 * pair + 1]);
    unpacker.next_to([&](int v, Pairs both) TM_INLINED {
      fuse_into(sums[v], Vec(both << 16), first);
      fuse_into(sums[v], Vec(high_halves(both)), second);
    });
  }
  alignas(64) float results[kPanel];
  TM_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) store(results + v * kLanes, sums[v]);
  epilogue(op, results, panel, row, 1);
}
#endif

// The slice for a block of only one tile. Unpacked, it fits in the first-level cache.
constexpr int kShortSlice = 96;

inline void matmul_panel_12bit(const Linear& op, const Operands& operands, int panel, int first,
                               int rows, Pair* unpacked) {
#if defined(TM_AVX2)
  if (rows == 1) return matmul_row_12bit(op, operands, panel, first);
#endif
  const int pairs = op.weight.column_words();
  const Pair* start = op.weight.panel(panel);
  const int step = ceil_div(pairs, ceil_div(2 * pairs, rows > kTileRows ? kSlice : kShortSlice));
  Unpacker unpacker(Panel12Bit(start, pairs));

  alignas(64) float results[kRowsPerTask][kPanel];
  std::memset(results, 0, rows * sizeof results[0]);
  for (int pair = 0; pair < pairs; pair += step) {
    const int count = lesser(step, pairs - pair);
    const bool last = pair + step >= pairs;
    const void* next = last ? start + size_t(pairs) * kPanel
                            : byte_offset(unpacker.source(), count * kPairBytes12Bit);
    for_each_tile(0, rows, [&]<int Rows>(int row) {
      const auto* left =
          reinterpret_cast<const Operand*>(operands.start + (first + row) * operands.stride);
      const Upcoming upcoming{
          byte_offset(next, step * kPairBytes12Bit * row / rows),
          size_t(ceil_div(step * kPairBytes12Bit * Rows, count * rows * kPasses<Rows>))};
      auto tile = matmul_tile_12bit<Rows, true>;
      if constexpr (2 * Rows >= kTileRows) tile = row == 0 ? tile : matmul_tile_12bit<Rows, false>;
      if (last) prefetch_epilogue(op, panel, first + row, Rows);
      tile(results[row], left + 2 * pair, operands.stride / sizeof(Operand), unpacked, count,
           unpacker, upcoming);
      if (last) epilogue(op, results[row], panel, first + row, Rows);
    });
  }
}

}  // namespace tokenmill::TM_PATH
