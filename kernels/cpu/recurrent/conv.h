// A depthwise causal convolution, whose state is a sequence's last inputs.
#pragma once

#include "recurrent/conv_args.h"
#include "recurrent/states.h"
#include "rowwise/pointwise.h"

namespace tokenmill::TM_PATH {

// Convolves `count` channels from `channel` on. It puts the row's inputs in the last of `window`.
TM_INLINE void convolve_row(const CausalConv& op, size_t row, int channel, int count,
                            float* const* window) {
  const size_t channels = op.channels;
  const int last = op.taps - 1;
  const bool gated = op.gated, silu = op.silu;
  const float *in = op.in + row * op.width + channel, *weights = op.weights + channel;
  const float* bias = op.bias + channel;
  float* out = op.out + row * (gated ? channels : op.width) + channel;
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Vec value = load_some(in + i, left), sum = load_some(bias + i, left);
    if (gated) value *= load_some(in + channels + i, left);
    store_some(window[last] + i, value, left);
    for (int tap = 0; tap < last; ++tap) {
      const Vec weight = load_some(weights + tap * channels + i, left);
      sum = multiply_add(weight, load_some(window[tap] + i, left), sum);
    }
    sum = multiply_add(load_some(weights + last * channels + i, left), value, sum);
    if (silu) sum = activate(Activation::kSilu, sum);
    if (gated) sum *= load_some(in + 2 * channels + i, left);
    store_some(out + i, sum, left);
  }
}

inline void convolve_piece(const CausalConv& op, int first, int end, int piece, float* inputs) {
  const int channel = piece * op.piece_channels, kept = op.taps - 1;
  const int count = lesser(op.piece_channels, op.channels - channel);
  read_state(op.states, first, piece, inputs, kept * count);
  float* window[kMaxTaps];  // From the oldest input to the newest.
  for (int tap = 0; tap <= kept; ++tap) window[tap] = inputs + tap * count;
  for (int row = first; row < end; ++row) {
    convolve_row(op, row, channel, count, window);
    float* const oldest = window[0];
    for (int tap = 0; tap < kept; ++tap) {
      window[tap] = window[tap + 1];
      write_states(op.states, row, piece, window[tap], count, tap * count);
    }
    window[kept] = oldest;
  }
}

inline void causal_conv(ThreadPool& pool, const CausalConv& op, int rows) {
  const int pieces = ceil_div(op.channels, op.piece_channels);
  const int copied = op.gated ? 0 : op.width - op.channels, share = ceil_div(copied, pieces);
  const auto run = [&](int first, int end, int piece, std::byte* scratch) {
    convolve_piece(op, first, end, piece, reinterpret_cast<float*>(scratch));
    const int count = lesser(share, copied - piece * share);
    for (int row = first; count > 0 && row < end; ++row) {
      const size_t at = size_t(row) * op.width + op.channels + piece * share;
      std::memcpy(op.out + at, op.in + at, count * sizeof(float));
    }
  };
  const size_t window_bytes = sizeof(float) * op.taps * op.piece_channels;
  for_each_sequence(pool, op.states, rows, pieces, window_bytes, run);
}

}  // namespace tokenmill::TM_PATH
