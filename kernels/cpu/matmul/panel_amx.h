// Multiplies a block of rows by one bf16 or int8 panel, with AMX.
#pragma once

#include "matmul/panel.h"
#include "matmul/readers_amx.h"

namespace tokenmill::TM_PATH {

// A panel is read in slices of up to this many chunks, while the next slice is prefetched.
constexpr int kTallSlice = 32, kShortSlice = 15;
// For pacing prefetches: the time of four tile multiplications, where writing out one pair of
// weights takes 1.
constexpr int kMultiplyWork = 8;

struct PanelScratch {
  AmxTile weights[kStrips][kTallSlice];
  float sums[kRowsPerTask][kPanel];
};

// Calls body(first chunk, chunks, prefetcher, last) on slices of nearly equal length.
template <class Reader, class Body>
TM_INLINE void for_each_slice(const Matrix& matrix, const Reader& reader, int longest,
                              int chunk_work, Body body) {
  const int chunks = ceil_div(matrix.depth, kChunk);
  for (int chunk = 0, left = ceil_div(chunks, longest); left > 0; --left) {
    const int count = ceil_div(chunks - chunk, left);
    Prefetcher prefetcher = reader.ahead(count, left == 1, count * chunk_work);
    body(chunk, count, prefetcher, left == 1);
    chunk += count;
  }
}

// For one or two rows. They are limited by memory, and AMX's stalls would delay the prefetches. So
// this uses vector instructions, in an order that gives the same bits as AMX.
template <int Rows, class Reader>
void matmul_emulating_amx(const Linear& op, const Operands& operands, int panel, int first, int,
                          PanelScratch& scratch) {
  const Matrix matrix = op.weight;
  Reader reader(matrix, panel);
  prefetch_epilogue(op, panel, first, Rows);
  {
    const WithoutDenormals mode;
    std::fill_n(scratch.sums[0], Rows * kPanel, 0.f);
    const auto slice = [&](int start, int count, Prefetcher& prefetcher, bool) TM_INLINED {
      for (int chunk = start; chunk < start + count; ++chunk) {
        alignas(64) float inputs[Rows][2][kChunkPairs];
        TM_UNROLL for (int r = 0; r < Rows; ++r) {
          const auto both =
              load<Pairs>(operands.start + (first + r) * operands.stride + chunk * kLine);
          store(inputs[r][0], Vec(both << 16));
          store(inputs[r][1], Vec(high_halves(both)));
        }
        Vec evens[Rows][kStrips] = {}, odds[Rows][kStrips] = {};
        const int pairs =
            reader.next(prefetcher, [&](int pair, int strip, auto weights) TM_INLINED {
              TM_UNROLL for (int r = 0; r < Rows; ++r) {
                fuse_into(evens[r][strip], weights.even(), splat(inputs[r][0][pair]));
                fuse_into(odds[r][strip], weights.odd(), splat(inputs[r][1][pair]));
              }
            });
        // AMX would add the padding's +0, which clears the sign of a zero. Adding -0 changes
        // nothing.
        const float padding = pairs < kChunkPairs ? 0.f : -0.f;
        TM_UNROLL for (int r = 0; r < Rows; ++r) {
          TM_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
            float* sum = scratch.sums[r] + strip * kStrip;
            store(sum, load(sum) + (evens[r][strip] + padding + odds[r][strip]));
          }
        }
      }
    };
    for_each_slice(matrix, reader, kShortSlice, kChunkPairs, slice);
  }
  epilogue(op, scratch.sums[0], panel, first, Rows);
}

