// The arguments of Mamba-2's selective scan.
#pragma once

#include "recurrent/states_args.h"

namespace tokenmill {

// A head's state is cut into strips of this many of its dimensions, the last padded with zeros.
constexpr int kScanStrip = 16;

// A row is [x, B, C, time steps, gates], and comes out as wide as x. B and C have `state_size`
// values for each group of heads. A piece of the state is a head's [strip][state_size][kScanStrip].
struct SelectiveScan {
  const float* in;
  float* out;
  const float* rates;  // This and the next two have a value for each head.
  const float* time_biases;
  const float* skips;
  int width, heads, groups, head_dim, state_size;
  float min_time_step, max_time_step;
  States states;
};

}  // namespace tokenmill
