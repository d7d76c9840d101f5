// Paged causal attention, with an online softmax over spans of keys at fixed positions.
//
// Every key is read back from the cache, and a query goes through the same arithmetic alone as in a
// tile of others: keys that it may not see add exact zeros. So the keys before a window can be
// skipped for one tile and masked for another.
#pragma once

#include <algorithm>
#include <numeric>

#if defined(TM_AMX)
#include "amx_span.h"
#else
#include "vector_span.h"
#endif

namespace tokenmill::TM_PATH {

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
  const Queries queries(op, scratch + span_scratch_bytes(op), count);
  for (int i = 0; i < run.count; ++i) fetch_heads(op, run.rows[i], kv_head * group, group);
  for (int q = 0; q < count; ++q) {
    const int row = run.rows[q / group];
    float* output = queries.outputs + q * dim;
    rotate(op, row, kv_head * group + q % group, output);
    to_operands(queries.operands + q * query_depth(op), output, op.head_dim, query_depth(op),
                kHasMatrixUnit ? op.scale * kLog2E : 1);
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
    if (due.end > 0)
      attend_span(op, queries, due.first * group, due.end * group, due.span, next, scratch);
  };
  for_each_reading(op, run, kv_head, [&](const Reading& reading) {
    attend_due(reading.span);
    due = reading;
  });
  attend_due(after);

  for (int q = 0; q < count; ++q) {
    const size_t head = size_t(run.rows[q / group]) * op.heads + kv_head * group + q % group;
    const float share = 1 / sum_of(queries.totals[q]);
    // Hidden keys may have changed the sign of a zero, so adding zero clears it.
    for (int i = 0; i < op.head_dim; i += kLanes) {
      store_some(op.out + head * op.head_dim + i, load(queries.outputs + q * dim + i) * share + 0.f,
                 op.head_dim - i);
    }
  }
}

// Long runs read less, but each thread should have several. Whole tiles, where that can be.
inline int longest_run(const Attention& op, int rows, int threads) {
  const int group = op.heads / op.kv_heads;
  const int share = int64_t(rows) * op.kv_heads / (4 * threads);
  const int whole = round_up(greater(share, 1), kQueryUnit / std::gcd(kQueryUnit, group));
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
  pool.run(op.kv_heads * count,
           span_scratch_bytes(op) + Queries::bytes(op, longest * (op.heads / op.kv_heads)),
           [&](int task, std::byte* scratch) {
             const int row = runs[(task + 1) % count].rows[0];
             const Span after(op, row, (task + 1) / count % op.kv_heads,
                              first_span(op, op.positions[row]));
             attend_run(op, runs[task % count], task / count, after, scratch);
           });
}

}  // namespace tokenmill::TM_PATH
