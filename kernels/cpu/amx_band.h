// A band of rows times one bf16 or 8-bit panel, in the arithmetic of the matrix unit.
#pragma once

#include "amx_weights.h"
#include "band.h"

namespace tokenmill::TM_PATH {

// A panel is read a stretch of up to this many chunks at a time, while the next is fetched.
constexpr int kTallStretch = 32, kShortStretch = 15;
// What four products of registers cost, beside the one unit of writing out a pair.
constexpr int kProductsWork = 8;

struct BandScratch {
  Square weights[kStrips][kTallStretch];
  float sums[kRowsPerTask][kPanel];
};

// Calls body(first chunk, chunks, fetcher, last) on stretches of nearly equal length.
template <class Reader, class Body>
TM_INLINE void for_each_stretch(const Matrix& matrix, const Reader& reader, int longest,
                                int chunk_work, Body body) {
  const int chunks = ceil_div(matrix.depth, kChunk);
  for (int chunk = 0, left = ceil_div(chunks, longest); left > 0; --left) {
    const int count = ceil_div(chunks - chunk, left);
    Fetcher fetcher = reader.ahead(count, left == 1, count * chunk_work);
    body(chunk, count, fetcher, left == 1);
    chunk += count;
  }
}

// The fewest rows wait only for memory, and the unit's stalls would hold up the fetching. So
// vectors do what it would, to the bit.
template <int Rows, class Reader>
void emulated_band(const Linear& op, const Operands& operands, int panel, int first, int,
                   BandScratch& scratch) {
  const Matrix matrix = op.weight;
  Reader reader(matrix, panel);
  prepare_finish(op, panel, first, Rows);
  {
    const WithoutDenormals mode;
    std::fill_n(scratch.sums[0], Rows * kPanel, 0.f);
    const auto stretch = [&](int start, int count, Fetcher& fetcher, bool) TM_INLINED {
      for (int chunk = start; chunk < start + count; ++chunk) {
        alignas(64) float inputs[Rows][2][kChunkPairs];
        TM_UNROLL for (int r = 0; r < Rows; ++r) {
          const auto both =
              load<Pairs>(operands.start + (first + r) * operands.stride + chunk * kLine);
          store(inputs[r][0], Vec(both << 16));
          store(inputs[r][1], Vec(high_halves(both)));
        }
        Vec evens[Rows][kStrips] = {}, odds[Rows][kStrips] = {};
        const int pairs = reader.next(fetcher, [&](int pair, int strip, auto weights) TM_INLINED {
          TM_UNROLL for (int r = 0; r < Rows; ++r) {
            fuse_into(evens[r][strip], weights.even(), splat(inputs[r][0][pair]));
            fuse_into(odds[r][strip], weights.odd(), splat(inputs[r][1][pair]));
          }
        });
        // The padding's products would clear the sign of a zero. Adding -0 changes nothing.
        const float padding = pairs < kChunkPairs ? 0.f : -0.f;
        TM_UNROLL for (int r = 0; r < Rows; ++r) {
          TM_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
            float* sum = scratch.sums[r] + strip * kStrip;
            store(sum, load(sum) + (evens[r][strip] + padding + odds[r][strip]));
          }
        }
      }
    };
    for_each_stretch(matrix, reader, kShortStretch, kChunkPairs, stretch);
  }
  finish_rows(op, scratch.sums[0], panel, first, Rows);
}

