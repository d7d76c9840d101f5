// Attention's online softmax: from the scores of one span of keys to their weights.
#pragma once

#include "pointwise.h"

namespace tokenmill::TM_PATH {

constexpr int kSpan = 256;
constexpr int kWeighed = sizeof(Vec) / sizeof(Operand);  // Keys whose weights fill a vector.

// Counted from the start of a span, which they may reach beyond.
struct Keys {
  int first, end;
};

// Caps a query's scores, and hides those that are not `visible`.
TM_INLINE void restrict_scores(const Attention& op, float* scores, Keys visible, Keys keys) {
  const float cap = op.soft_cap * kLog2E;
  for (int key = keys.first; cap && key < keys.end; key += kLanes) {
    store(scores + key, tanh(load(scores + key) * (1 / cap)) * cap);
  }
  for (int key = keys.first; key < lesser(visible.first, round_up(keys.end, kWeighed));
       key += kLanes) {
    store(scores + key,
          lane_numbers() + key < visible.first ? splat(-INFINITY) : load(scores + key));
  }
  for (int key = greater(visible.end, 0) / kLanes * kLanes; key < round_up(keys.end, kWeighed);
       key += kLanes) {
    store(scores + key, lane_numbers() + key < visible.end ? load(scores + key) : splat(-INFINITY));
  }
}

// 2 ** x for x up to 0, no more precisely than an Operand can hold it.
TM_INLINE Vec to_weight(Vec x) {
#if defined(__AVX512BF16__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec power = splat(0.07706704f);  // A cubic, within one part in 10 ** 4.
  for (float term : {0.22764499f, 0.69511679f, 1.f}) {
    power = multiply_add(power, fraction, splat(term));
  }
  if (kHasMatrixUnit) return _mm512_maskz_scalef_ps(0xffff, power, x);  // Denormals are off there.
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126), _CMP_NLT_UQ), power, x);
#else
  return exp2(x);
#endif
}

// Stores the weights of kWeighed keys, and returns `sum` with them added.
TM_INLINE Vec weigh(Operand* weights, const float* scores, Vec peak, Vec sum) {
#if defined(__AVX512BF16__)
  const Vec low = to_weight(load(scores) - peak), high = to_weight(load(scores + kLanes) - peak);
  const __m512bh rounded = _mm512_cvtne2ps_pbh(high, low);
  std::memcpy(weights, &rounded, sizeof rounded);
  if (kHasMatrixUnit) return sum + (low + high);  // Intel's bf16 dot product is slow.
  return _mm512_dpbf16_ps(sum, rounded, __m512bh(_mm512_set1_epi16(0x3f80)));  // Times one.
#else
  const Vec weight = to_weight(load(scores) - peak);
  store(weights, weight);
  return sum + weight;
#endif
}

// Turns scores into weights, all rows in step so that they hide each other's latency. `carries` get
// the factors that bring what the queries have summed so far to their new peaks.
template <int Rows>
TM_INLINE void soften(const float (*scores)[kSpan], Keys keys, float* peaks, Vec* totals,
                      Operand (*weights)[kSpan], float* carries) {
  Vec highest[Rows], sums[Rows];
  TM_UNROLL for (int r = 0; r < Rows; ++r) highest[r] = splat(peaks[r]);
  for (int key = keys.first; key < keys.end; key += kLanes) {
    TM_UNROLL for (int r = 0; r < Rows; ++r) highest[r] =
        greater(highest[r], load(scores[r] + key));
  }
  TM_UNROLL for (int r = 0; r < Rows; ++r) {
    highest[r] = splat(max_of(highest[r]));
    const Vec carry = to_weight(peaks[r] - highest[r]);
    sums[r] = totals[r] * carry;
    carries[r] = carry[0];
    peaks[r] = highest[r][0];
  }
  for (int key = keys.first; key < keys.end; key += kWeighed) {
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r] = weigh(weights[r] + key, scores[r] + key, highest[r], sums[r]);
    }
  }
  TM_UNROLL for (int r = 0; r < Rows; ++r) totals[r] = sums[r];
}

}  // namespace tokenmill::TM_PATH
