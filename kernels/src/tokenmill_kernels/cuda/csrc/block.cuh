// Reductions and scans over a thread block. Every thread of the block must make each call, and the
// block must be whole warps.
#pragma once

#include <intrinsics.cuh>

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

// Values that move in one instruction: 16 bytes when there are eight.
template <int N>
struct alignas(sizeof(Half) * N) Pack {
  Half at[N];
};

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// The order of the operations depends on the block's size alone.
template <typename T, typename Op>
__device__ T reduce(T value, Op op) {
  __shared__ T of_warp[kWarp];
  for (int step = kWarp / 2; step; step /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = op(value, of_warp[warp]);
  __syncthreads();
  return value;
}

template <typename T>
struct Scan {
  T before;  // The sum over the threads with a lower index.
  T total;
};

template <typename T>
__device__ Scan<T> scan(T value) {
  __shared__ T of_warp[kWarp];
  const int lane = threadIdx.x % kWarp;
  T through = value;
  for (int step = 1; step < kWarp; step *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, through, step);
    if (lane >= step) through += lower;
  }
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = through;
  __syncthreads();
  Scan<T> sums = {through - value, 0};
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
    if (warp < threadIdx.x / kWarp) sums.before += of_warp[warp];
    sums.total += of_warp[warp];
  }
  __syncthreads();
  return sums;
}
