// Chooses a row's experts, and their weights, from the router's logits. The choices are valid and
// distinct even if the logits are NaN.
#pragma once

#include "matmul/args.h"
#include "rowwise/pointwise.h"

namespace tokenmill::TM_PATH {

struct Choice {
  int expert;
  float weight;
  int slot;  // Its row in the arrays that are sorted by expert.
};

// Takes the largest value that is not taken yet, or the first of several.
inline int take_largest(const float* values, bool* taken, int count) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    if (!taken[i] && (best < 0 || values[i] > values[best])) best = i;
  }
  taken[best] = true;
  return best;
}

inline float softmax_denominator(const float* logits, int count, float peak) {
  Vec sums{};
  for (int i = 0; i < count; i += kLanes) {
    sums += exp2((load_some(logits + i, count - i, -INFINITY) - peak) * kLog2E);
  }
  return sum_of(sums);
}

// With a plain softmax the logits rank the experts, so only the chosen ones need scores.
inline void choose_by_logits(const Routing& op, const float* logits, bool* taken, Choice* choices) {
  std::memset(taken, 0, op.count);
  float total = 0;
  for (int k = 0; k < op.chosen; ++k) {
    const int best = choices[k].expert = take_largest(logits, taken, op.count);
    choices[k].weight = exp2(splat((logits[best] - logits[choices[0].expert]) * kLog2E))[0];
    total += choices[k].weight;
  }
  if (!op.normalized) total = softmax_denominator(logits, op.count, logits[choices[0].expert]);
  for (int k = 0; k < op.chosen; ++k) choices[k].weight /= total;
}

// Writes each expert's score, and the key by which it is ranked.
inline void score_experts(const Routing& op, const float* logits, float* scores, float* keys) {
  float peak = -INFINITY;
  for (int i = 0; !op.sigmoid && i < op.count; i += kLanes) {
    peak = greater(peak, max_of(load_some(logits + i, op.count - i, -INFINITY)));
  }
  const float total = op.sigmoid ? 1 : softmax_denominator(logits, op.count, peak);
  for (int i = 0; i < op.count; i += kLanes) {
    const int left = op.count - i;
    const Vec some = load_some(logits + i, left, -INFINITY);
    const Vec score = op.sigmoid ? 1 / one_plus_exp(-some) : exp2((some - peak) * kLog2E) / total;
    store_some(scores + i, score, left);
    store_some(keys + i, op.bias ? score + load_some(op.bias + i, left) : score, left);
  }
}

// Marks the experts outside the best groups as taken. A group is ranked by its best two keys.
inline void keep_best_groups(const Routing& op, const float* keys, bool* taken) {
  const int size = op.count / op.groups;
  float sums[Routing::kMostGroups];
  bool kept[Routing::kMostGroups] = {};
  for (int group = 0; group < op.groups; ++group) {
    float first = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = greater(second, lesser(first, keys[i]));
      first = greater(first, keys[i]);
    }
    sums[group] = first + second;
  }
  std::memset(taken, 1, op.count);
  for (int k = 0; k < op.chosen_groups; ++k) {
    std::memset(taken + take_largest(sums, kept, op.groups) * size, 0, size);
  }
}

inline size_t routing_scratch_bytes(const Routing& op) {
  return op.count * (2 * sizeof(float) + sizeof(bool));
}

inline void choose_experts(const Routing& op, const float* logits, std::byte* scratch,
                           Choice* choices) {
  float *scores = reinterpret_cast<float*>(scratch), *keys = scores + op.count;
  bool* taken = reinterpret_cast<bool*>(keys + op.count);
  if (op.is_plain_softmax()) return choose_by_logits(op, logits, taken, choices);
  score_experts(op, logits, scores, keys);
  std::memset(taken, 0, op.count);
  if (op.chosen_groups < op.groups) keep_best_groups(op, keys, taken);
  float total = 0;
  for (int k = 0; k < op.chosen; ++k) {
    choices[k].expert = take_largest(keys, taken, op.count);
    total += choices[k].weight = scores[choices[k].expert];
  }
  const float divisor = op.normalized ? total + op.epsilon : 1;
  for (int k = 0; k < op.chosen; ++k) choices[k].weight = choices[k].weight / divisor * op.scale;
  if (!op.expert_scales) return;
  for (int k = 0; k < op.chosen; ++k) choices[k].weight *= op.expert_scales[choices[k].expert];
}

}  // namespace tokenmill::TM_PATH
