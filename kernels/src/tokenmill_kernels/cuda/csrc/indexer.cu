// The kernels before and after the scoring in sparse attention's indexer, with a thread block for
// each row. A row at a negative position is a CUDA graph's padding.
#include "logits.cuh"

// Rotates the start of each query head into `rotated`, and the start of the key into the cache.
extern "C" __global__ void __launch_bounds__(1024)
    store_index_key(Half* rotated, Half* cache, const Half* queries, const Half* keys,
                    const float* rotary, const int* positions, const int* tables, const int* blocks,
                    int heads, int dim, int pairs, int interleaved, int block_size,
                    int block_stride) {
  await_previous_kernel();
  const i64 row = blockIdx.x;
  const int position = positions[row];
  if (position < 0) return;
  const i64 block = blocks[tables[row] + position / block_size];
  Half* token = cache + block * block_stride + position % block_size * dim;
  const float* angles = rotary + i64(position) * 2 * pairs;
  const int each = dim - pairs;  // A head's pairs, and then the dimensions that are only copied.
  for (int at = threadIdx.x; at < (heads + 1) * each; at += blockDim.x) {
    const int head = at / each, i = at % each;
    const Half* from = head < heads ? queries + (row * heads + head) * dim : keys + row * dim;
    Half* to = head < heads ? rotated + (row * heads + head) * dim : token;
    if (i >= pairs) {
      to[pairs + i] = from[pairs + i];
      continue;
    }
    const float a = widen(from[interleaved ? 2 * i : i]);
    const float b = widen(from[interleaved ? 2 * i + 1 : pairs + i]);
    to[i] = narrow(a * angles[i] - b * angles[pairs + i]);
    to[pairs + i] = narrow(b * angles[i] + a * angles[pairs + i]);
  }
}

// Writes the positions of a row's `top` highest scores in ascending order. Of those that tie at the
// cut, it takes the earliest. `scores` starts with the batch's row `first_row`, and holds no NaN.
extern "C" __global__ void __launch_bounds__(1024)
    pick_keys(int* picks, const float* scores, const int* positions, int first_row, int stride,
              int top) {
  await_previous_kernel();
  __shared__ Histogram histogram;
  const i64 row = first_row + blockIdx.x;
  const int context = positions[row] + 1;
  picks += row * top;
  scores += i64(blockIdx.x) * stride;
  if (context <= top) {
    for (int key = threadIdx.x; key < top; key += blockDim.x) picks[key] = key < context ? key : -1;
    return;
  }
  const u32 cut = find_cut(
                      histogram, scores, context, 4, [](float) { return u64(1); },
                      [&](u64) { return u64(top); }) >>
                  32;
  const int ties = histogram.remaining;
  // The high half counts the keys above the cut, and the low half those at it.
  u64 counted = 0;
  for (int first = 0; first < context; first += blockDim.x) {
    const int key = first + threadIdx.x;
    const u32 rank = key < context ? key_of(scores[key]) : 0;
    const Scan<u64> counts = scan(u64(rank > cut) << 32 | u64(rank == cut));
    const int higher = (counted + counts.before) >> 32, tied = u32(counted + counts.before);
    if (rank > cut || (rank == cut && tied < ties)) picks[higher + min(tied, ties)] = key;
    counted += counts.total;
  }
}
