// A band of rows times one panel of a plain or integer matrix.
#pragma once

#include "finish.h"
#include "integer_tile.h"

namespace tokenmill::TM_PATH {

// A matrix's left side, in the form that its tiles read.
struct Operands {
  // Scaling each group's integer sums would keep the matrix unit waiting, so it has 8-bit weights
  // widened to bf16. Widening 4-bit ones would take longer than reading them.
  static bool are_integers(const Matrix& matrix) {
    return kHasMatrixUnit ? matrix.format == Format::kInt4 : is_integer(matrix.format);
  }

  static int padded_depth(const Matrix& matrix) {
    return round_up(matrix.depth, is_fp8(matrix.format) ? matrix.group : kChunk);
  }

  static size_t row_bytes(const Matrix& matrix) {
    const int bytes = are_integers(matrix) ? matrix.groups() * group_bytes(matrix)
                                           : padded_depth(matrix) * sizeof(Operand);
    // The extra cache line keeps rows whose size is a power of two out of one cache set.
    return round_up(bytes, 2 * kChunk) + 64;
  }

  void write(const Matrix& matrix, size_t row, const float* from) const {
    if (are_integers(matrix)) return to_integer_operands(start + row * stride, from, matrix);
    auto* to = reinterpret_cast<Operand*>(start + row * stride);
    const int padded = padded_depth(matrix);
    if (!matrix.order) return to_operands(to, from, matrix.depth, padded);
    for (int first = 0; first < padded; first += kChunk) {
      float gathered[kChunk];
      const int count = lesser(kChunk, matrix.depth - first);
      for (int i = 0; i < count; ++i) gathered[i] = from[matrix.order[first + i]];
      to_operands(to + first, gathered, count, kChunk);
    }
  }

  std::byte* start;
  size_t stride;
};

constexpr int kBandUnit = kHasMatrixUnit ? 32 : kTileRows;
constexpr int kRowsPerTask = kHasMatrixUnit ? 256 : 22 * kTileRows;

// A panel is taken a stretch of about this many inputs at a time, which stays in the second-level
// cache while a band's tiles pass over it. The sums carry over, so their order does not change.
constexpr int kStretch = 1024;

enum class Fetch {
  kOwn,   // A tile alone only streams, and looks kLinesAhead.
  kNext,  // Tiles fetch the next stretch between them, so that arithmetic and traffic overlap.
};
constexpr int kLinesAhead = 12;

// A stretch of a panel, and a tile's share of fetching the next one.
struct Stretch {
  const Pair* weights;
  int words;
  size_t ahead;  // In bytes from a column's start. It may lead past the matrix.
  size_t pace;   // In bytes for each word.
};

template <int Rows, Format F, Fetch Fetching>
__attribute__((noinline)) void linear_tile(float* results, const std::byte* left, size_t stride,
                                           const Matrix& matrix, const Stretch& stretch) {
  constexpr int kVectors = is_integer(F) ? integer_tile_vectors(Rows) : tile_vectors(Rows);
  // With fewer strips at a time, each needs more lines on their way.
  constexpr int kAhead = kLinesAhead * (kLanes == 8 ? kPanel / kLanes / kVectors : 1);
  const size_t strip = size_t(matrix.column_words()) * kStrip;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    const Pair* columns[kVectors];
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int own = column + v * kLanes;
      columns[v] = stretch.weights + own / kStrip * strip + place_in_line(F, own);
    }
    const auto fetch = [&](size_t word) __attribute__((always_inline)) {
      TM_UNROLL for (int v = 0; v < kVectors; v += kStrip / kLanes) {
        if (Fetching == Fetch::kOwn) prefetch<1>(beyond(columns[v], (word + kAhead) * kLine));
        if (Fetching == Fetch::kNext)
          prefetch(beyond(columns[v], stretch.ahead + word * stretch.pace));
      }
    };
    if constexpr (is_integer(F)) {
      accumulate_groups<bits_of(F), Rows>(results + column, left, stride, columns, matrix,
                                          stretch.words, fetch);
    } else {
      accumulate_into<Rows, F>(results + column, reinterpret_cast<const Operand*>(left),
                               stride / sizeof(Operand), columns, kStrip, stretch.words, fetch);
    }
  }
}

// One panel's outputs for up to kRowsPerTask rows.
template <Format F>
void linear_band(const Linear& op, const Operands& operands, int panel, int first, int rows) {
  const Matrix& matrix = op.weight;
  constexpr int kMostRows = is_integer(F) ? kIntegerTileRows : kTileRows;
  // Stretches end between lines, or between groups.
  const int unit_words = is_integer(F) ? matrix.group_words() : 1;
  const size_t unit_bytes = is_integer(F) ? group_bytes(matrix) : kLineInputs<F> * sizeof(Operand);
  const int words = matrix.column_words(), units = words / unit_words;
  const int step = ceil_div(units, ceil_div(matrix.depth, kStretch));

  alignas(64) float results[kRowsPerTask][kPanel];
  std::memset(results, 0, rows * sizeof results[0]);
  for (int unit = 0; unit < units; unit += step) {
    const int word = unit * unit_words, count = lesser(step, units - unit) * unit_words;
    const Pair* weights = matrix.panel(panel) + size_t(word) * kStrip;
    const bool last = unit + step >= units;
    const size_t next = last ? size_t(words) * (kPanel / kStrip) - word : count;
    for_each_tile<kMostRows>(0, rows, [&]<int Rows>(int row) {
      const std::byte* left = operands.start + (first + row) * operands.stride + unit * unit_bytes;
      const Stretch stretch{weights, count, (next + count * row / rows) * kLine,
                            size_t(ceil_div(kLine * Rows, rows))};
      auto tile = linear_tile<Rows, F, Fetch::kOwn>;
      // Of more rows than one tile holds, every tile has at least half as many.
      if constexpr (2 * Rows >= kMostRows) {
        if (rows > Rows) tile = linear_tile<Rows, F, Fetch::kNext>;
      }
      if (last) prepare_finish(op, panel, first + row, Rows);
      tile(results[row], left, operands.stride, matrix, stretch);
      if (last) finish_rows(op, results[row], panel, first + row, Rows);
    });
  }
}

}  // namespace tokenmill::TM_PATH