// Up to kBlockRows rows, whose sums stay in the registers. Weights pass through a ring in the
// first-level cache, and are multiplied one chunk late, when their stores are out of the way.
// The products are spread over the writing of the next chunk, so that the two overlap.
template <class Reader>
void short_band(const Linear& op, const Operands& operands, int panel, int first, int rows,
                BandScratch& scratch) {
  using Sums = Block<1, kStrips>;
  const Matrix matrix = op.weight;
  const size_t stride = operands.stride;
  const std::byte* left = operands.start + first * stride;
  Reader reader(matrix, panel);
  const MatrixUnit unit;
  prepare_finish(op, panel, first, rows);
  Sums::clear();
  const auto slot = [&](int chunk) { return scratch.weights[0] + chunk % 4 * kStrips; };
  const auto squares = [&](int chunk) { return [=](int strip) { return slot(chunk) + strip; }; };
  const auto add_share = [&](int chunk, int pair) TM_INLINED {
    for_each_index<kStrips>([&]<int Strip>() TM_INLINED {
      if (pair + 1 != (Strip + 1) * kChunkPairs / kStrips) return;
      Sums::add_to<Strip, true>(left + chunk * kLine, stride, squares(chunk));
    });
  };
  const auto stretch = [&](int start, int count, Fetcher& fetcher, bool last) TM_INLINED {
    for (int chunk = start; chunk < start + count; ++chunk) {
      write_squares<1>(slot(chunk), reader, fetcher, [&](int pair) TM_INLINED {
        if (chunk > 0) add_share(chunk - 1, pair);
      });
    }
    const int latest = start + count - 1;
    if (last) Sums::add<true>(left + latest * kLine, stride, squares(latest));
  };
  for_each_stretch(matrix, reader, kShortStretch, kChunkPairs, stretch);
  Sums::store(scratch.sums[0], kPanel);
  finish_rows(op, scratch.sums[0], panel, first, rows);
}

template <class Reader>
void tall_band(const Linear& op, const Operands& operands, int panel, int first, int rows,
               BandScratch& scratch) {
  const Matrix matrix = op.weight;
  const size_t stride = operands.stride;
  Reader reader(matrix, panel);
  const MatrixUnit unit;
  const auto stretch = [&](int start, int count, Fetcher& fetcher, bool last) TM_INLINED {
    for (int i = 0; i < count; ++i) {
      write_squares<kTallStretch>(&scratch.weights[0][i], reader, fetcher, [](int) {});
    }
    const std::byte* inputs = operands.start + first * stride + start * kLine;
    int prepared = last ? 0 : rows;
    for (int row = 0; row < rows; row += kBandUnit) {
      const int end = lesser(row + kBandUnit, rows);
      float* own_sums = scratch.sums[start == 0 && last ? 0 : row];
      const auto pass = [&]<int Down, int Across>(int strip) TM_INLINED {
        using Sums = Block<Down, Across>;
        float* sums = own_sums + strip * kStrip;
        const std::byte* left = inputs + row * stride;
        const void* later =
            beyond(inputs, ((end < rows ? end : 0) + strip / 2 * kBlockRows) * stride);
        start == 0 ? Sums::clear() : Sums::load(sums, kPanel);
        for (int i = 0; i < count; ++i, left += kLine) {
          Sums::add(left, stride, [&](int own) { return &scratch.weights[strip + own][i]; });
          fetcher.advance(kProductsWork);
          // Other cores wrote the inputs, and rows lie too far apart for the hardware to guess.
          for (int r = 0; rows > 2 * kBandUnit && r < kBlockRows; ++r)
            prefetch(beyond(later, r * stride + i * kLine));
          if (prepared < end) prepare_finish(op, panel, first + prepared++, 1);
        }
        Sums::store(sums, kPanel);
      };
      if (end - row > kBlockRows) {
        for (int strip = 0; strip < kStrips; strip += 2) pass.template operator()<2, 2>(strip);
      } else {
        pass.template operator()<1, kStrips>(0);
      }
      if (last) finish_rows(op, own_sums, panel, first + row, end - row);
    }
  };
  const int work = kChunkPairs + kProductsWork * ceil_div(rows, kBlockRows);
  for_each_stretch(matrix, reader, kTallStretch, work, stretch);
}

// One panel's outputs for up to kRowsPerTask rows.
inline void amx_band(const Linear& op, const Operands& operands, int panel, int first, int rows,
                     BandScratch& scratch) {
  const auto read_by = [&]<class Reader>() {
    const auto band = rows == 1            ? emulated_band<1, Reader>
                      : rows == 2          ? emulated_band<2, Reader>
                      : rows <= kBlockRows ? short_band<Reader>
                                           : tall_band<Reader>;
    band(op, operands, panel, first, rows, scratch);
  };
  if (op.weight.format == Format::kInt8) return read_by.operator()<LevelReader>();
  Squeezed::marks(op.weight, panel) ? read_by.operator()<SqueezedReader>()
                                    : read_by.operator()<PlainReader>();
}

}  // namespace tokenmill::TM_PATH
