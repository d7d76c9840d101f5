// The two sides of attention: a span of keys, and the queries that read it.
#pragma once

#include "kv_cache.h"
#include "softmax.h"

namespace tokenmill::TM_PATH {

struct Span {
  Span() = default;
  Span(const Attention& op, int row, int kv_head, int start) : start(start) {
    for (int position = start; auto& page : pages) {
      page = find_page(op, row, lesser(position, op.positions[row]), kv_head);
      position += kPage;
    }
  }

  int start;
  const Pair* pages[kSpan / kPage];  // Past the sequence's end, its last page repeats.
};

// Pages are scattered, so the hardware cannot guess them.
TM_INLINE void fetch_page(const Span& span, int page, size_t pairs) {
  if (page > 0 && span.pages[page] == span.pages[page - 1]) return;
  for (size_t at = 0; at < pairs; at += kStrip) prefetch(span.pages[page] + at);
}

TM_INLINE int query_depth(const Attention& op) { return round_up(op.head_dim, kChunk); }

// The running state of all the query heads of one KV head, for a run of rows.
struct Queries {
  Queries(const Attention& op, std::byte* scratch, size_t count)
      : totals(reinterpret_cast<Vec*>(scratch)),
        outputs(reinterpret_cast<float*>(totals + count)),
        operands(reinterpret_cast<Operand*>(outputs + count * padded_dim(op))),
        peaks(reinterpret_cast<float*>(operands + (count + kSpareRows) * query_depth(op))),
        positions(reinterpret_cast<int*>(peaks + count)) {}

  static size_t bytes(const Attention& op, size_t count) {
    return count * (sizeof(Vec) + (padded_dim(op) + 1) * sizeof(float) + sizeof(int)) +
           (count + kSpareRows) * query_depth(op) * sizeof(Operand);
  }

  TM_INLINE Keys visible(const Attention& op, const Span& span, int query) const {
    const int end = positions[query] + 1 - span.start;
    return {end - op.window, end};
  }

  // The keys of a span that any of these queries sees, from the start of a panel. It may be empty.
  TM_INLINE Keys reach(const Attention& op, const Span& span, int first, int count) const {
    Keys keys = visible(op, span, first);
    for (int query = first + 1; query < first + count; ++query) {
      const Keys own = visible(op, span, query);
      keys = {lesser(keys.first, own.first), greater(keys.end, own.end)};
    }
    return {greater(keys.first, 0) / kPanel * kPanel, lesser(kSpan, keys.end)};
  }

  Vec* totals;  // The softmax's denominator, still spread over the lanes.
  float* outputs;
  Operand* operands;  // Already scaled for the matrix unit, which stores scores as they are.
  float* peaks;       // The highest score so far. Scores are exponents of two, not of e.
  int* positions;
};

}  // namespace tokenmill::TM_PATH
