// Multiplies a block of rows by one FP8 panel. Each group is summed from zero, scaled, and added to
// the total in order. Levels are widened to float16 in memory, and converted to float as they are
// loaded again, which takes half the time of converting a register.
#pragma once

#include "matmul/panel.h"

namespace tokenmill::TM_PATH {

// A line of levels becomes two float16 lines, `apart` words from each other.
template <Format F>
TM_INLINE void widen_line(Pair* to, size_t apart, const Pair* from) {
  constexpr int kHalf = kStrip / 2, kWords = kLanes < kHalf ? kLanes : kHalf;
  using Levels = int16_t __attribute__((vector_size(4 * kWords)));
  TM_UNROLL for (int word = 0; word < kStrip; word += kWords) {
    const Levels both = load<Levels>(from + word);
    Pair* line = to + word / kHalf * apart + word % kHalf;
    reinterpret_cast<Unaligned<Levels>*>(line)->value = fp8_to_f16<Levels>(F, both << 8);
    reinterpret_cast<Unaligned<Levels>*>(line + kHalf)->value = fp8_to_f16(F, both);
  }
}

// Finds where each of a tile's vectors starts, in float16 lines that lie side by side.
template <int Vectors>
TM_INLINE void find_columns(const Pair* (&columns)[Vectors], const Pair* lines, int column) {
  TM_UNROLL for (int v = 0; v < Vectors; ++v) {
    const int own = (Vectors * kLanes < kStrip ? column % kStrip : 0) + v * kLanes;
    columns[v] = lines + own / kStrip * kStrip + offset_in_line(Format::kF16, own);
  }
}

template <int Rows, int Vectors, class ScaleOf>
TM_INLINE void add_scaled(float* results, const Vec (&sums)[Rows][Vectors], ScaleOf scale_of) {
  TM_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Vec scale = scale_of(v * kLanes);
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      float* total = results + r * kPanel + v * kLanes;
      store(total, multiply_add(sums[r][v], scale, load(total)));
    }
  }
}

// For a block of only one tile. It widens into a ring buffer just ahead of the arithmetic, so that
// memory is never idle.
template <int Rows, Format F>
__attribute__((noinline)) void matmul_single_tile_fp8(float* results, const float* inputs,
                                                      size_t stride, const Matrix& matrix,
                                                      int panel) {
  constexpr int kVectors = tile_vectors(Rows), kTileStrips = ceil_div(kVectors * kLanes, kStrip);
  constexpr int kWidth = kTileStrips * kStrip, kAhead = kLinesAhead * kPanel / kWidth, kLead = 2;
  const size_t lines = matrix.column_words(), strip = lines * kStrip;
  const int group_lines = matrix.group_words();
  alignas(64) Pair ring[2 * kLead][2 * kWidth];
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    const Pair* start = matrix.panel(panel) + column / kStrip * strip;
    // Lines of scales are widened too, and never read.
    const auto widen = [&](size_t line) TM_INLINED {
      TM_UNROLL for (int s = 0; s < kTileStrips; ++s) {
        const Pair* from = start + s * strip + lesser(line, lines - 1) * kStrip;
        prefetch<1>(byte_offset(from, kAhead * kLine));
        widen_line<F>(ring[line % (2 * kLead)] + s * kStrip, kWidth, from);
      }
    };
    for (int line = 1; line < kLead; ++line) widen(line);
    const float* left = inputs;
    for (size_t first = 0; first < lines; first += group_lines) {
      Vec sums[Rows][kVectors] = {};
      widen(first + kLead);
      for (size_t line = first + 1; line < first + group_lines; ++line, left += 4) {
        widen(line + kLead);
        const Pair* columns[kVectors];
        find_columns(columns, ring[line % (2 * kLead)], column);
        accumulate<Format::kF16>(sums, left, stride, columns, kWidth, 2, [](size_t) {});
      }
      const Pair* scales = start + first * kStrip + column % kStrip;
      add_scaled(results + column, sums, [&](int own) TM_INLINED {
        return load(scales + own / kStrip * strip + own % kStrip) * fp8_factor(F);
      });
    }
  }
}

