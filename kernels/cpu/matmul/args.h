// The arguments of the matmul kernels.
#pragma once

#include "matmul/layout.h"
#include "rowwise/args.h"

namespace tokenmill {

struct Quantize {
  const std::byte* source;  // [rows][depth] bf16, at any alignment.
  Levels out;
  int depth, bits, group;
};

// The LoRA adapters of a linear layer, each in a slot. For a row that has an adapter, each
// projection of a fused layer (a part) adds up(down(in)) to its outputs.
struct Lora {
  static constexpr int kMostParts = 3;

  // A slot holds two packed bf16 matrices, sized by its adapter's own rank.
  struct Part {
    const Pair* down;
    const Pair* up;               // Whole panels (half panels if gated), padded with zeros.
    const int32_t* ranks;         // By slot. 0 leaves the projection as it is.
    size_t down_words, up_words;  // The strides between slots.
    int first_panel, panels;
  };

  Part parts[kMostParts];
  int count, slots;
  int max_rank;              // A multiple of kStrip.
  const int32_t* row_slots;  // Negative for a row with no adapter.
  void* shrunk;              // [rows][count][max_rank]. The kernel allocates it.
};

struct Linear {
  const float* in;  // [rows][inputs]
  float* out;       // [rows][outputs]
  Matrix weight;
  const float* bias;      // By packed column, or null.
  const float* residual;  // [rows][outputs], or null.
  int inputs, outputs;
  Activation activation;
  bool gated;         // Strips alternate between gate and up, and out = activation(gate) * up.
  const Lora* lora;   // Or null.
  bool non_temporal;  // Whether stores bypass the caches. The kernel sets it.
};

struct Experts {
  const float* in;        // [rows][width]
  float* out;             // [rows][width]
  const float* logits;    // [rows][count], from the router.
  const float* residual;  // [rows][width], or null.
  const Matrix* gate_up;  // One for each expert, packed as for a gated Linear.
  const Matrix* down;
  int count, chosen, width, mlp_width;
  bool normalized;  // Whether the softmax is over the chosen experts only.
  Activation activation;
};

}  // namespace tokenmill
