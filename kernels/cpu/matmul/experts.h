// A mixture of experts. Rows are sorted by expert, and all the experts' matmuls share one parallel
// loop.
//
// A row's position among an expert's rows depends on the batch, but a matmul's bits do not depend
// on that position. A row's results are added in the order in which it chose its experts.
#pragma once

#include "matmul/linear.h"
#include "matmul/routing.h"

namespace tokenmill::TM_PATH {

// A block of one expert's slots.
struct ExpertBlock {
  int expert, first, rows;
};

// A step's choices, sorted by expert, and the memory for their matmuls.
struct SortedChoices {
  SortedChoices(ThreadPool& pool, const Experts& op, int rows) : slots(rows * op.routing.chosen) {
    const int count = op.routing.count;
    for (int expert = 0; expert < count; ++expert) {
      stride = greater(stride, greater(Operands::row_bytes(op.gate_up[expert].weight),
                                       Operands::row_bytes(op.down[expert].weight)));
    }
    const size_t each = stride + (op.width + op.mlp_width) * sizeof(float) + sizeof(Choice) +
                        sizeof(Choice*) + sizeof(ExpertBlock);
    operands = pool.shared(slots * each + kSpareRows * stride + count * sizeof(int));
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
void grouped_linear(ThreadPool& pool, const SortedChoices& sorted, const ExpertMatrix* matrices,
                    const Linear& like, Input input) {
  const Operands operands{sorted.operands, sorted.stride};
  for_each_row(pool, sorted.slots, 0, [&](size_t slot, std::byte*) {
    operands.write(matrices[sorted.by_slot[slot]->expert].weight, slot, input(slot));
  });
  const int panels = count_panels(like);
  pool.run(sorted.block_count * panels, kPanelScratchBytes, [&](int task, std::byte* scratch) {
    const ExpertBlock block = sorted.blocks[task / panels];
    Linear op = like;
    op.weight = matrices[block.expert].weight;
    op.bias = matrices[block.expert].bias;
    op.out += size_t(block.first) * op.outputs;
    const Operands own{operands.start + block.first * operands.stride, operands.stride};
    matmul_block(op, own, task % panels, 0, block.rows, scratch);
  });
}

inline void experts(ThreadPool& pool, const Experts& op, int rows) {
  SortedChoices sorted(pool, op, rows);
  const int chosen = op.routing.chosen;
  for_each_row(pool, rows, routing_scratch_bytes(op.routing), [&](size_t row, std::byte* scratch) {
    choose_experts(op.routing, op.logits + row * op.logits_per_row(), scratch,
                   sorted.choices + row * chosen);
  });
  sorted.place_choices(op.routing.count);

  const Linear widen{.out = sorted.hidden,
                     .outputs = op.mlp_width,
                     .activation = op.activation,
                     .gated = op.gated};
  grouped_linear(pool, sorted, op.gate_up, widen, [&](size_t slot) {
    return op.in + (sorted.by_slot[slot] - sorted.choices) / chosen * op.width;
  });
  grouped_linear(pool, sorted, op.down, {.out = sorted.results, .outputs = op.width},
                 [&](size_t slot) { return sorted.hidden + slot * op.mlp_width; });

  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    const Choice* choices = sorted.choices + row * chosen;
    const Vec gate = 1 / one_plus_exp(splat(-op.logits[(row + 1) * op.logits_per_row() - 1]));
    for (int i = 0; i < op.width; i += kLanes) {
      const int count = op.width - i;
      Vec sum{};
      for (int k = 0; k < chosen; ++k) {
        const float* result = sorted.results + size_t(choices[k].slot) * op.width;
        sum = multiply_add(load_some(result + i, count), splat(choices[k].weight), sum);
      }
      if (op.shared) sum += gate * load_some(op.shared + row * op.width + i, count);
      if (op.residual) sum += load_some(op.residual + row * op.width + i, count);
      store_some(op.out + row * op.width + i, sum, count);
    }
  });
}

}  // namespace tokenmill::TM_PATH
