// The arguments of the gated delta rule.
#pragma once

#include "recurrent/states_args.h"

namespace tokenmill {

// A head's matrix is cut into strips of this many columns, as [strip][key_dim][kDeltaStrip].
constexpr int kDeltaStrip = 32;

// Where one value head's inputs start: the first four in a row of `in`, and the others in `ba`.
struct DeltaColumns {
  int32_t query, key, value, gate, b, a;
};

// Piece `head` of the state is that head's matrix.
struct DeltaRule {
  const float* in;
  const float* ba;  // [rows][2 * heads]
  float* out;       // [rows][heads][value_dim]
  const DeltaColumns* columns;
  const float* rates;
  const float* time_biases;
  const float* gains;
  int width, heads, key_dim, value_dim;
  float epsilon;
  States states;
};

}  // namespace tokenmill
