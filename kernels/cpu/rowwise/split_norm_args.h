// The arguments of an RMS norm of a group whose values are split between ranks.
#pragma once

namespace tokenmill {

// A row is this rank's part of one of the groups. `split_squares` fills in the means, the ranks add
// them up, and `split_norm` reads them.
struct SplitSquares {
  const float* in;
  float* means;  // [rows][groups]: the sum of squares times `factor`, and 0 for the other groups.
  int width, group, groups;
  float factor;
};

struct SplitNorm {
  const float* in;
  float* out;
  const float* means;
  const float* weight;
  int width, group, groups;
  float epsilon;
};

}  // namespace tokenmill
