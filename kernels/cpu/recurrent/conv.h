// A depthwise causal convolution, whose state is a sequence's last inputs.
#pragma once

#include "isa/prefetch.h"
#include "recurrent/conv_args.h"
#include "recurrent/states.h"
#include "rowwise/pointwise.h"

namespace tokenmill::TM_PATH {

// A piece is a short run in each row, which the hardware prefetcher does not follow.
constexpr int kConvRowsAhead = 2;

// Calls body(first, left) for each vector. In all but a partial last one, `left` is a constant.
template <class Body>
TM_INLINE void for_each_vector(int count, Body body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Convolves `count` channels from `channel` on. It puts the row's inputs in the last of `window`.
template <int Taps>
TM_INLINE void convolve_row(const CausalConv& op, size_t row, int channel, int count,
                            float* const (&window)[Taps]) {
  const size_t channels = op.channels, width = op.width;
  const bool gated = op.gated;
  const size_t out_width = gated ? channels : width;
  const float *in = op.in + row * width + channel, *weights = op.weights + channel;
  const float* bias = op.bias + channel;
  float* out = op.out + row * out_width + channel;
  const auto fetch = [](const float* at, size_t stride) TM_INLINED {
    prefetch(byte_offset(at, kConvRowsAhead * stride * sizeof(float)));
  };
  for_each_vector(count, [&](int i, int left) TM_INLINED {
    fetch(in + i, width), fetch(out + i, out_width);
    Vec value = load_some(in + i, left), sum = load_some(bias + i, left);
    if (gated) {
      fetch(in + channels + i, width), fetch(in + 2 * channels + i, width);
      value *= load_some(in + channels + i, left);
    }
    TM_UNROLL for (int tap = 0; tap < Taps; ++tap) {
      const Vec input = tap + 1 < Taps ? load_some(window[tap] + i, left) : value;
      sum = multiply_add(load_some(weights + tap * channels + i, left), input, sum);
    }
    store_some(window[Taps - 1] + i, value, left);
    store_some(out + i, sum, left);
  });
  // SiLU is a long chain of operations. In a loop of its own, several chains overlap.
  for_each_vector(op.silu ? count : 0, [&](int i, int left) TM_INLINED {
    store_some(out + i, activate(Activation::kSilu, load_some(out + i, left)), left);
  });
  for_each_vector(gated ? count : 0, [&](int i, int left) TM_INLINED {
    store_some(out + i, load_some(out + i, left) * load_some(in + 2 * channels + i, left), left);
  });
}

template <int Taps = 2>
void convolve_piece(const CausalConv& op, int first, int end, int piece, float* inputs) {
  if constexpr (Taps < kMaxTaps) {
    if (op.taps > Taps) return convolve_piece<Taps + 1>(op, first, end, piece, inputs);
  }
  constexpr int kKept = Taps - 1;
  const int channel = piece * op.piece_channels;
  const int count = lesser(op.piece_channels, op.channels - channel);
  read_state(op.states, first, piece, inputs, kKept * count);
  float* window[Taps];  // From the oldest input to the newest.
  for (int tap = 0; tap < Taps; ++tap) window[tap] = inputs + tap * count;
  for (int row = first; row < end; ++row) {
    convolve_row(op, row, channel, count, window);
    float* const oldest = window[0];
    for (int tap = 0; tap < kKept; ++tap) {
      window[tap] = window[tap + 1];
      write_states(op.states, row, piece, window[tap], count, tap * count);
    }
    window[kKept] = oldest;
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
