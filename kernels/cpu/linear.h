// Rows times a packed matrix, with the bias, the activation and the residual fused in.
#pragma once

#include "integer_tile.h"
#include "lora.h"
#include "pointwise.h"
#include "rows.h"
#include "squeezed_tile.h"

namespace tokenmill::TM_PATH {

// Where a row's share of a panel's outputs goes.
struct Outputs {
  TM_INLINE Outputs(const Linear& op, size_t row, int panel) {
    const int width = op.gated ? kPanel / 2 : kPanel;
    at = row * op.outputs + panel * width;
    count = lesser(width, op.outputs - panel * width);
  }

  size_t at;
  int count;
};

// Asks for all that `finish_rows` will touch. Rows lie too far apart for the hardware to guess.
TM_INLINE void prepare_finish(const Linear& op, int panel, int first, int rows) {
  if (op.lora) fetch_pieces(op, panel, first, rows);
  for (int row = first; row < first + rows; ++row) {
    const Outputs outputs(op, row, panel);
    for (size_t at = outputs.at; at < outputs.at + outputs.count; at += kStrip) {
      prefetch(op.out + at);
      if (op.residual) prefetch(op.residual + at);
    }
  }
}

// Turns a tile's sums, [row][kPanel], into outputs.
__attribute__((noinline)) inline void finish_rows(const Linear& shared, float* sums, int panel,
                                                  int first, int rows) {
  const Linear op = shared;  // So that no store can change it.
  for (int row = first; row < first + rows; ++row, sums += kPanel) {
    if (op.lora) expand(shared, sums, row, panel);
    for (int i = 0; op.bias && i < kPanel; i += kLanes) {
      store(sums + i, load(sums + i) + load(op.bias + panel * kPanel + i));
    }
    const auto [at, count] = Outputs(op, row, panel);
    const auto finish = [&](int i, int left) __attribute__((always_inline)) {
      const float* own = sums + i + (op.gated ? i / kStrip * kStrip : 0);
      Vec value = activate(op.activation, load(own));
      if (op.gated) value *= load(own + kStrip);
      if (op.residual) value += load_some(op.residual + at + i, left);
      store_some(op.out + at + i, value, left);
    };
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) finish(i, kLanes);
    if (i < count) finish(i, count - i);
  }
}

// A matrix's left side, in the form that its tiles read.
struct Operands {
  static size_t row_bytes(const Matrix& matrix) {
    const int bytes = matrix.bits == 16 ? round_up(matrix.depth, kStrip) * sizeof(Operand)
                                        : matrix.groups() * group_bytes(matrix);
    // The extra cache line keeps rows whose size is a power of two out of one cache set.
    return round_up(bytes, 32) + 64;
  }

  void write(const Matrix& matrix, size_t row, const float* from) const {
    if (matrix.bits != 16) return to_integer_operands(start + row * stride, from, matrix);
    to_operands(reinterpret_cast<Operand*>(start + row * stride), from, matrix.depth,
                round_up(matrix.depth, kStrip));
  }

  std::byte* start;
  size_t stride;
};

constexpr int kRowsPerTask = 8 * kTileRows;

// A panel is taken a stretch of about this many inputs at a time, which stays in the second-level
// cache while a band's tiles pass over it. The sums carry over, so their order does not change.
constexpr int kStretch = 1024;
constexpr size_t kSmallPanelBytes = 320 << 10;  // So small that it stays there whole.

enum class Fetch {
  kOwn,   // A tile alone only streams, and looks kLinesAhead.
  kNext,  // Tiles fetch the next stretch between them, so that arithmetic and traffic overlap.
  kNone,  // An earlier band has left the weights in the cache.
};
constexpr int kLinesAhead = 12;

// A stretch of a panel, and a tile's share of fetching the next one.
struct Stretch {
  const Pair* weights;
  int words;
  size_t ahead;  // In bytes from a column's start. It may lead past the matrix.
  size_t pace;   // In bytes for each word.
};

template <int Rows, int Bits, Fetch Fetching>
__attribute__((noinline)) void linear_tile(float* results, const std::byte* left, size_t stride,
                                           const Matrix& matrix, const Stretch& stretch) {
  constexpr int kVectors = Bits == 16 ? tile_vectors(Rows) : integer_tile_vectors(Rows);
  const size_t strip = size_t(matrix.column_words()) * kStrip;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    const Pair* columns[kVectors];
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int own = column + v * kLanes;
      columns[v] = stretch.weights + own / kStrip * strip + own % kStrip;
    }
    const auto fetch = [&](size_t word) __attribute__((always_inline)) {
      TM_UNROLL for (int v = 0; v < kVectors; v += kStrip / kLanes) {
        if (Fetching == Fetch::kOwn) prefetch<1>(beyond(columns[v], (word + kLinesAhead) * kLine));
        if (Fetching == Fetch::kNext)
          prefetch(beyond(columns[v], stretch.ahead + word * stretch.pace));
      }
    };
    if constexpr (Bits == 16) {
      accumulate_into<Rows>(results + column, reinterpret_cast<const Operand*>(left),
                            stride / sizeof(Operand), columns, kStrip, stretch.words, fetch);
    } else {
      accumulate_groups<Bits, Rows>(results + column, left, stride, columns, matrix, stretch.words,
                                    fetch);
    }
  }
}

