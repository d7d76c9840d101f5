// The kernels' arguments. Kernels trust them: bindings/ checks every size and index first.
//
// The invariance rule holds throughout: a row's result depends on that row's inputs alone. Each
// element is reduced in one order, whatever the number of rows, the tile or the thread. Only
// which NaN a row gets is left open.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

class Pool;

using Bf16 = uint16_t;
// Two bf16 values that are neighbours along the reduced axis; the first is in the low half.
using Pair = uint32_t;

// A packed matrix is [strip][input pair][kStrip columns], so that each strip is one stream in
// memory. Strips come in whole panels, padded with zeros. A bf16 panel may then be squeezed:
// see squeezed_panel.h.
constexpr int kStrip = 16;
constexpr int kPanel = 64;
constexpr size_t kLine = kStrip * sizeof(Pair);  // A strip's bytes for one pair of inputs.

// The KV cache is [page][KV head][keys, values], with head_dim padded to a multiple of kStrip.
// Keys are [dim pair][token] and values are [token pair][dim]: both are packed matrices.
constexpr int kPage = kStrip;

constexpr int ceil_div(int value, int by) { return (value + by - 1) / by; }
constexpr int round_up(int value, int to) { return ceil_div(value, to) * to; }

// A line of bf16 has a Pair for each column. One of float32 has a float for each. One of float16
// has the columns' weights for one input and then those for the next, as conversions take them.
//
// In a quantised matrix a strip is a run of groups of inputs, each of which starts with a line of
// float scales.
// - With integers a weight is (level - zero) * scale, and a scale's low byte gives way to its zero.
//   Each later word holds 16 / bits pairs of levels, the first pair at the bottom of the two
//   halves.
// - With FP8 a weight is level * scale. Lines are as in float16, with two levels for each value.
//   E4M3 has no NaN here: all ones is 480.
enum class Format { kBf16, kF16, kF32, kE4M3, kE5M2, kInt8, kInt4 };

constexpr bool is_integer(Format format) {
  return format == Format::kInt8 || format == Format::kInt4;
}
constexpr bool is_fp8(Format format) { return format == Format::kE4M3 || format == Format::kE5M2; }
constexpr bool is_quantized(Format format) { return is_integer(format) || is_fp8(format); }

// Whether its products need float inputs, which a path with bf16 products does not have.
constexpr bool needs_float_operands(Format format) {
  return format != Format::kBf16 && !is_integer(format);
}

constexpr int bits_of(Format format) {
  if (is_quantized(format)) return format == Format::kInt4 ? 4 : 8;
  return format == Format::kF32 ? 32 : 16;
}

// How many words into a line the weights from a column on start.
constexpr int place_in_line(Format format, int column) {
  return format == Format::kF16 ? column % kStrip / 2 : column % kStrip;
}

struct Matrix {
  const Pair* words;
  int depth;  // The length of the reduced axis.
  Format format;
  int group;                   // A multiple of kStrip, up to kLargestGroup.
  const int32_t* order;        // Which input stands at each place of a quantised axis, or null.
  int bits = bits_of(format);  // Kept, because every tile asks.

  constexpr int groups() const { return ceil_div(depth, group); }
  constexpr int group_words() const { return 1 + group * bits / 32; }
  constexpr int column_words() const {
    return bits == 16 ? ceil_div(depth, 2) : bits == 32 ? depth : groups() * group_words();
  }
  constexpr const Pair* panel(size_t index) const {
    return words + index * column_words() * kPanel;
  }
};

// So that a group's sum of 8-bit levels times 16-bit inputs fits in 32 bits.
constexpr int kLargestGroup = 256;
constexpr Pair kZeroBits = 0xff;

// A quantised matrix before it is packed.
struct Levels {
  uint8_t* levels;  // [rows][depth]
  float* scales;    // [rows][groups]
  uint8_t* zeros;   // [rows][groups]
};

struct Quantize {
  const std::byte* source;  // [rows][depth] bf16, at any alignment.
  Levels out;
  int depth, bits, group;
};

enum class Activation { kNone, kSilu, kGeluTanh };

