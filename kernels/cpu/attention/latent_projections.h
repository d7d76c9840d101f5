// The operations before and after latent attention: its norms, and a matmul for each head.
#pragma once

#include "attention/latent_args.h"
#include "matmul/linear.h"
#include "rowwise/norm.h"

namespace tokenmill::TM_PATH {

inline void slice_norm(ThreadPool& pool, const SliceNorm& op, int rows) {
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    divide_by_rms(op.out + row * op.width, op.in + row * op.in_stride, op.weight, op.width,
                  op.epsilon);
  });
}

// Each task is a small linear layer of its own: one head, for a block of rows.
inline void head_linear(ThreadPool& pool, const HeadLinear& op, int rows) {
  constexpr int kRows = round_up(64, kRowBlockUnit);
  static_assert(kRows <= kRowsPerTask);
  const int panels = ceil_div(op.outputs, kPanel), row_blocks = ceil_div(rows, kRows);
  const size_t stride = Operands::row_bytes(op.weight);
  const size_t operands_at = round_up(kPanelScratchBytes, kLine);
  const size_t results_at = operands_at + (kRows + kSpareRows) * stride;
  const size_t bytes = results_at + size_t(kRows) * op.outputs * sizeof(float);
  pool.run(op.heads * row_blocks, bytes, [&](int task, std::byte* scratch) {
    const size_t head = task / row_blocks, first = task % row_blocks * kRows;
    const int count = lesser<int>(kRows, rows - first);
    Linear own{};
    own.out = reinterpret_cast<float*>(scratch + results_at);
    own.weight = op.weight;
    own.weight.words = op.weight.panel(head * panels);
    own.inputs = op.weight.depth;
    own.outputs = op.outputs;
    const Operands operands{scratch + operands_at, stride};
    for (int row = 0; row < count; ++row) {
      operands.write(own.weight, row, op.in + (first + row) * op.in_stride + head * op.head_stride);
    }
    for (int panel = 0; panel < panels; ++panel) {
      matmul_block(own, operands, panel, 0, count, scratch);
    }
    for (int row = 0; row < count; ++row) {
      std::memcpy(op.out + ((first + row) * op.heads + head) * op.outputs,
                  own.out + size_t(row) * op.outputs, op.outputs * sizeof(float));
    }
  });
}

}  // namespace tokenmill::TM_PATH
