// Paged causal attention, with an online softmax over spans of keys at fixed positions.
//
// Every key is read back from the cache, and a query goes through the same arithmetic alone as in a
// tile of others: keys that it may not see add exact zeros. So the keys before a window can be
// skipped for one tile and masked for another.
#pragma once

#include <algorithm>
#include <numeric>

#include "kv_cache.h"
#include "softmax.h"
#include "tile.h"

namespace tokenmill::TM_PATH {

constexpr int kQueriesPerTask = 16 * kTileRows;

// The running state of all the query heads of one KV head, for a run of rows.
struct Queries {
  Queries(std::byte* scratch, size_t count, int dim)
      : totals(reinterpret_cast<Vec*>(scratch)),
        outputs(reinterpret_cast<float*>(totals + count)),
        operands(reinterpret_cast<Operand*>(outputs + count * dim)),
        peaks(reinterpret_cast<float*>(operands + count * dim)),
        positions(reinterpret_cast<int*>(peaks + count)) {}

  static size_t bytes(size_t count, int dim) {
    return count *
           (sizeof(Vec) + dim * (sizeof(float) + sizeof(Operand)) + sizeof(float) + sizeof(int));
  }

  Vec* totals;  // The softmax's denominator, still spread over the lanes.
  float* outputs;
  Operand* operands;
  float* peaks;  // The highest score so far.
  int* positions;
};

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

// Scores are powers of two, not of e.
template <int Rows, bool Prefetch>
TM_INLINE void score_keys(const Attention& op, const Operand* queries, const Span& span, Keys keys,
                          float (&scores)[Rows][kSpan]) {
  constexpr int kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
  const size_t to_values = page_pairs(op);
  for (int key = keys.first; key < keys.end; key += kWidth) {
    const Pair* columns[kVectors];
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      columns[v] = span.pages[(key + v * kLanes) / kPage] + (key + v * kLanes) % kPage;
    }
    Vec sums[Rows][kVectors] = {};
    accumulate(sums, queries, padded_dim(op), columns, kPage, op.head_dim / 2, [&](size_t pair) {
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

TM_INLINE void fetch_keys(const Attention& op, const Span& span, int page) {
  if (page > 0 && span.pages[page] == span.pages[page - 1]) return;
  for (size_t at = 0; at < page_pairs(op); at += kStrip) prefetch(span.pages[page] + at);
}

// Adds the weighted values to the outputs, from dimension `first` on.
template <int Rows, int Vectors = tile_vectors(Rows)>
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
        columns[v] = span.pages[key / kPage] + page_pairs(op) + first + v * kLanes;
      }
      if (next && first == 0) fetch_keys(op, *next, key / kPage);
      const int pairs = ceil_div(lesser(kPage, keys.end - key), 2);
      accumulate(sums, weights + key, kSpan, columns, dim, pairs, [](size_t) {});
    }
    TM_UNROLL for (int r = 0; r < Rows; ++r) {
      TM_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(outputs + r * dim + first + v * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (Vectors > 1) {
    mix_values<Rows, Vectors / 2>(op, weights, carries, span, next, keys, outputs, first);
  }
}

// Pages are scattered, so the hardware cannot guess them. Unless they are `cached`, the values are
// fetched while the keys are scored, and the keys of `next`, if any, while the values are mixed.
template <int Rows>
__attribute__((noinline)) void attend_tile(const Attention& op, const Queries& queries, int first,
                                           const Span& span, bool cached, const Span* next) {
  const auto visible = [&](int row) {
    const int end = queries.positions[first + row] + 1 - span.start;
    return Keys{end - op.window, end};
  };
  Keys keys = visible(0);
  for (int r = 1; r < Rows; ++r) {
    keys = {lesser(keys.first, visible(r).first), greater(keys.end, visible(r).end)};
  }
  keys = {greater(keys.first, 0) / kPanel * kPanel, lesser(kSpan, keys.end)};
  if (keys.first >= keys.end) return;
  const size_t at = size_t(first) * padded_dim(op);
  alignas(64) float scores[Rows][kSpan];
  alignas(64) Operand weights[Rows][kSpan];
  float carries[Rows];
  if (cached) {
    score_keys<Rows, false>(op, queries.operands + at, span, keys, scores);
  } else {
    score_keys<Rows, true>(op, queries.operands + at, span, keys, scores);
  }
  for (int r = 0; r < Rows; ++r) restrict_scores(op, scores[r], visible(r), keys);
  constexpr int kInStep = kLanes == 16 ? Rows : 1;  // Narrower paths lack the registers.
  for (int r = 0; r < Rows; r += kInStep) {
    soften<kInStep>(scores + r, keys, queries.peaks + first + r, queries.totals + first + r,
                    weights + r, carries + r);
  }
  mix_values<Rows>(op, weights[0], carries, span, next, keys, queries.outputs + at);
  for (int page = ceil_div(keys.end, kPage); next && page < kSpan / kPage; ++page)
    fetch_keys(op, *next, page);
}

// Whether two rows find a span's keys in the same pages.
inline bool share_span(const Attention& op, int row, int other, int start) {
  if (op.tables[row] == op.tables[other]) return true;
  const int last = start + kSpan - 1;
  if (lesser(op.positions[row], op.positions[other]) < last) return false;
  const int32_t *ours = op.blocks + op.tables[row], *theirs = op.blocks + op.tables[other];
  const int first = start / op.block_size;
  return std::equal(ours + first, ours + last / op.block_size + 1, theirs + first);
}

// Rows of one sequence, or of several with a common prefix, which is then read once for them all.
struct Run {
  const int* rows;
  int count;
};

inline int first_span(const Attention& op, int position) {
  return greater(position + 1 - op.window, 0) / kSpan * kSpan;
}

// Consecutive rows of a run, which read one span together.
struct Reading {
  Span span;
  int first, end;
};

// Calls body(reading) for all that a run reads, span by span.
template <class Body>
TM_INLINE void for_each_reading(const Attention& op, Run run, int kv_head, Body body) {
  const auto earlier = [&](int row, int other) { return op.positions[row] < op.positions[other]; };
  const auto [earliest, latest] = std::minmax_element(run.rows, run.rows + run.count, earlier);
  for (int start = first_span(op, op.positions[*earliest]); start <= op.positions[*latest];
       start += kSpan) {
    for (int first = 0, end; first < run.count; first = end) {
      for (end = first + 1; end < run.count; ++end) {
        if (!share_span(op, run.rows[end - 1], run.rows[end], start)) break;
      }
      const int furthest = *std::max_element(run.rows + first, run.rows + end, earlier);
      if (op.positions[furthest] >= start)
        body(Reading{{op, furthest, kv_head, start}, first, end});
    }
  }
}

// `after` is what this thread will probably read next.
inline void attend_run(const Attention& op, Run run, int kv_head, const Span& after,
                       std::byte* scratch) {
  const int group = op.heads / op.kv_heads, dim = padded_dim(op), count = run.count * group;
  const Queries queries(scratch, count, dim);
  for (int i = 0; i < run.count; ++i) fetch_heads(op, run.rows[i], kv_head * group, group);
  for (int q = 0; q < count; ++q) {
    const int row = run.rows[q / group];
    float* output = queries.outputs + q * dim;
    rotate(op, row, kv_head * group + q % group, output);
    to_operands(queries.operands + q * dim, output, op.head_dim, dim);
    std::memset(output, 0, dim * sizeof(float));
    queries.totals[q] = Vec{};
    queries.peaks[q] = -1e30f;  // Finite, since a span may lie wholly before a query's window.
    queries.positions[q] = op.positions[row];
  }

  for (int i = 0; i < run.count; ++i) {
    const float* out = op.out + (size_t(run.rows[i]) * op.heads + kv_head * group) * op.head_dim;
    for (int at = 0; at < group * op.head_dim; at += kStrip) prefetch(out + at);
  }

  Reading due{};
  const auto attend_due = [&](const Span& next) {
    const int first = due.first * group, end = due.end * group;
    for_each_tile(first, end, [&]<int Rows>(int query) {
      attend_tile<Rows>(op, queries, query, due.span, query > first,
                        query + Rows == end ? &next : nullptr);
    });
  };
  for_each_reading(op, run, kv_head, [&](const Reading& reading) {
    attend_due(reading.span);
    due = reading;
  });
  attend_due(after);

  for (int q = 0; q < count; ++q) {
    const size_t head = size_t(run.rows[q / group]) * op.heads + kv_head * group + q % group;
    const float share = 1 / sum_of(queries.totals[q]);
    for (int i = 0; i < op.head_dim; i += kLanes) {
      store_some(op.out + head * op.head_dim + i, load(queries.outputs + q * dim + i) * share,
                 op.head_dim - i);
    }
  }
}

// Long runs read less, but each thread should have several. Whole tiles, where that can be.
inline int longest_run(const Attention& op, int rows, int threads) {
  const int group = op.heads / op.kv_heads;
  const int share = int64_t(rows) * op.kv_heads / (4 * threads);
  const int whole = round_up(greater(share, 1), kTileRows / std::gcd(kTileRows, group));
  return std::clamp(kQueriesPerTask / group, 1, whole);
}

inline void attention(Pool& pool, const Attention& op, int rows) {
  write_kv(pool, op, rows);

  auto* runs = reinterpret_cast<Run*>(pool.shared(rows * (sizeof(Run) + sizeof(int))));
  int* order = reinterpret_cast<int*>(runs + rows);
  std::iota(order, order + rows, 0);
  const auto rank = [&](int row) { return std::pair(op.blocks[op.tables[row]], row); };
  std::sort(order, order + rows, [&](int row, int other) { return rank(row) < rank(other); });

  const int longest = longest_run(op, rows, pool.threads());
  int count = 0;
  for (int i = 0; i < rows; ++i) {
    if (i == 0 || runs[count - 1].count == longest || !share_span(op, order[i - 1], order[i], 0)) {
      runs[count++] = {order + i, 0};
    }
    ++runs[count - 1].count;
  }
  // Head by head, so that runs with a common prefix find it in the processor's cache.
  pool.run(op.kv_heads * count, Queries::bytes(longest * (op.heads / op.kv_heads), padded_dim(op)),
           [&](int task, std::byte* scratch) {
             const int row = runs[(task + 1) % count].rows[0];
             const Span after(op, row, (task + 1) / count % op.kv_heads,
                              first_span(op, op.positions[row]));
             attend_run(op, runs[task % count], task / count, after, scratch);
           });
}

}  // namespace tokenmill::TM_PATH