// One panel's outputs for up to kRowsPerTask rows.
template <int Bits>
void linear_band(const Linear& op, const Operands& operands, int panel, int first, int rows) {
  const Matrix& matrix = op.weight;
  // Stretches end between pairs, or between groups.
  const int unit_words = Bits == 16 ? 1 : matrix.group_words();
  const size_t unit_bytes = Bits == 16 ? 2 * sizeof(Operand) : group_bytes(matrix);
  const int words = matrix.column_words(), units = words / unit_words;
  const int step = ceil_div(units, ceil_div(matrix.depth, kStretch));
  const bool cached = first > 0 && size_t(words) * kPanel * sizeof(Pair) <= kSmallPanelBytes;

  alignas(64) float results[kRowsPerTask][kPanel];
  std::memset(results, 0, rows * sizeof results[0]);
  for (int unit = 0; unit < units; unit += step) {
    const int word = unit * unit_words, count = lesser(step, units - unit) * unit_words;
    const Pair* weights = matrix.panel(panel) + size_t(word) * kStrip;
    const bool last = unit + step >= units;
    const size_t next = last ? size_t(words) * (kPanel / kStrip) - word : count;
    for_each_tile(0, rows, [&]<int Rows>(int row) {
      const std::byte* left = operands.start + (first + row) * operands.stride + unit * unit_bytes;
      const Stretch stretch{weights, count, (next + count * row / rows) * kLine,
                            size_t(ceil_div(kLine * Rows, rows))};
      auto tile = linear_tile<Rows, Bits, Fetch::kOwn>;
      // Of more rows than one tile holds, every tile has at least half as many.
      if constexpr (2 * Rows >= kTileRows) {
        if (rows > Rows) {
          tile = cached ? linear_tile<Rows, Bits, Fetch::kNone>
                        : linear_tile<Rows, Bits, Fetch::kNext>;
        }
      }
      if (last) prepare_finish(op, panel, first + row, Rows);
      tile(results[row], left, operands.stride, matrix, stretch);
      if (last) finish_rows(op, results[row], panel, first + row, Rows);
    });
  }
}

// What is expanded for a tile alone stays in the first-level cache.
constexpr int kShortStretch = 96;
constexpr size_t kBandScratchBytes = kStretch * kPanel * sizeof(Bf16);

inline void squeezed_band(const Linear& op, const Operands& operands, int panel, int first,
                          int rows, Pair* expanded) {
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

// `scratch` has kBandScratchBytes.
inline void multiply_band(const Linear& op, const Operands& operands, int panel, int first,
                          int rows, std::byte* scratch) {
  if (op.weight.bits == 8) return linear_band<8>(op, operands, panel, first, rows);
  if (op.weight.bits == 4) return linear_band<4>(op, operands, panel, first, rows);
  if (!Squeezed::marks(op.weight, panel)) return linear_band<16>(op, operands, panel, first, rows);
  squeezed_band(op, operands, panel, first, rows, reinterpret_cast<Pair*>(scratch));
}

inline int count_panels(const Linear& op) {
  return ceil_div(op.outputs, op.gated ? kPanel / 2 : kPanel);
}

inline void multiply(Pool& pool, const Linear& op, const Operands& operands, int rows) {
  const int panels = count_panels(op), bands = ceil_div(rows, kRowsPerTask);
  const int band_rows = round_up(ceil_div(rows, bands), kTileRows);
  pool.run(panels * bands, kBandScratchBytes, [&](int task, std::byte* scratch) {
    const int first = task % bands * band_rows;
    multiply_band(op, operands, task / bands, first, lesser(band_rows, rows - first), scratch);
  });
}

inline void adapted_linear(Pool& pool, Linear op, int rows) {
  Lora lora = *op.lora;
  op.lora = &lora;
  const size_t stride = Operands::row_bytes(op.weight);
  const size_t shrunk = lora.count * lora.max_rank * sizeof(Operand);
  const size_t bytes = rows * (stride + shrunk + sizeof(Gathered)) + lora.slots * sizeof(int);
  const Operands operands{pool.shared(bytes), stride};
  lora.shrunk = operands.start + rows * stride;
  auto* groups = reinterpret_cast<Gathered*>(operands.start + rows * (stride + shrunk));
  const int shrinks =
      lora.count * gather_by_slot(lora, rows, groups, reinterpret_cast<int*>(groups + rows));

  const size_t scratch_bytes = kTileRows * gathered_stride(op.inputs) * sizeof(Operand);
  pool.run(shrinks + ceil_div(rows, kTileRows), scratch_bytes, [&](int task, std::byte* scratch) {
    if (task < shrinks) return shrink(op, task % lora.count, groups[task / lora.count], scratch);
    const int first = (task - shrinks) * kTileRows;
    for (int row = first; row < lesser(rows, first + kTileRows); ++row) {
      operands.write(op.weight, row, op.in + size_t(row) * op.inputs);
    }
  });
  multiply(pool, op, operands, rows);
}

inline void linear(Pool& pool, const Linear& op, int rows) {
  if (op.lora) return adapted_linear(pool, op, rows);
  const size_t stride = Operands::row_bytes(op.weight);
  const Operands operands{pool.shared(rows * stride), stride};
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    operands.write(op.weight, row, op.in + row * op.inputs);
  });
  multiply(pool, op, operands, rows);
}

}  // namespace tokenmill::TM_PATH
