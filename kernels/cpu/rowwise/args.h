// The arguments of the norms and the elementwise functions.
#pragma once

namespace tokenmill {

enum class Activation { kNone, kSilu, kGeluTanh };

// out = soft_cap(in * factor) + addend
struct Pointwise {
  const float* in;
  float* out;
  const float* addend;  // Or null.
  int width;
  float factor, cap;  // A cap of 0 means no cap.
};

struct Norm {
  const float* in;
  float* out;
  const float* weight;
  const float* bias;  // Set for a layer norm, and null for an RMS norm.
  int width;
  float epsilon;
};

// An RMS norm of each of a row's first heads. The rest of the row is copied.
struct HeadNorm {
  const float* in;
  float* out;
  const float* weights;  // [heads][head_dim]
  int width, heads, head_dim;
  float epsilon;
};

}  // namespace tokenmill
