// A mixture of experts. Rows are sorted by expert, and all the experts' matmuls share one parallel
// loop.
//
// A row's position among an expert's rows depends on the batch, but a matmul's bits do not depend
// on that position. A row's results are added in the order in which it chose its experts.
#pragma once

#include "matmul/linear.h"

namespace tokenmill::TM_PATH {

struct Choice {
  int expert;
  float weight;
  int slot;  // Its row in the arrays that are sorted by expert.
};

// A block of one expert's slots.
struct ExpertBlock {
  int expert, first, rows;
};

// Takes the top-k experts one by one. The choices are valid even if the logits are NaN.
inline void choose_experts(const Experts& op, const float* logits, bool* taken, Choice* choices) {
  std::memset(taken, 0, op.count);
  float total = 0;
  for (int k = 0; k < op.chosen; ++k) {
    int best = -1;
    for (int expert = 0; expert < op.count; ++expert) {
      if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    }
    taken[best] = true;
    choices[k].expert = best;
    choices[k].weight = exp2(splat((logits[best] - logits[choices[0].expert]) * kLog2E))[0];
    total += choices[k].weight;
  }
  if (!op.normalized) {
    Vec sums{};
    for (int i = 0; i < op.count; i += kLanes) {
      const Vec some = load_some(logits + i, op.count - i, -INFINITY);
      sums += exp2((some - logits[choices[0].expert]) * kLog2E);
    }
    total = sum_of(sums);
  }
  for (int k = 0; k < op.chosen; ++k) choices[k].weight /= total;
}

// A step's choices, sorted by expert, and the memory for their matmuls.
struct SortedChoices {
  SortedChoices(ThreadPool& pool, const Experts& op, int rows) : slots(rows * op.chosen) {
    for (int expert = 0; expert < op.count; ++expert) {
      stride = greater(stride, greater(Operands::row_bytes(op.gate_up[expert]),
                                       Operands::row_bytes(op.down[expert])));
    }
    const size_t each = stride + (op.width + op.mlp_width) * sizeof(float) + sizeof(Choice) +
                        sizeof(Choice*) + sizeof(ExpertBlock);
    operands = pool.shared(slots * each + kSpareRows * stride + op.count * sizeof(int));
    by_slot = reinterpret_cast<Choice**>(operands + slots * stride);
    hidden = reinterpret_cast<float*>(by_slot + slots);
    results = hidden + size_t(slots) * op.mlp_width;
    choices = reinterpret_cast<Choice*>(results + size_t(slots) * op.width);
    blocks = reinterpret_cast<ExpertBlock*>(choices + slots);
    next_slots = reinterpret_cast<int*>(blocks + slots);
  }

  // A counting sort.
  void place_choices(int experts) {
    std::memset(next_slots, 0, experts * sizeof(int));
    for (int i = 0; i < slots; ++i) ++next_slots[choices[i].expert];
    for (int expert = 0, first = 0; expert < experts; ++expert) {
      int rows = next_slots[expert];
      next_slots[expert] = first;
      for (int left = ceil_div(rows, kRowsPerTask); left > 0; --left) {
        const ExpertBlock block = blocks[block_count++] = {expert, first, ceil_div(rows, left)};
        first += block.rows;
        rows -= block.rows;
      }
    }
    for (int i = 0; i < slots; ++i) {
      choices[i].slot = next_slots[choices[i].expert]++;
      by_slot[choices[i].slot] = choices + i;
    }
  }

  int slots, block_count = 0;
  size_t stride = 0;
  std::byte* operands;
  float *hidden, *results;
  Choice* choices;  // [rows][chosen]
  Choice** by_slot;
  ExpertBlock* blocks;
  int* next_slots;
};

// Multiplies each slot's input by its expert's matrix. `like` supplies the other arguments.
template <class Input>
void grouped_linear(ThreadPool& pool, const SortedChoices& sorted, const Matrix* matrices,
                    const Linear& like, Input input) {
  const Operands operands{sorted.operands, sorted.stride};
  for_each_row(pool, sorted.slots, 0, [&](size_t slot, std::byte*) {
    operands.write(matrices[sorted.by_slot[slot]->expert], slot, input(slot));
  });
  const int panels = count_panels(like);
  pool.run(sorted.block_count * panels, kPanelScratchBytes, [&](int task, std::byte* scratch) {
    const ExpertBlock block = sorted.blocks[task / panels];
    Linear op = like;
    op.weight = matrices[block.expert];
    op.out += size_t(block.first) * op.outputs;
    const Operands own{operands.start + block.first * operands.stride, operands.stride};
    matmul_block(op, own, task % panels, 0, block.rows, scratch);
  });
}

inline void experts(ThreadPool& pool, const Experts& op, int rows) {
  SortedChoices sorted(pool, op, rows);
  for_each_row(pool, rows, op.count, [&](size_t row, std::byte* scratch) {
    choose_experts(op, op.logits + row * op.count, reinterpret_cast<bool*>(scratch),
                   sorted.choices + row * op.chosen);
  });
  sorted.place_choices(op.count);

  const Linear widen{
      .out = sorted.hidden, .outputs = op.mlp_width, .activation = op.activation, .gated = true};
  grouped_linear(pool, sorted, op.gate_up, widen, [&](size_t slot) {
    return op.in + (sorted.by_slot[slot] - sorted.choices) / op.chosen * op.width;
  });
  grouped_linear(pool, sorted, op.down, {.out = sorted.results, .outputs = op.width},
                 [&](size_t slot) { return sorted.hidden + slot * op.mlp_width; });

  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    const Choice* choices = sorted.choices + row * op.chosen;
    for (int i = 0; i < op.width; i += kLanes) {
      const int count = op.width - i;
      Vec sum{};
      for (int k = 0; k < op.chosen; ++k) {
        const float* result = sorted.results + size_t(choices[k].slot) * op.width;
        sum = multiply_add(load_some(result + i, count), splat(choices[k].weight), sum);
      }
      if (op.residual) sum += load_some(op.residual + row * op.width + i, count);
      store_some(op.out + row * op.width + i, sum, count);
    }
  });
}

}  // namespace tokenmill::TM_PATH