// Writes [line][kPanel]: for each group a line of scales, and then float16 lines.
template <Format F>
void widen_groups(Pair* to, const Pair* from, size_t strip, int groups, int group) {
  for (int g = 0; g < groups; ++g) {
    TM_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
      const Vec scales = load(from + column / kStrip * strip + column % kStrip);
      store(reinterpret_cast<float*>(to + column), scales * fp8_factor(F));
    }
    from += kStrip, to += kPanel;
    for (int input = 0; input < group; input += 4, from += kStrip, to += 2 * kPanel) {
      TM_UNROLL for (int s = 0; s < kPanel / kStrip; ++s) {
        widen_line<F>(to + s * kStrip, kPanel, from + s * strip);
      }
    }
  }
}

// One tile's share of prefetching the next slice's levels.
struct NextLevels {
  const void* start;
  size_t strip, pace;  // In bytes: between strips, and to prefetch for each float16 line.
};

// For a block of several tiles, which share a slice that has been widened once.
template <int Rows>
__attribute__((noinline)) void matmul_tile_fp8(float* results, const float* inputs, size_t stride,
                                               const Pair* widened, int groups, int group,
                                               NextLevels next) {
  constexpr int kVectors = tile_vectors(Rows), kTileStrips = ceil_div(kVectors * kLanes, kStrip);
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    const void* ahead = byte_offset(next.start, column / kStrip * next.strip);
    const auto fetch = [&](size_t) TM_INLINED {
      TM_UNROLL for (int s = 0; s < kTileStrips; ++s) {
        prefetch(byte_offset(ahead, s * next.strip));
      }
      ahead = byte_offset(ahead, next.pace);
    };
    for (int g = 0; g < groups; ++g) {
      const Pair* scales = widened + g * (1 + group / 2) * kPanel;
      const Pair* columns[kVectors];
      find_columns(columns, scales + kPanel + column / kStrip * kStrip, column);
      Vec sums[Rows][kVectors] = {};
      accumulate<Format::kF16>(sums, inputs + g * group, stride, columns, kPanel, group / 2, fetch);
      add_scaled(results + column, sums,
                 [&](int own) TM_INLINED { return load(scales + column + own); });
    }
  }
}

// Computes one panel's outputs for up to kRowsPerTask rows.
template <Format F>
void matmul_panel_fp8(const Linear& op, const Operands& operands, int panel, int first, int rows,
                      Pair* widened) {
  const Matrix matrix = op.weight;
  const size_t stride = operands.stride / sizeof(float);
  const float* inputs = reinterpret_cast<const float*>(operands.start) + first * stride;
  alignas(64) float results[kRowsPerTask][kPanel];
  std::memset(results, 0, rows * sizeof results[0]);
  if (rows <= kTileRows) {
    prefetch_epilogue(op, panel, first, rows);
    with_rows(rows, [&]<int Rows>() {
      matmul_single_tile_fp8<Rows, F>(results[0], inputs, stride, matrix, panel);
    });
    return epilogue(op, results[0], panel, first, rows);
  }

  const size_t strip = size_t(matrix.column_words()) * kStrip;
  const int groups = matrix.groups();
  const int step = ceil_div(groups, ceil_div(groups, kSlice / matrix.group));
  for (int g = 0; g < groups; g += step) {
    const int count = lesser(step, groups - g);
    const bool last = g + step >= groups;
    const Pair* levels = matrix.panel(panel) + size_t(g) * matrix.group_words() * kStrip;
    widen_groups<F>(widened, levels, strip, count, matrix.group);
    const size_t bytes = step * matrix.group_words() * kLine;
    const void* next = last ? matrix.panel(panel + 1) : byte_offset(levels, bytes);
    for_each_tile(0, rows, [&]<int Rows>(int row) {
      const NextLevels share{byte_offset(next, bytes * row / rows), strip * sizeof(Pair),
                             size_t(ceil_div(bytes * Rows, rows * count * matrix.group / 2))};
      if (last) prefetch_epilogue(op, panel, first + row, Rows);
      matmul_tile_fp8<Rows>(results[row], inputs + row * stride + g * matrix.group, stride, widened,
                            count, matrix.group, share);
      if (last) epilogue(op, results[row], panel, first + row, Rows);
    });
  }
}

}  // namespace tokenmill::TM_PATH
