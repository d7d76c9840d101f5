// Queries attending to one span of keys, in vector registers.
#pragma once

#include "span.h"

namespace tokenmill::TM_PATH {

constexpr int kQueryUnit = kTileRows;
constexpr int kQueriesPerTask = 16 * kTileRows;

inline size_t span_scratch_bytes(const Attention&) { return 0; }

template <Format F, int Rows, bool Prefetch>
TM_INLINE void score_keys(const Attention& op, const Operand* queries, const Span& span, Keys keys,
                          float (&scores)[Rows][kSpan]) {
  constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
  const size_t to_values = page_pairs(op);
  for (int key = keys.first; key < keys.end; key += kWidth) {
    const Pair* columns[kVectors];
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = span.pages[(key + v * kLanes) / kPage] + place_in_line(F, key + v * kLanes);
    }
    Vec sums[Rows][kVectors] = {};
    accumulate<F>(sums, queries, padded_dim(op), columns, kPage, op.head_dim / 2, [&](size_t pair) {
      for (int page = 0; Prefetch && page < ceil_div(kWidth, kPage); ++page) {
        prefetch(span.pages[key / kPage + page] + to_values + pair * kPage);
      }
    });
    const float scale = op.scale * kLog2E;  // Not earlier: the sums need every register.
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < kVectors; ++v)
          store(scores[r] + key + v * kLanes, sums[r][v] * scale);
    }
  }
}

// Adds the weighted values to the outputs, from dimension `first` on.
template <Format F, int Rows, int Vectors = tile_vectors(Rows)>
TM_INLINE void mix_values(const Attention& op, const Operand* weights, const float* carries,
                          const Span& span, const Span* next, Keys keys, float* outputs,
                          int first = 0) {
  const int dim = padded_dim(op);
  for (; first + Vectors * kLanes <= dim; first += Vectors * kLanes) {
    Vec sums[Rows][Vectors];
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = load(outputs + r * dim + first + v * kLanes) * carries[r];
      }
    }
    for (int key = keys.first; key < keys.end; key += kPage) {
      const Pair* columns[Vectors];
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        const int own = first + v * kLanes;
        const int at = F == Format::kBf16 ? own : own / kStrip * kStrip + place_in_line(F, own);
        columns[v] = span.pages[key / kPage] + page_pairs(op) + at;
      }
      if (next && first == 0) fetch_page(*next, key / kPage, page_pairs(op));
      const int pairs = ceil_div(lesser(kPage, keys.end - key), 2);
      accumulate<F>(sums, weights + key, kSpan, columns, dim, pairs, [](size_t) {});
    }
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(outputs + r * dim + first + v * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (Vectors > 1) {
    mix_values<F, Rows, Vectors / 2>(op, weights, carries, span, next, keys, outputs, first);
  }
}

// Unless the pages are `cached`, the values are fetched while the keys are scored. The keys of
// `next`, if any, are fetched while the values are mixed.
template <Format F, int Rows>
__attribute__((noinline)) void attend_tile(const Attention& op, const Queries& queries, int first,
                                           const Span& span, bool cached, const Span* next) {
  const Keys keys = queries.reach(op, span, first, Rows);
  if (keys.first >= keys.end) return;
  const size_t at = size_t(first) * padded_dim(op);
  alignas(64) float scores[Rows][kSpan];
  alignas(64) Operand weights[Rows][kSpan];
  float carries[Rows];
  if (cached) {
    score_keys<F, Rows, false>(op, queries.operands + at, span, keys, scores);
  } else {
    score_keys<F, Rows, true>(op, queries.operands + at, span, keys, scores);
  }
  for (int r = 0; r < Rows; ++r) {
    restrict_scores(op, scores[r], queries.visible(op, span, first + r), keys);
  }
  constexpr int kInStep = kLanes == 16 ? Rows : 1;  // Narrower paths lack the registers.
  for (int r = 0; r < Rows; r += kInStep) {
    soften<kInStep>(scores + r, keys, queries.peaks + first + r, queries.totals + first + r,
                    weights + r, carries + r);
  }
  mix_values<F, Rows>(op, weights[0], carries, span, next, keys, queries.outputs + at);
  for (int page = ceil_div(keys.end, kPage); next && page < kSpan / kPage; ++page)
    fetch_page(*next, page, page_pairs(op));
}

// Queries from `first` to `end` read `span`, while `next` is fetched.
inline void attend_span(const Attention& op, const Queries& queries, int first, int end,
                        const Span& span, const Span& next, std::byte*) {
  for_each_tile(first, end, [&]<int Rows>(int query) {
    auto tile = attend_tile<Format::kBf16, Rows>;
    if constexpr (kHasFloatOperands) {
      if (op.format == Format::kF16) tile = attend_tile<Format::kF16, Rows>;
    }
    tile(op, queries, query, span, query > first, query + Rows == end ? &next : nullptr);
  });
}

}  // namespace tokenmill::TM_PATH
