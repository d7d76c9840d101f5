// Attention to one KV tile, with vector instructions.
#pragma once

#include "attention/kv_tile.h"

namespace tokenmill::TM_PATH {

constexpr int kQueryUnit = kTileRows;
constexpr int kQueriesPerTask = 16 * kTileRows;

inline size_t kv_tile_scratch_bytes(const Attention&) { return 0; }

template <Format F, int Rows, bool PrefetchValues>
TM_INLINE void score_keys(const Attention& op, const Operand* queries, const KvTile& kv_tile,
                          KeyRange keys, float (&scores)[Rows][kKvTile]) {
  constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
  // What is prefetched is as long as the keys, and ends where the values do.
  const size_t to_values = value_pairs(op);
  for (int key = keys.first; key < keys.end; key += kWidth) {
    const Pair* columns[kVectors];
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] =
          kv_tile.subblocks[(key + v * kLanes) / kSubblock] + offset_in_line(F, key + v * kLanes);
    }
    Vec sums[Rows][kVectors] = {};
    accumulate<F>(
        sums, queries, padded_dim(op), columns, kSubblock, op.head_dim / 2, [&](size_t pair) {
          for (int subblock = 0; PrefetchValues && subblock < ceil_div(kWidth, kSubblock);
               ++subblock) {
            prefetch(kv_tile.subblocks[key / kSubblock + subblock] + to_values + pair * kSubblock);
          }
        });
    const float scale = op.scale * kLog2E;  // Computed late, because the sums need every register.
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < kVectors; ++v)
          store(scores[r] + key + v * kLanes, sums[r][v] * scale);
    }
  }
}

// Adds the weighted values to the outputs, from dimension `first` on.
template <Format F, int Rows, int Vectors = tile_vectors(Rows)>
TM_INLINE void accumulate_values(const Attention& op, const Operand* weights, const float* rescales,
                                 const KvTile& kv_tile, const KvTile* next, KeyRange keys,
                                 float* outputs, int first = 0) {
  const int dim = padded_value_dim(op);
  for (; first + Vectors * kLanes <= dim; first += Vectors * kLanes) {
    Vec sums[Rows][Vectors];
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = load(outputs + r * dim + first + v * kLanes) * rescales[r];
      }
    }
    for (int key = keys.first; key < keys.end; key += kSubblock) {
      const Pair* columns[Vectors];
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        const int own = first + v * kLanes;
        const int at = F == Format::kBf16 ? own : own / kStrip * kStrip + offset_in_line(F, own);
        columns[v] = kv_tile.subblocks[key / kSubblock] + key_pairs(op) + at;
      }
      if (next && first == 0) prefetch_subblock(*next, key / kSubblock, key_pairs(op));
      const int pairs = ceil_div(lesser(kSubblock, keys.end - key), 2);
      accumulate<F>(sums, weights + key, kKvTile, columns, dim, pairs, [](size_t) {});
    }
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(outputs + r * dim + first + v * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (Vectors > 1) {
    accumulate_values<F, Rows, Vectors / 2>(op, weights, rescales, kv_tile, next, keys, outputs,
                                            first);
  }
}

// Unless the subblocks are already `cached`, the values are prefetched while the keys are scored.
// The keys of `next`, if any, are prefetched while the values are accumulated.
template <Format F, int Rows>
__attribute__((noinline)) void attend_query_tile(const Attention& op, const Queries& queries,
                                                 int first, const KvTile& kv_tile, bool cached,
                                                 const KvTile* next) {
  const KeyRange keys = queries.visible_to_any(op, kv_tile, first, Rows);
  if (keys.first >= keys.end) return;
  const size_t at = size_t(first) * padded_dim(op);
  alignas(64) float scores[Rows][kKvTile];
  alignas(64) Operand weights[Rows][kKvTile];
  float rescales[Rows];
  if (cached) {
    score_keys<F, Rows, false>(op, queries.operands + at, kv_tile, keys, scores);
  } else {
    score_keys<F, Rows, true>(op, queries.operands + at, kv_tile, keys, scores);
  }
  for (int r = 0; r < Rows; ++r) {
    cap_and_mask(op, scores[r], queries.visible(op, kv_tile, first + r), keys);
  }
  constexpr int kInterleaved =
      kVectorRegisters >= 32 ? Rows : 1;  // Interleaving rows takes many registers.
  for (int r = 0; r < Rows; r += kInterleaved) {
    online_softmax<kInterleaved>(scores + r, keys, queries.maxima + first + r,
                                 queries.totals + first + r, weights + r, rescales + r);
  }
  accumulate_values<F, Rows>(op, weights[0], rescales, kv_tile, next, keys,
                             queries.outputs + size_t(first) * padded_value_dim(op));
  for (int subblock = ceil_div(keys.end, kSubblock); next && subblock < kKvTile / kSubblock;
       ++subblock)
    prefetch_subblock(*next, subblock, key_pairs(op));
}

// The queries from `first` to `end` attend to `kv_tile`, while `next` is prefetched.
inline void attend_kv_tile(const Attention& op, const Queries& queries, int first, int end,
                           const KvTile& kv_tile, const KvTile& next, std::byte*) {
  for_each_tile(first, end, [&]<int Rows>(int query) {
    auto tile = attend_query_tile<Format::kBf16, Rows>;
    if constexpr (kHasFloatOperands) {
      if (op.format == Format::kF16) tile = attend_query_tile<Format::kF16, Rows>;
    }
    tile(op, queries, query, kv_tile, query > first, query + Rows == end ? &next : nullptr);
  });
}

}  // namespace tokenmill::TM_PATH
