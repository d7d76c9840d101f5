// LoRA for a linear layer, inside the two parallel loops that the layer runs anyway.
//
// The shrink step (`down`) runs beside the conversion of the inputs, and gathers rows by slot so
// that they share one pass over the weights. The expand step (`up`) runs row by row in the
// epilogue. Both sum in one order, over the adapter's own rank, so a row's bits depend on neither
// the other rows nor its slot. Rows with no adapter are untouched.
#pragma once

#include "matmul/args.h"
#include "matmul/tile_float.h"

namespace tokenmill::TM_PATH {

// Up to a tile of rows that have the same slot.
struct SlotRows {
  int slot, count;
  int rows[kTileRows];
};

// Returns the number of groups. `open` has room for an index for each slot.
inline int gather_by_slot(const Lora& lora, int rows, SlotRows* groups, int* open) {
  for (int slot = 0; slot < lora.slots; ++slot) open[slot] = -1;
  int count = 0;
  for (int row = 0; row < rows; ++row) {
    const int slot = lora.row_slots[row];
    if (slot < 0) continue;
    if (open[slot] < 0 || groups[open[slot]].count == kTileRows) {
      groups[open[slot] = count++] = {slot};
    }
    SlotRows& group = groups[open[slot]];
    group.rows[group.count++] = row;
  }
  return count;
}

TM_INLINE Operand* shrunk_row(const Lora& lora, size_t row, int part) {
  return static_cast<Operand*>(lora.shrunk) + (row * lora.count + part) * lora.max_rank;
}

// The stride is in operands. The padding keeps rows whose size is a power of two out of one cache
// set.
inline size_t gathered_stride(int inputs) { return round_up(inputs, kStrip) + 2 * kStrip; }

inline void shrink(const Linear& op, int index, const SlotRows& group, std::byte* scratch) {
  constexpr int kVectors = kStrip / kLanes, kPairsAhead = 32;
  const Lora::Part& part = op.lora->parts[index];
  const int rank = part.ranks[group.slot], pairs = ceil_div(op.inputs, 2);
  if (rank == 0) return;
  const size_t stride = gathered_stride(op.inputs);
  Operand* left = reinterpret_cast<Operand*>(scratch);
  for (int r = 0; r < group.count; ++r) {
    to_operands(left + r * stride, op.in + size_t(group.rows[r]) * op.inputs, op.inputs,
                round_up(op.inputs, kStrip));
  }
  with_rows(group.count, [&]<int Rows>() {
    for (int first = 0; first < rank; first += kStrip) {
      const Pair* strip = part.down + group.slot * part.down_words + size_t(first) * pairs;
      const Pair* columns[kVectors];
      TM_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = strip + v * kLanes;
      Vec sums[Rows][kVectors] = {};
      accumulate(sums, left, stride, columns, kStrip, pairs,
                 [&](size_t pair) { prefetch(byte_offset(strip, (pair + kPairsAhead) * kLine)); });
      TM_UNROLL for (int r = 0; r < Rows; ++r) {
        Operand* to = shrunk_row(*op.lora, group.rows[r], index) + first;
        TM_UNROLL for (int v = 0; v < kVectors; ++v) store_operands(to + v * kLanes, sums[r][v]);
      }
    }
  });
}

// Calls body(part, strips, pairs) for each piece of `up` that a slot has in a panel.
template <class Body>
TM_INLINE void for_each_piece(const Linear& op, int slot, int panel, Body body) {
  const size_t width = op.gated ? kPanel / 2 : kPanel;
  for (int index = 0; index < op.lora->count; ++index) {
    const Lora::Part& part = op.lora->parts[index];
    const int pairs = ceil_div(part.ranks[slot], 2), own = panel - part.first_panel;
    if (pairs > 0 && own >= 0 && own < part.panels) {
      body(index, part.up + slot * part.up_words + own * width * pairs, pairs);
    }
  }
}

// The pieces are too small and scattered for the hardware prefetcher. Those for a tile's rows
// arrive while the tile is multiplied.
inline void prefetch_pieces(const Linear& op, int panel, int row, int rows) {
  const int32_t* slots = op.lora->row_slots;
  for (int r = row; r < row + rows; ++r) {
    if (slots[r] < 0 || (r > row && slots[r] == slots[r - 1])) continue;
    for_each_piece(op, slots[r], panel, [&](int, const Pair* strips, int pairs) {
      const int words = pairs * (op.gated ? kPanel / 2 : kPanel);
      for (int word = 0; word < words; word += kStrip) prefetch(strips + word);
    });
  }
}

// Adds to every `Step`th strip of a panel's sums.
template <int Step>
TM_INLINE void add_lora_matmul(float* sums, const Operand* left, const Pair* strips, int pairs) {
  constexpr int kVectors = kPanel / Step / kLanes;
  const Pair* columns[kVectors];
  TM_UNROLL for (int v = 0; v < kVectors; ++v) {
    columns[v] = strips + v * kLanes / kStrip * kStrip * pairs + v * kLanes % kStrip;
  }
  Vec added[1][kVectors] = {};
  accumulate(added, left, 0, columns, kStrip, pairs, [](size_t) {});
  TM_UNROLL for (int v = 0; v < kVectors; ++v) {
    float* to = sums + v * kLanes / kStrip * kStrip * Step + v * kLanes % kStrip;
    store(to, load(to) + added[0][v]);
  }
}

inline void expand(const Linear& op, float* sums, size_t row, int panel) {
  const int slot = op.lora->row_slots[row];
  if (slot < 0) return;
  for_each_piece(op, slot, panel, [&](int part, const Pair* strips, int pairs) {
    const Operand* left = shrunk_row(*op.lora, row, part);
    if (op.gated) return add_lora_matmul<2>(sums + part * kStrip, left, strips, pairs);
    add_lora_matmul<1>(sums, left, strips, pairs);
  });
}

}  // namespace tokenmill::TM_PATH
