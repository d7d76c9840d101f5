// The kernels that run before latent attention, with a thread block for each row.
#include "block.cuh"

// An RMS norm of `width` consecutive columns, from `start` on.
extern "C" __global__ void __launch_bounds__(1024)
    slice_norm(Half* out, const Half* x, const float* weight, int stride, int start, int width,
               float epsilon) {
  await_previous_kernel();
  out += i64(blockIdx.x) * width;
  x += i64(blockIdx.x) * stride + start;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += widen(x[i]) * widen(x[i]);
  const float scale = rsqrtf(reduce(squares, Sum()) / width + epsilon);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    out[i] = narrow(widen(x[i]) * scale * weight[i]);
  }
}

// Rotates the end of each query head into `rotated`. Writes the latent to the cache, followed by
// the key, which is rotated from the end of a row of `keys`. A row at a negative position is a CUDA
// graph's padding.
extern "C" __global__ void __launch_bounds__(1024)
    store_latent(Half* rotated, Half* cache, const Half* queries, const Half* latents,
                 const Half* keys, const float* rotary, const int* positions, const int* tables,
                 const int* blocks, int query_stride, int key_stride, int heads, int query_dim,
                 int rank, int pairs, int interleaved, int block_size, int block_stride) {
  await_previous_kernel();
  const i64 row = blockIdx.x;
  const int position = positions[row];
  if (position < 0) return;
  const i64 block = blocks[tables[row] + position / block_size];
  Half* token = cache + block * block_stride + position % block_size * (rank + 2 * pairs);
  for (int i = threadIdx.x; i < rank; i += blockDim.x) token[i] = latents[row * rank + i];
  const float* angles = rotary + i64(position) * 2 * pairs;
  for (int at = threadIdx.x; at < (heads + 1) * pairs; at += blockDim.x) {
    const int head = at / pairs, i = at % pairs;
    const Half* end = head < heads ? queries + row * query_stride + (head + 1) * query_dim
                                   : keys + (row + 1) * key_stride;
    const Half* from = end - 2 * pairs;
    Half* to = head < heads ? rotated + (row * heads + head) * 2 * pairs : token + rank;
    const float a = widen(from[interleaved ? 2 * i : i]);
    const float b = widen(from[interleaved ? 2 * i + 1 : pairs + i]);
    to[i] = narrow(a * angles[i] - b * angles[pairs + i]);
    to[pairs + i] = narrow(b * angles[i] + a * angles[pairs + i]);
  }
}
