// The binding for the causal convolution.
#pragma once

#include "bindings/states.h"

namespace tokenmill::bindings {

inline void causal_conv(Cpu& cpu, OutRows out, Rows in, StateArrays states, Rows weights,
                        Vector bias, int piece_channels, bool silu, bool gated) {
  const CausalConv op{.in = in.data(),
                      .out = out.data(),
                      .weights = weights.data(),
                      .bias = bias.data(),
                      .width = size(in, 1),
                      .channels = size(weights, 1),
                      .taps = size(weights),
                      .piece_channels = std::min(piece_channels, size(weights, 1)),
                      .silu = silu,
                      .gated = gated};
  require(op.taps >= 2 && op.taps <= kMaxTaps, "a convolution needs from 2 to 8 taps");
  require(op.piece_channels > 0 && size(bias) == op.channels, "the convolution is malformed");
  require(gated ? op.width == int64_t(3) * op.channels : op.width >= op.channels,
          "the rows do not fit the convolution's channels");
  require(size(out) == size(in) && size(out, 1) == (gated ? op.channels : op.width),
          "the shapes differ");
  std::vector<size_t> pieces;
  for (int left = op.channels; left > 0; left -= op.piece_channels) {
    pieces.push_back(size_t(op.taps - 1) * std::min(left, op.piece_channels));
  }
  submit_recurrent(cpu, size(out), cpu.path->causal_conv, op, states, pieces);
}

}  // namespace tokenmill::bindings