// Slots for adapters. In a row that has one, each projection of a fused layer gains up(down(in)).
struct Lora {
  static constexpr int kMostParts = 3;

  // A slot holds two packed bf16 matrices, only as large as its adapter's own rank makes them.
  struct Part {
    const Pair* down;
    const Pair* up;        // Whole panels, or in a gated layer its half of each, padded with zeros.
    const int32_t* ranks;  // By slot. 0 leaves the projection as it is.
    size_t down_words, up_words;  // From one slot to the next.
    int first_panel, panels;
  };

  Part parts[kMostParts];
  int count, slots;
  int max_rank;              // A multiple of kStrip.
  const int32_t* row_slots;  // Negative for a row with no adapter.
  void* shrunk;              // [rows][count][max_rank], which the kernel provides.
};

struct Linear {
  const float* in;  // [rows][inputs]
  float* out;       // [rows][outputs]
  Matrix weight;
  const float* bias;      // By packed column, or null.
  const float* residual;  // [rows][outputs], or null.
  int inputs, outputs;
  Activation activation;
  bool gated;        // Strips alternate between gate and up, and out = activation(gate) * up.
  const Lora* lora;  // Or null.
  bool streamed;     // Whether outputs go around the caches, which the kernel decides.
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

// out = soft_cap(in * factor) + addend
struct Pointwise {
  const float* in;
  float* out;
  const float* addend;  // Or null.
  int width;
  float factor, cap;  // A cap of 0 is none.
};

struct Norm {
  const float* in;
  float* out;
  const float* weight;
  const float* bias;  // Makes it a layer norm. Null for an RMS norm.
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

// Consecutive rows with the same table are consecutive tokens of one sequence.
struct Attention {
  const float* qkv;     // [rows][heads + 2 * kv_heads][head_dim]
  float* out;           // [rows][heads][head_dim]
  Pair* cache;          // It starts as zeros, so that its values are always finite.
  const float* rotary;  // [position][cos, sin][rotary_dim / 2]
  const int32_t* positions;
  const int32_t* tables;  // Where each row's block table starts in `blocks`.
  const int32_t* blocks;
  int heads, kv_heads, head_dim, rotary_dim, block_size;
  int window;             // How many keys a query sees, its own being the last.
  float scale, soft_cap;  // A cap of 0 is none.
  Format format;          // Of the cache: bf16 or float16.
};

// logit = repeat(logit + bias) - penalty, where repeat() moves it towards -inf by `repetition`.
struct Edit {
  float bias, repetition, penalty;
};

struct Draw {
  uint64_t seed;
  int position;
  float temperature;
  int top_k;
  float top_p, min_p;
  const int32_t* edit_tokens;
  const Edit* edits;
  int edit_count;
  const uint32_t* allowed;  // One bit for each token, or null.
};

constexpr int32_t kNotFinite = -1;
constexpr int32_t kNothingAllowed = -2;

struct Sample {
  const float* logits;
  const Draw* draws;
  int32_t* tokens;  // A token, kNotFinite or kNothingAllowed.
  int vocab;
};

struct Score {
  const float* logits;
  const int32_t* tokens;
  float* logprobs;  // NaN where the logits are not finite.
  int32_t* ranks;
  int32_t* top_tokens;  // [rows][top]
  float* top_logprobs;
  int vocab, top;
};

// The kernels for one instruction set. Each takes the number of rows last.
struct Path {
  void (*linear)(Pool&, const Linear&, int);
  size_t (*squeeze)(Pool&, Pair* packed, int pairs, int panels);  // Returns the bytes in use.
  void (*quantize)(Pool&, const Quantize&, int);
  void (*experts)(Pool&, const Experts&, int);
  void (*pointwise)(Pool&, const Pointwise&, int);
  void (*norm)(Pool&, const Norm&, int);
  void (*head_norm)(Pool&, const HeadNorm&, int);
  void (*attention)(Pool&, const Attention&, int);
  void (*sample)(Pool&, const Sample&, int);
  void (*score)(Pool&, const Score&, int);
};

}  // namespace tokenmill
