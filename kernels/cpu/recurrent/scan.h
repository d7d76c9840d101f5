// Mamba-2's selective scan, in its recurrent form. A task is one head of one sequence.
//
// Rows go in blocks. A block visits the head's state strip by strip, so a strip stays in the L1
// cache, and each pass over a strip takes it through several rows in registers. Every value sees
// the same operations in the same order, wherever the blocks and passes begin.
#pragma once

#include "recurrent/scan_args.h"
#include "recurrent/states.h"
#include "rowwise/pointwise.h"
#include "rowwise/softplus.h"

namespace tokenmill::TM_PATH {

constexpr int kScanBlockRows = 16;
constexpr int kScanVectors = kScanStrip / kLanes;
// This makes four sums, which is enough to hide the latency of a multiply-add.
constexpr int kScanPassRows = 4 / kScanVectors;

class HeadScan {
 public:
  HeadScan(const SelectiveScan& op, int head)
      : op_(op),
        head_(head),
        inner_(op.heads * op.head_dim),
        b_column_(inner_ + head / (op.heads / op.groups) * op.state_size),
        time_column_(inner_ + 2 * op.groups * op.state_size + head) {}

  // Takes the state `from` through up to kScanBlockRows rows. `to` may be `from`.
  void run_block(size_t first, int rows, const float* from, float* to) {
    find_time_steps(first, rows);
    for (int column = 0; column < op_.head_dim; column += kScanStrip) {
      const size_t strip = size_t(column) * op_.state_size;
      const float* latest = from + strip;
      int row = 0;
      for (; row + kScanPassRows <= rows; row += kScanPassRows, latest = to + strip) {
        pass<kScanPassRows>(first, row, column, latest, to + strip);
      }
      for (; row < rows; ++row, latest = to + strip) {
        pass<1>(first, row, column, latest, to + strip);
      }
    }
  }

 private:
  void find_time_steps(size_t first, int rows) {
    for (int row = 0; row < rows; ++row) {
      time_steps_[row] = op_.in[(first + row) * op_.width + time_column_];
    }
    for (int row = 0; row < rows; row += kLanes) {
      Vec step = softplus(load_some(time_steps_ + row, rows - row) + op_.time_biases[head_]);
      step = lesser(greater(step, splat(op_.min_time_step)), splat(op_.max_time_step));
      store(time_steps_ + row, step);
      store(decays_ + row, exp2(step * (-kLog2E * op_.rates[head_])));
    }
  }

  // Takes one strip through the block's rows from `row` on, and writes their outputs.
  template <int Rows>
  TM_INLINE void pass(size_t first, int row, int column, const float* from, float* to) const {
    const size_t width = op_.width;
    const int size = op_.state_size, left = op_.head_dim - column;
    const float* in = op_.in + (first + row) * width;
    const float *x = in + head_ * op_.head_dim + column, *b = in + b_column_;
    const float* c = b + op_.groups * size;
    Vec decays[Rows], inputs[Rows][kScanVectors], sums[Rows][kScanVectors] = {};
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      decays[r] = splat(decays_[row + r]);
      TM_UNROLL for (int v = 0; v < kScanVectors; ++v) {
        const Vec value = load_some(x + r * width + v * kLanes, left - v * kLanes);
        inputs[r][v] = value * time_steps_[row + r];
      }
    }
    for (int n = 0; n < size; ++n, from += kScanStrip, to += kScanStrip) {
      TM_UNROLL for (int v = 0; v < kScanVectors; ++v) {
        Vec state = load(from + v * kLanes);
        TM_UNROLL for (int r = 0; r < Rows; ++r) {
          state = multiply_add(state, decays[r], inputs[r][v] * b[r * width + n]);
          fuse_into(sums[r][v], state, splat(c[r * width + n]));
        }
        store(to + v * kLanes, state);
      }
    }
    const float* gates = x + time_column_ - head_ + op_.heads;
    float* out = op_.out + (first + row) * inner_ + head_ * op_.head_dim + column;
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < kScanVectors; ++v) {
        const size_t at = r * width + v * kLanes;
        const int count = left - v * kLanes;
        const Vec sum = multiply_add(load_some(x + at, count), splat(op_.skips[head_]), sums[r][v]);
        const Vec gate = activate(Activation::kSilu, load_some(gates + at, count));
        store_some(out + size_t(r) * inner_ + v * kLanes, sum * gate, count);
      }
    }
  }

  const SelectiveScan& op_;
  const int head_, inner_, b_column_, time_column_;
  float time_steps_[kScanBlockRows], decays_[kScanBlockRows];
};

inline void selective_scan(ThreadPool& pool, const SelectiveScan& op, int rows) {
  const States& states = op.states;
  const size_t floats = size_t(round_up(op.head_dim, kScanStrip)) * op.state_size;
  const auto writes = [&](int row) {
    return states.targets[0][row] != kNoState || states.targets[1][row] != kNoState;
  };
  const auto run = [&](int first, int end, int head, std::byte* scratch) {
    HeadScan scan(op, head);
    float* const own = reinterpret_cast<float*>(scratch);
    const float* from = states.source(first, head);
    if (!from) from = static_cast<float*>(std::memset(own, 0, floats * sizeof(float)));
    while (first < end) {
      int last = first;
      while (last + 1 < lesser(end, first + kScanBlockRows) && !writes(last)) ++last;
      float* const targets[] = {states.target(last, 0, head), states.target(last, 1, head)};
      // The last block works in the cache itself, so a decode passes over its state only once.
      float* const direct = targets[0] ? targets[0] : targets[1];
      float* const to = last + 1 == end && direct ? direct : own;
      scan.run_block(first, last + 1 - first, from, to);
      for (float* target : targets) {
        if (target && target != to) std::memcpy(target, to, floats * sizeof(float));
      }
      from = to, first = last + 1;
    }
  };
  for_each_sequence(pool, states, rows, op.heads, floats * sizeof(float), run);
}

}  // namespace tokenmill::TM_PATH
