// An RMS norm of a group whose values are split between ranks.
#pragma once

#include "rowwise/norm.h"
#include "rowwise/split_norm_args.h"

namespace tokenmill::TM_PATH {

inline void split_squares(ThreadPool& pool, const SplitSquares& op, int rows) {
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    float* means = op.means + row * op.groups;
    std::memset(means, 0, op.groups * sizeof(float));
    means[op.group] = sum_of_squares(op.in + row * op.width, op.width) * op.factor;
  });
}

inline void split_norm(ThreadPool& pool, const SplitNorm& op, int rows) {
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    const float scale = 1 / sqrtf(op.means[row * op.groups + op.group] + op.epsilon);
    scale_and_weigh(op.out + row * op.width, op.in + row * op.width, op.weight, op.width, scale);
  });
}

}  // namespace tokenmill::TM_PATH
