// Mamba-2's selective scan, and the norm that follows it when ranks share a group.
#include "states.cuh"

// A warp holds the state of this many of a head's dimensions, and a lane this many values of each.
constexpr int kScanDims = 4, kScanValues = 8;

// A block for each row and head. That of a sequence's first row takes the state through all of its
// rows, in registers. A row is [x, B, C, time steps, gates], and a piece is [dim][size].
// `weights` is [rate, time bias, skip][head].
extern "C" __global__ void __launch_bounds__(512)
    selective_scan(Half* out, const Half* in, const float* weights, int heads, int groups, int dim,
                   int size, float min_time_step, float max_time_step, TM_STATE_PARAMETERS) {
  await_previous_kernel();
  const States states{TM_STATE_ARGUMENTS};
  const int first = blockIdx.x / heads, head = blockIdx.x % heads, lane = threadIdx.x % kWarp;
  const int inner = heads * dim, times = inner + 2 * groups * size, width = times + heads + inner;
  if (states.pads(first)) {
    for (int i = threadIdx.x; i < dim; i += blockDim.x) {
      out[i64(first) * inner + head * dim + i] = narrow(0);
    }
  }
  if (!states.starts(first)) return;
  const float rate = weights[head], bias = weights[heads + head], skip = weights[2 * heads + head];
  const int b_column = inner + head / (heads / groups) * size;

  for (int d0 = threadIdx.x / kWarp * kScanDims; d0 < dim; d0 += blockDim.x / kWarp * kScanDims) {
    float state[kScanDims][kScanValues];
    const float* source = states.source(first, head);
#pragma unroll
    for (int i = 0; i < kScanDims * kScanValues; ++i) {
      const int d = d0 + i / kScanValues, n = i % kScanValues * kWarp + lane;
      const bool held = source && d < dim && n < size;
      state[i / kScanValues][i % kScanValues] = held ? source[d * size + n] : 0;
    }
    for (int row = first; row == first || states.continues(row); ++row) {
      const Half* own = in + i64(row) * width;
      const float time = widen(own[times + head]) + bias;
      const float softplus = fmaxf(time, 0) + log1pf(expf(-fabsf(time)));
      const float step = time != time ? time : fminf(fmaxf(softplus, min_time_step), max_time_step);
      const float decay = expf(-rate * step);
      float x[kScanDims], sums[kScanDims];
#pragma unroll
      for (int d = 0; d < kScanDims; ++d) {
        x[d] = d0 + d < dim ? widen(own[head * dim + d0 + d]) : 0;
        sums[d] = 0;
      }
#pragma unroll
      for (int v = 0; v < kScanValues; ++v) {
        const int n = v * kWarp + lane;
        if (n >= size) continue;
        const float b = widen(own[b_column + n]) * step;
        const float c = widen(own[b_column + groups * size + n]);
#pragma unroll
        for (int d = 0; d < kScanDims; ++d) {
          state[d][v] = fmaf(state[d][v], decay, x[d] * b);
          sums[d] = fmaf(state[d][v], c, sums[d]);
        }
      }
      float result = 0;  // Lane `d` finishes dimension `d`.
#pragma unroll
      for (int d = 0; d < kScanDims; ++d) {
        for (int apart = kWarp / 2; apart; apart /= 2) {
          sums[d] += __shfl_xor_sync(kAllLanes, sums[d], apart);
        }
        if (lane == d) result = fmaf(x[d], skip, sums[d]);
      }
      if (lane < kScanDims && d0 + lane < dim) {
        const int column = head * dim + d0 + lane;
        const float gate = widen(own[times + heads + column]);
        out[i64(row) * inner + column] = narrow(result * (gate / (1 + expf(-gate))));
      }
      for (int which = 0; which < kTargets; ++which) {
        float* target = states.target(row, which, head);
        if (!target) continue;
#pragma unroll
        for (int i = 0; i < kScanDims * kScanValues; ++i) {
          const int d = d0 + i / kScanValues, n = i % kScanValues * kWarp + lane;
          if (d < dim && n < size) target[d * size + n] = state[i / kScanValues][i % kScanValues];
        }
      }
    }
  }
}

// A row is this rank's part of one of the groups. `means` is [row][group], and gets 0 for the other
// groups. The ranks add up their means between this kernel and the next.
extern "C" __global__ void __launch_bounds__(1024)
    split_squares(float* means, const Half* x, int width, int group, int groups, float factor) {
  await_previous_kernel();
  x += i64(blockIdx.x) * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += widen(x[i]) * widen(x[i]);
  squares = reduce(squares, Sum());
  for (int i = threadIdx.x; i < groups; i += blockDim.x) {
    means[blockIdx.x * groups + i] = i == group ? squares * factor : 0;
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    split_norm(Half* out, const Half* x, const float* means, const float* weight, int width,
               int group, int groups, float epsilon) {
  await_previous_kernel();
  const i64 row = i64(blockIdx.x) * width;
  const float scale = rsqrtf(means[blockIdx.x * groups + group] + epsilon);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    out[row + i] = narrow(widen(x[row + i]) * scale * weight[i]);
  }
}