// For up to kAmxRows rows, whose sums stay in the tile registers. Weights pass through a ring
// buffer in the first-level cache. Each chunk is multiplied while the next is being written: by
// then its own stores have finished, and the two kinds of work overlap.
template <class Reader>
void matmul_amx_short(const Linear& op, const Operands& operands, int panel, int first, int rows,
                      PanelScratch& scratch) {
  using Sums = AmxSums<1, kStrips>;
  const Matrix matrix = op.weight;
  const size_t stride = operands.stride;
  const std::byte* left = operands.start + first * stride;
  Reader reader(matrix, panel);
  const AmxScope amx;
  prefetch_epilogue(op, panel, first, rows);
  Sums::clear();
  const auto slot = [&](int chunk) { return scratch.weights[0] + chunk % 4 * kStrips; };
  const auto amx_tiles = [&](int chunk) { return [=](int strip) { return slot(chunk) + strip; }; };
  const auto add_share = [&](int chunk, int pair) TM_INLINED {
    for_each_index<kStrips>([&]<int Strip>() TM_INLINED {
      if (pair + 1 != (Strip + 1) * kChunkPairs / kStrips) return;
      Sums::add_to<Strip, true>(left + chunk * kLine, stride, amx_tiles(chunk));
    });
  };
  const auto slice = [&](int start, int count, Prefetcher& prefetcher, bool last) TM_INLINED {
    for (int chunk = start; chunk < start + count; ++chunk) {
      write_amx_tiles<1>(slot(chunk), reader, prefetcher, [&](int pair) TM_INLINED {
        if (chunk > 0) add_share(chunk - 1, pair);
      });
    }
    const int latest = start + count - 1;
    if (last) Sums::add<true>(left + latest * kLine, stride, amx_tiles(latest));
  };
  for_each_slice(matrix, reader, kShortSlice, kChunkPairs, slice);
  Sums::store(scratch.sums[0], kPanel);
  epilogue(op, scratch.sums[0], panel, first, rows);
}

template <class Reader>
void matmul_amx_tall(const Linear& op, const Operands& operands, int panel, int first, int rows,
                     PanelScratch& scratch) {
  const Matrix matrix = op.weight;
  const size_t stride = operands.stride;
  Reader reader(matrix, panel);
  const AmxScope amx;
  const auto slice = [&](int start, int count, Prefetcher& prefetcher, bool last) TM_INLINED {
    for (int i = 0; i < count; ++i) {
      write_amx_tiles<kTallSlice>(&scratch.weights[0][i], reader, prefetcher, [](int) {});
    }
    const std::byte* inputs = operands.start + first * stride + start * kLine;
    int prepared = last ? 0 : rows;
    for (int row = 0; row < rows; row += kRowBlockUnit) {
      const int end = lesser(row + kRowBlockUnit, rows);
      float* own_sums = scratch.sums[start == 0 && last ? 0 : row];
      const auto pass = [&]<int Down, int Across>(int strip) TM_INLINED {
        using Sums = AmxSums<Down, Across>;
        float* sums = own_sums + strip * kStrip;
        const std::byte* left = inputs + row * stride;
        const void* later =
            byte_offset(inputs, ((end < rows ? end : 0) + strip / 2 * kAmxRows) * stride);
        start == 0 ? Sums::clear() : Sums::load(sums, kPanel);
        for (int i = 0; i < count; ++i, left += kLine) {
          Sums::add(left, stride, [&](int own) { return &scratch.weights[strip + own][i]; });
          prefetcher.advance(kMultiplyWork);
          // Other cores wrote the inputs, and rows are too far apart for the hardware prefetcher.
          for (int r = 0; rows > 2 * kRowBlockUnit && r < kAmxRows; ++r)
            prefetch(byte_offset(later, r * stride + i * kLine));
          if (prepared < end) prefetch_epilogue(op, panel, first + prepared++, 1);
        }
        Sums::store(sums, kPanel);
      };
      if (end - row > kAmxRows) {
        for (int strip = 0; strip < kStrips; strip += 2) pass.template operator()<2, 2>(strip);
      } else {
        pass.template operator()<1, kStrips>(0);
      }
      if (last) epilogue(op, own_sums, panel, first + row, end - row);
    }
  };
  const int work = kChunkPairs + kMultiplyWork * ceil_div(rows, kAmxRows);
  for_each_slice(matrix, reader, kTallSlice, work, slice);
}

// Computes one panel's outputs for up to kRowsPerTask rows.
inline void matmul_panel_amx(const Linear& op, const Operands& operands, int panel, int first,
                             int rows, PanelScratch& scratch) {
  const auto read_by = [&]<class Reader>() {
    const auto kernel = rows == 1          ? matmul_emulating_amx<1, Reader>
                        : rows == 2        ? matmul_emulating_amx<2, Reader>
                        : rows <= kAmxRows ? matmul_amx_short<Reader>
                                           : matmul_amx_tall<Reader>;
    kernel(op, operands, panel, first, rows, scratch);
  };
  if (op.weight.format == Format::kInt8) return read_by.operator()<Int8Reader>();
  Panel12Bit::is_marked(op.weight, panel) ? read_by.operator()<Reader12Bit>()
                                          : read_by.operator()<Bf16Reader>();
}

}  // namespace tokenmill::TM_PATH
