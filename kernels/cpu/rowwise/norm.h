// RMS norm and layer norm of a row, and RMS norm of each of its attention heads.
#pragma once

#include "rowwise/args.h"
#include "runtime/rows.h"

namespace tokenmill::TM_PATH {

// `out` may be `in`.
inline void divide_by_rms(float* out, const float* in, const float* weight, int width,
                          float epsilon) {
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_some(in + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / sqrtf(sum_of(squares) / width + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    store_some(out + i, load_some(in + i, count) * scale * load_some(weight + i, count), count);
  }
}

inline void norm(ThreadPool& pool, const Norm& op, int rows) {
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    const float* in = op.in + row * op.width;
    float* out = op.out + row * op.width;
    if (!op.bias) return divide_by_rms(out, in, op.weight, op.width, op.epsilon);
    Vec sums{};
    for (int i = 0; i < op.width; i += kLanes) sums += load_some(in + i, op.width - i);
    const float mean = sum_of(sums) / op.width;
    for (int i = 0; i < op.width; ++i) out[i] = in[i] - mean;
    divide_by_rms(out, out, op.weight, op.width, op.epsilon);
    for (int i = 0; i < op.width; ++i) out[i] += op.bias[i];
  });
}

inline void head_norm(ThreadPool& pool, const HeadNorm& op, int rows) {
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    size_t at = row * op.width;
    for (int head = 0; head < op.heads; ++head, at += op.head_dim) {
      divide_by_rms(op.out + at, op.in + at, op.weights + head * op.head_dim, op.head_dim,
                    op.epsilon);
    }
    std::memcpy(op.out + at, op.in + at, ((row + 1) * op.width - at) * sizeof(float));
  });
}

}  // namespace tokenmill::TM_PATH
