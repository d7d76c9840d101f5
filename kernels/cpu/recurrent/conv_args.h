// The arguments of the causal convolution.
#pragma once

#include "recurrent/states_args.h"

namespace tokenmill {

constexpr int kMaxTaps = 8;

// A depthwise convolution of a row's first `channels` values. The rest of the row is copied.
//
// If it is gated, a row is [values, input gates, output gates], and only `channels` values come
// out. A piece of the state is [taps - 1][up to piece_channels], with the oldest input first.
struct CausalConv {
  const float* in;
  float* out;
  const float* weights;  // [taps][channels]. The last tap is for the row itself.
  const float* bias;
  int width, channels, taps, piece_channels;
  bool silu, gated;
  States states;
};

}  // namespace tokenmill
