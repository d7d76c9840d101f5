// A band of rows times one FP8 panel. A stretch of levels is first widened to float16, which takes
// whole vectors and is done once for all the band's tiles. Each group is summed from zero and then
// scaled, in their order.
#pragma once

#include "band.h"
#include "float16.h"

namespace tokenmill::TM_PATH {

// What is widened for a tile alone stays in the first-level cache.
constexpr int kShortFp8Stretch = 64;

// Writes [line][kPanel]: for each group a line of scales, and then float16 lines.
template <Format F>
void widen_groups(Pair* to, const Pair* from, size_t strip, int groups, int group) {
  constexpr int kWords = kLanes < 8 ? kLanes : 8;  // No more than half a line, which fills one.
  using Levels = int16_t __attribute__((vector_size(4 * kWords)));
  for (int g = 0; g < groups; ++g) {
    TM_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
      const Vec scales = load(from + column / kStrip * strip + column % kStrip);
      store(reinterpret_cast<float*>(to + column), scales * fp8_factor(F));
    }
    from += kStrip, to += kPanel;
    for (int input = 0; input < group; input += 2, from += kStrip / 2, to += kPanel) {
      TM_UNROLL for (int word = 0; word < kPanel / 2; word += kWords) {
        const int own = word / (kStrip / 2), at = word % (kStrip / 2);
        const Levels both = load<Levels>(from + own * strip + at);
        const Levels first = fp8_to_f16<Levels>(F, both << 8), second = fp8_to_f16(F, both);
        std::memcpy(to + own * kStrip + at, &first, sizeof first);
        std::memcpy(to + own * kStrip + at + kStrip / 2, &second, sizeof second);
      }
    }
  }
}

// A tile's share of the levels that are widened next.
struct NextLevels {
  const void* start;
  size_t strip, pace;  // In bytes: from one strip to the next, and for each float16 line.
};

template <int Rows>
__attribute__((noinline)) void fp8_tile(float* results, const float* inputs, size_t stride,
                                        const Pair* widened, int groups, int group,
                                        NextLevels next) {
  constexpr int kVectors = tile_vectors(Rows), kTileStrips = ceil_div(kVectors * kLanes, kStrip);
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    const void* ahead = beyond(next.start, column / kStrip * next.strip);
    const auto fetch = [&](size_t) TM_INLINED {
      TM_UNROLL for (int s = 0; s < kTileStrips; ++s) { prefetch(beyond(ahead, s * next.strip)); }
      ahead = beyond(ahead, next.pace);
    };
    for (int g = 0; g < groups; ++g) {
      const Pair* scales = widened + g * (1 + group / 2) * kPanel + column;
      const Pair* columns[kVectors];
      TM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int own = (kVectors * kLanes < kStrip ? column % kStrip : 0) + v * kLanes;
        columns[v] = scales + kPanel + v * kLanes - own % kStrip + place_in_line(Format::kF16, own);
      }
      Vec sums[Rows][kVectors] = {};
      accumulate<Format::kF16>(sums, inputs + g * group, stride, columns, kPanel, group / 2, fetch);
      TM_UNROLL for (int v = 0; v < kVectors; ++v) {
        TM_UNROLL for (int r = 0; r < Rows; ++r) {
          float* total = results + r * kPanel + column + v * kLanes;
          store(total, multiply_add(sums[r][v], load(scales + v * kLanes), load(total)));
        }
      }
    }
  }
}

// One panel's outputs for up to kRowsPerTask rows.
inline void fp8_band(const Linear& op, const Operands& operands, int panel, int first, int rows,
                     Pair* widened) {
  const Matrix matrix = op.weight;
  const auto widen =
      matrix.format == Format::kE4M3 ? widen_groups<Format::kE4M3> : widen_groups<Format::kE5M2>;
  const size_t strip = size_t(matrix.column_words()) * kStrip;
  const int most = greater((rows > kTileRows ? kStretch : kShortFp8Stretch) / matrix.group, 1);
  const int groups = matrix.groups(), step = ceil_div(groups, ceil_div(groups, most));

  alignas(64) float results[kRowsPerTask][kPanel];
  std::memset(results, 0, rows * sizeof results[0]);
  for (int g = 0; g < groups; g += step) {
    const int count = lesser(step, groups - g);
    const bool last = g + step >= groups;
    const Pair* levels = matrix.panel(panel) + size_t(g) * matrix.group_words() * kStrip;
    widen(widened, levels, strip, count, matrix.group);
    const size_t bytes = step * matrix.group_words() * kLine;
    const void* next = last ? matrix.panel(panel + 1) : beyond(levels, bytes);
    for_each_tile(0, rows, [&]<int Rows>(int row) {
      const auto* left =
          reinterpret_cast<const float*>(operands.start + (first + row) * operands.stride);
      const NextLevels share{beyond(next, bytes * row / rows), strip * sizeof(Pair),
                             size_t(ceil_div(bytes * Rows, rows * count * matrix.group / 2))};
      if (last) prepare_finish(op, panel, first + row, Rows);
      fp8_tile<Rows>(results[row], left + g * matrix.group, operands.stride / sizeof(float),
                     widened, count, matrix.group, share);
      if (last) finish_rows(op, results[row], panel, first + row, Rows);
    });
  }
}

}  // namespace tokenmill::TM_PATH
