// The gated delta rule, row by row, so that a prefill and a decode do the same arithmetic.
//
// A block holds one head's matrix in registers while all of a sequence's rows go by. Four
// neighbouring threads share a column, so a row needs only shuffles. Barriers come once for a tile
// of rows, whose inputs are prepared and whose outputs are normed by a warp each.
#include "states.cuh"

namespace delta {

constexpr int kMaxDim = 128, kSharers = 4, kQuads = kMaxDim / 4 / kSharers, kTileRows = 16;

struct alignas(16) Quad {
  float at[4];
};

// Where one value head's inputs start: the first four in a row of `x`, and the others in `ba`.
struct Columns {
  int query, key, value, gate, b, a;
};

struct Row {
  Quad query[kMaxDim / 4], key[kMaxDim / 4];  // Zeros past the head's size.
  float values[kMaxDim];                      // Replaced by the results.
  float decay, beta;
  float* targets[kTargets];
};

// Each of `kThreads` neighbours gets their sum, with the same bits.
template <int kThreads>
__device__ float sum_among(float value) {
  for (int step = kThreads / 2; step; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// A warp copies `from`, scaled to the length `length`.
__device__ void scale_to_length(Quad* to, const Half* from, int dim, float length) {
  const int lane = threadIdx.x % kWarp;
  Quad own;
  float squares = 0;
  for (int j = 0; j < 4; ++j) {
    own.at[j] = 4 * lane + j < dim ? widen(from[4 * lane + j]) : 0;
    squares = fmaf(own.at[j], own.at[j], squares);
  }
  const float scale = length * rsqrtf(sum_among<kWarp>(squares) + 1e-6f);
  for (int j = 0; j < 4; ++j) own.at[j] *= scale;
  to[lane] = own;
}

// A warp norms a row's results and gates them.
__device__ void finish(Half* out, const float* results, const Half* gates, const float* gains,
                       int dim, float epsilon) {
  const int lane = threadIdx.x % kWarp;
  float squares = 0;
  for (int i = lane; i < dim; i += kWarp) squares = fmaf(results[i], results[i], squares);
  const float scale = rsqrtf(sum_among<kWarp>(squares) / dim + epsilon);
  for (int i = lane; i < dim; i += kWarp) {
    out[i] = narrow(results[i] * scale * gains[i] * widen(gates[i]));
  }
}

// A thread's part of one column. In memory, a matrix is [quad][thread], which coalesces.
struct Cells {
  Quad quads[kQuads];
  int count, stride;  // Of the quads in memory. A thread past the last column has none.

  __device__ void read(const float* matrix) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      quads[i] = Quad{};
      if (matrix && i < count) {
        quads[i] = reinterpret_cast<const Quad*>(matrix)[i * stride + threadIdx.x];
      }
    }
  }

  __device__ void write(float* matrix) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (i < count) reinterpret_cast<Quad*>(matrix)[i * stride + threadIdx.x] = quads[i];
    }
  }

  // Returns the whole column's product with a vector.
  __device__ float dot(const Quad* vector) const {
    Quad sums{};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Quad own = vector[i * kSharers + threadIdx.x % kSharers];
      for (int j = 0; j < 4; ++j) sums.at[j] = fmaf(quads[i].at[j], own.at[j], sums.at[j]);
    }
    return sum_among<kSharers>((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]));
  }

  // Updates the column by a row, and returns the row's result.
  __device__ float advance(const Row& row, float value) {
    const float decay = row.decay, change = fmaf(-decay, dot(row.key), value) * row.beta;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Quad key = row.key[i * kSharers + threadIdx.x % kSharers];
      for (int j = 0; j < 4; ++j) quads[i].at[j] = fmaf(quads[i].at[j], decay, key.at[j] * change);
    }
    return dot(row.query);
  }
};

}  // namespace delta

// A block for each row and value head, with four threads for each of the head's columns. The block
// of a sequence's first row runs the whole sequence. Piece `head` of a state is that head's matrix.
extern "C" __global__ void __launch_bounds__(512)
    delta_rule(Half* out, const Half* x, const Half* ba, const delta::Columns* columns,
               const float* rates, const float* time_biases, const float* gains, int width,
               int key_dim, int value_dim, float epsilon, TM_STATE_PARAMETERS) {
  using namespace delta;
  __shared__ delta::Row tile[kTileRows];
  await_previous_kernel();
  const States states{TM_STATE_ARGUMENTS};
  const int heads = gridDim.x / rows, start = blockIdx.x / heads, head = blockIdx.x % heads;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int column = threadIdx.x / kSharers;
  const bool active = column < value_dim;
  if (states.pads(start) && active) out[i64(blockIdx.x) * value_dim + column] = narrow(0);
  if (!states.starts(start)) return;

  const delta::Columns own = columns[head];
  Cells cells;
  cells.count = active ? (key_dim + 4 * kSharers - 1) / (4 * kSharers) : 0;
  cells.stride = kSharers * value_dim;
  cells.read(states.source(start, head));
  for (int first = start, count; first == start || states.continues(first); first += count) {
    for (count = 1; count < kTileRows && states.continues(first + count);) ++count;
    for (int i = warp; i < count; i += warps) {
      delta::Row& row = tile[i];
      const Half* in = x + i64(first + i) * width;
      scale_to_length(row.query, in + own.query, key_dim, rsqrtf(key_dim));
      scale_to_length(row.key, in + own.key, key_dim, 1);
      for (int j = lane; j < value_dim; j += kWarp) row.values[j] = widen(in[own.value + j]);
      if (lane < kTargets) row.targets[lane] = states.target(first + i, lane, head);
      if (lane == 0) {
        const Half* gates = ba + i64(first + i) * 2 * heads;
        const float time = widen(gates[own.a]) + time_biases[head];
        row.decay = expf(-rates[head] * (time > 20 ? time : log1pf(expf(time))));
        row.beta = 1 / (1 + expf(-widen(gates[own.b])));
      }
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      delta::Row& row = tile[i];
      const float result = cells.advance(row, active ? row.values[column] : 0);
      if (active && threadIdx.x % kSharers == 0) row.values[column] = result;
      for (float* target : row.targets) {
        if (target) cells.write(target);
      }
    }
    // After this, a warp touches only its own rows of the tile until the next barrier.
    __syncthreads();
    for (int i = warp; i < count; i += warps) {
      const i64 row = first + i;
      finish(out + (row * heads + head) * value_dim, tile[i].values, x + row * width + own.gate,
             gains, value_dim, epsilon);
    }
  }
}
