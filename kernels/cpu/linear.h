// Rows times a packed matrix, with the bias, the activation and the residual fused in.
#pragma once

#include "band.h"
#include "rows.h"
#if !defined(__AVX512BF16__)
#include "fp8_band.h"
#endif
#if defined(TM_AMX)
#include "amx_band.h"
#elif TM_LANES > 4
#include "squeezed_band.h"
#endif

namespace tokenmill::TM_PATH {

#if TM_LANES == 4
// Without a byte shuffle, expanding a panel takes longer than reading all of it.
inline size_t squeeze(Pool&, Pair*, int pairs, int panels) {
  return size_t(panels) * pairs * kPanel * sizeof(Pair);
}
#endif

#if defined(TM_AMX)
constexpr size_t kBandScratchBytes = sizeof(BandScratch);
#else
// A stretch of 16-bit weights, and the scales of the smallest groups.
constexpr size_t kBandScratchBytes = (kStretch / 2 + kStretch / kStrip) * kPanel * sizeof(Pair);
#endif

// `scratch` has kBandScratchBytes.
inline void multiply_band(const Linear& op, const Operands& operands, int panel, int first,
                          int rows, std::byte* scratch) {
  using enum Format;
  const Format format = op.weight.format;
  if (format == kInt4) return linear_band<kInt4>(op, operands, panel, first, rows);
#if !defined(__AVX512BF16__)  // See `with_float_operands`.
  if (format == kF16) return linear_band<kF16>(op, operands, panel, first, rows);
  if (format == kF32) return linear_band<kF32>(op, operands, panel, first, rows);
  auto* widened = reinterpret_cast<Pair*>(scratch);
  if (format == kE4M3) return fp8_band<kE4M3>(op, operands, panel, first, rows, widened);
  if (format == kE5M2) return fp8_band<kE5M2>(op, operands, panel, first, rows, widened);
#endif
#if defined(TM_AMX)
  amx_band(op, operands, panel, first, rows, *reinterpret_cast<BandScratch*>(scratch));
#else
  if (format == kInt8) return linear_band<kInt8>(op, operands, panel, first, rows);
#if TM_LANES > 4
  if (Squeezed::marks(op.weight, panel)) {
    return squeezed_band(op, operands, panel, first, rows, reinterpret_cast<Pair*>(scratch));
  }
#endif
  linear_band<kBf16>(op, operands, panel, first, rows);
#endif
}

inline int count_panels(const Linear& op) {
  return ceil_div(op.outputs, op.gated ? kPanel / 2 : kPanel);
}

// At the matrix unit's pace, fetching the lines of outputs that no cache will keep is a real cost.
inline bool is_worth_streaming(const Linear& op, int rows) {
  const bool whole_lines =
      op.outputs % kStrip == 0 && reinterpret_cast<uintptr_t>(op.out) % kLine == 0;
  return kHasMatrixUnit && whole_lines && rows > 2 * kBandUnit &&
         size_t(rows) * op.outputs * sizeof(float) >= 2 << 20;
}

// Band by band, so that a thread's rows stay in its own cache, from one layer to the next too.
inline void multiply(Pool& pool, Linear op, const Operands& operands, int rows) {
  op.streamed = is_worth_streaming(op, rows);
  const int panels = count_panels(op);
  // Each band reads the whole matrix, so they are tall unless that leaves a thread short of tasks.
  const int wanted = lesser(ceil_div(4 * pool.threads(), panels), ceil_div(rows, 8 * kTileRows));
  const int band_rows =
      round_up(ceil_div(rows, greater(wanted, ceil_div(rows, kRowsPerTask))), kBandUnit);
  pool.run(
      panels * ceil_div(rows, band_rows), kBandScratchBytes, [&](int task, std::byte* scratch) {
        const int first = task / panels * band_rows;
        multiply_band(op, operands, task % panels, first, lesser(band_rows, rows - first), scratch);
#if defined(TM_AMX)
        if (op.streamed) _mm_sfence();
#endif
      });
}

inline void adapted_linear(Pool& pool, Linear op, int rows) {
  Lora lora = *op.lora;
  op.lora = &lora;
  const size_t stride = Operands::row_bytes(op.weight);
  const size_t shrunk = lora.count * lora.max_rank * sizeof(Operand);
  const size_t bytes = rows * (stride + shrunk + sizeof(Gathered)) + lora.slots * sizeof(int);
  const Operands operands{pool.shared(bytes + kSpareRows * stride), stride};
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
  const Operands operands{pool.shared((rows + kSpareRows) * stride), stride};
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    operands.write(op.weight, row, op.in + row * op.inputs);
  });
  multiply(pool, op, operands, rows);
}

}  // namespace tokenmill::TM_PATH
