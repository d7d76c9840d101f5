// Row-wise kernels, with a thread block for each row.
#include "block.cuh"

template <int N>
__device__ void copy_row(Half* to, const Half* from, int width) {
  for (int i = threadIdx.x; i < width / N; i += blockDim.x) {
    reinterpret_cast<Pack<N>*>(to)[i] = reinterpret_cast<const Pack<N>*>(from)[i];
  }
}

// A negative index stands for the token in `sampled[~index]`, which the host has not seen yet. The
// result is clamped to the table in two cases where any row will do: that sampling failed, which
// ends its sequence, or the index is the negative position of a padding row.
extern "C" __global__ void gather(Half* out, const Half* table, const int* indices,
                                  const int* sampled, int count, int width) {
  await_previous_kernel();
  int index = indices[blockIdx.x];
  if (index < 0) index = min(max(sampled[~index], 0), count - 1);
  out += i64(blockIdx.x) * width;
  table += i64(index) * width;
  width % 8 ? copy_row<1>(out, table, width) : copy_row<8>(out, table, width);
}

// Norm weights are float32, since Gemma's are one plus a small 16-bit number.
template <int N>
struct alignas(N == 1 ? 4 : 16) NormWeights {
  float at[N];
};

template <int N>
__device__ void normalize(Half* out, const Half* x, const float* weight, int width, float epsilon) {
  const auto* packs = reinterpret_cast<const Pack<N>*>(x);
  float squares = 0;
  for (int i = threadIdx.x; i < width / N; i += blockDim.x) {
    const Pack<N> pack = packs[i];
    for (int j = 0; j < N; ++j) squares += widen(pack.at[j]) * widen(pack.at[j]);
  }
  const float scale = rsqrtf(reduce(squares, Sum()) / width + epsilon);
  for (int i = threadIdx.x; i < width / N; i += blockDim.x) {
    Pack<N> pack = packs[i];
    const NormWeights<N> factors = reinterpret_cast<const NormWeights<N>*>(weight)[i];
    for (int j = 0; j < N; ++j) {
      pack.at[j] = narrow(widen(pack.at[j]) * scale * factors.at[j]);
    }
    reinterpret_cast<Pack<N>*>(out)[i] = pack;
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    rms_norm(Half* out, const Half* x, const float* weight, int width, float epsilon) {
  await_previous_kernel();
  const i64 row = i64(blockIdx.x) * width;
  width % 8 ? normalize<1>(out + row, x + row, weight, width, epsilon)
            : normalize<8>(out + row, x + row, weight, width, epsilon);
}

// A block for each `dim` values of a row. The first `gates` heads are each followed by a gate. That
// is copied, as is all that follows the first `normed` heads.
extern "C" __global__ void head_norm(Half* out, const Half* x, const float* weights, int normed,
                                     int gates, int width, int dim, float epsilon) {
  await_previous_kernel();
  const int parts = (width + dim - 1) / dim, part = blockIdx.x % parts;
  const i64 at = i64(blockIdx.x / parts) * width + part * dim;
  const int head = part < 2 * gates ? part / 2 : part - gates;
  if (head >= normed || (part < 2 * gates && part % 2)) {
    return copy_row<1>(out + at, x + at, min(dim, width - part * dim));
  }
  normalize<1>(out + at, x + at, weights + head * dim, dim, epsilon);
}

// A row starts with its queries and its keys. This kernel and the next are an RMS norm of each.
// Between them, the ranks that share a layer add up their `means`, which are [row][queries, keys].
extern "C" __global__ void __launch_bounds__(1024)
    qk_squares(float* means, const Half* x, int width, int queries, int keys, float query_factor,
               float key_factor) {
  await_previous_kernel();
  const bool of_keys = blockIdx.x % 2;
  x += i64(blockIdx.x / 2) * width + (of_keys ? queries : 0);
  float squares = 0;
  for (int i = threadIdx.x; i < (of_keys ? keys : queries); i += blockDim.x) {
    squares += widen(x[i]) * widen(x[i]);
  }
  squares = reduce(squares, Sum());
  if (threadIdx.x == 0) means[blockIdx.x] = squares * (of_keys ? key_factor : query_factor);
}

// `weights` has the queries' and then the keys'. The rest of the row is copied.
extern "C" __global__ void __launch_bounds__(1024)
    qk_norm(Half* out, const Half* x, const float* means, const float* weights, int width,
            int queries, int keys, float epsilon) {
  await_previous_kernel();
  out += i64(blockIdx.x) * width;
  x += i64(blockIdx.x) * width;
  const float of_queries = rsqrtf(means[2 * blockIdx.x] + epsilon);
  const float of_keys = rsqrtf(means[2 * blockIdx.x + 1] + epsilon);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const float scale = i < queries ? of_queries : of_keys;
    out[i] = i < queries + keys ? narrow(widen(x[i]) * scale * weights[i]) : x[i];
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    layer_norm(Half* out, const Half* x, const float* weight, const float* bias, int width,
               float epsilon) {
  await_previous_kernel();
  out += i64(blockIdx.x) * width;
  x += i64(blockIdx.x) * width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += widen(x[i]);
  const float mean = reduce(sum, Sum()) / width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    squares += (widen(x[i]) - mean) * (widen(x[i]) - mean);
  }
  const float scale = rsqrtf(reduce(squares, Sum()) / width + epsilon);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    out[i] = narrow((widen(x[i]) - mean) * scale * weight[i] + bias[i]);
  }
}

// soft_cap(x * factor) + addend, a thread for each value. A cap of 0 is none.
extern "C" __global__ void pointwise(Half* out, const Half* x, const Half* addend, int has_addend,
                                     int count, float factor, float cap) {
  await_previous_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  float value = widen(x[i]) * factor;
  if (cap) value = cap * tanhf(value / cap);
  out[i] = narrow(has_addend ? value + widen(addend[i]) : value);
}

// A thread for each value.
extern "C" __global__ void multiply(Half* out, const Half* x, const Half* y, int count) {
  await_previous_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = narrow(widen(x[i]) * widen(y[i]));
}

template <int N>
__device__ void gate_row(Half* out, const Half* pairs, int width) {
  for (int i = threadIdx.x; i < width / N; i += blockDim.x) {
    const Pack<2 * N> both = reinterpret_cast<const Pack<2 * N>*>(pairs)[i];
    Pack<N> pack;
    for (int j = 0; j < N; ++j) {
      const float gate = widen(both.at[2 * j]);
      pack.at[j] = narrow(gate / (1 + expf(-gate)) * widen(both.at[2 * j + 1]));
    }
    reinterpret_cast<Pack<N>*>(out)[i] = pack;
  }
}

// In `pairs`, each gate is followed by the value that it scales.
extern "C" __global__ void silu_gate(Half* out, const Half* pairs, int width) {
  await_previous_kernel();
  const i64 row = i64(blockIdx.x) * width;
  width % 4 ? gate_row<1>(out + row, pairs + 2 * row, width)
            : gate_row<4>(out + row, pairs + 2 * row, width);
}
