// Samples tokens and computes logprobs, with a thread block for each row.
#include "logits.cuh"

constexpr int kNotFinite = -1, kNothingAllowed = -2;
constexpr float kLargest = 3.402823466e38f, kLog2E = 1.442695041f;

// sampling.py packs one of these for each row. `edits` and `allowed` are offsets into the words
// that follow the last.
struct SampleParams {
  u64 seed;
  int position, top_k;
  float temperature, top_p, min_p;
  int edits, edit_count, allowed;
};

struct Edit {
  int token;
  float bias, repetition, penalty;
};

// Edits are sorted by token, and one thread applies all of a token's, in order.
__device__ inline void apply_edits(float* values, const Edit* edits, int count) {
  for (int first = threadIdx.x; first < count; first += blockDim.x) {
    const int token = edits[first].token;
    if (first > 0 && edits[first - 1].token == token) continue;
    float value = values[token];
    for (int i = first; i < count && edits[i].token == token; ++i) {
      const Edit edit = edits[i];
      value += edit.bias;
      if (value == -infinity()) break;
      value = (value > 0 ? value / edit.repetition : value * edit.repetition) - edit.penalty;
      value = fmaxf(-kLargest, fminf(kLargest, value));
    }
    values[token] = value;
  }
}

// SplitMix64's output function.
__device__ inline u64 splitmix64(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__device__ inline int sample_token(const SampleParams params, const float* values, int vocab,
                                   u64 likeliest) {
  __shared__ Histogram histogram;
  const float peak = value_at(likeliest), scale = fminf(kLog2E / params.temperature, kLargest);
  float lowest = -kLargest;
  // A token's probability divided by the highest one, or zero if a filter has dropped it.
  const auto weight_of = [&](float value) {
    const float weight = value < lowest ? 0 : exp2f((value - peak) * scale);
    return weight < params.min_p ? 0 : weight;
  };
  if (params.top_k > 0 && params.top_k < vocab) {
    const u64 cut = find_cut(
        histogram, values, vocab, 4, [](float) { return u64(1); },
        [&](u64) { return u64(params.top_k); });
    lowest = fmaxf(lowest, value_at(cut));
  }
  if (params.top_p < 1) {
    // In units of 2^-40, the weights of 2^24 tokens still fit 64 bits.
    lowest = value_at(find_cut(
        histogram, values, vocab, 4, [&](float value) { return u64(weight_of(value) * 0x1p40f); },
        [&](u64 total) { return Max()(u64(1), u64(ceil(double(total) * params.top_p))); }));
  }

  // Gumbel-max, in its exponential form: the winner has the highest weight / -log(1 - u), where u
  // is uniform and a function of the seed, the position and the token alone.
  constexpr u64 kGolden = 0x9e3779b97f4a7c15;
  const u64 key = splitmix64(splitmix64(params.seed + kGolden) + kGolden * u64(params.position));
  const auto uniform = [&](int token) {
    return (float(splitmix64(key + kGolden * u64(token)) >> 12) + 0.5f) * 0x1p-52f;
  };
  const auto entry = [&](float weight, float u, int token) {
    return sort_key(weight / -log1pf(-u), token);
  };
  u64 best = entry(1, uniform(token_at(likeliest)), token_at(likeliest));
  for_each(values, vocab, [&](float value, int token) {
    const float weight = weight_of(value);
    if (weight == 0) return;
    // -log(1 - u) > u, so most lose without a logarithm.
    const float u = uniform(token);
    if (weight >= u * value_at(best)) best = Max()(best, entry(weight, u, token));
  });
  return token_at(reduce(best, Max()));
}

__device__ inline int sample_row(const SampleParams params, const u32* words, const Half* logits,
                                 float* values, int vocab) {
  u64 best = top_key(logits, vocab);
  if (!is_finite(value_at(best))) return kNotFinite;
  const bool changed = params.edit_count > 0 || params.allowed >= 0;
  if (changed || params.temperature != 0) {
    for_each(logits, vocab, [&](float value, int token) {
      const bool allowed =
          params.allowed < 0 || words[params.allowed + token / 32] >> token % 32 & 1;
      values[token] = allowed ? value : -infinity();
    });
    __syncthreads();
  }
  if (changed) {
    apply_edits(values, reinterpret_cast<const Edit*>(words + params.edits), params.edit_count);
    __syncthreads();
    best = top_key(values, vocab);
    if (!is_finite(value_at(best))) return kNothingAllowed;
  }
  return params.temperature == 0 ? token_at(best) : sample_token(params, values, vocab, best);
}

extern "C" __global__ void __launch_bounds__(1024)
    sample(int* tokens, const Half* logits, float* scratch, const SampleParams* params, int vocab) {
  await_previous_kernel();
  const i64 row = i64(blockIdx.x) * vocab;
  const u32* words = reinterpret_cast<const u32*>(params + gridDim.x);
  const int token = sample_row(params[blockIdx.x], words, logits + row, scratch + row, vocab);
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}

struct Scored {
  int number;
  float logit, logprob;
};

// A row of `out` starts with the given token, whose `number` is its rank, or 0 if the logits are
// not finite. The `top` likeliest tokens follow in any order, and their `number` is their id.
extern "C" __global__ void __launch_bounds__(1024)
    score(Scored* out, const Half* logits, const int* tokens, int vocab, int top) {
  __shared__ Histogram histogram;
  __shared__ u32 written;
  await_previous_kernel();
  out += i64(blockIdx.x) * (1 + top);
  logits += i64(blockIdx.x) * vocab;
  const float peak = value_at(top_key(logits, vocab));
  if (!is_finite(peak)) {
    if (threadIdx.x == 0) out[0] = {0, 0, 0};
    return;
  }
  const float given = widen(logits[tokens[blockIdx.x]]);
  float total = 0;
  int above = 0;
  for_each(logits, vocab, [&](float value, int) {
    total += expf(value - peak);
    above += value > given;
  });
  const float log_total = logf(reduce(total, Sum()));
  const int rank = 1 + reduce(above, Sum());
  if (threadIdx.x == 0) {
    out[0] = {rank, given, (given - peak) - log_total};
    written = 0;
  }
  if (top == 0) return;
  const u64 cut = find_cut(
      histogram, logits, vocab, 8, [](float) { return u64(1); }, [&](u64) { return u64(top); });
  for_each(logits, vocab, [&](float value, int token) {
    if (sort_key(value, token) < cut) return;
    out[1 + atomicAdd(&written, 1u)] = {token, value, (value - peak) - log_total};
  });
}
