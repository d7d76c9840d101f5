// Queries attending to one span of keys, on the matrix unit.
#pragma once

#include "amx.h"
#include "fetcher.h"
#include "span.h"

namespace tokenmill::TM_PATH {

constexpr int kQueryUnit = kBlockRows;
constexpr int kQueriesPerTask = 12 * kBlockRows;
constexpr int kMostQueries = 2 * kBlockRows;  // That share one pass over a span.
constexpr int kSpanChunks = kSpan / kChunk;

// A span's values, as [strip][chunk].
inline size_t span_scratch_bytes(const Attention& op) {
  return padded_dim(op) / kStrip * kSpanChunks * sizeof(Square);
}

// Fetches a span evenly over some work, four pages side by side for the reason that Fetcher gives.
class PageFetcher {
 public:
  PageFetcher(const Attention& op, const Span& span, int work)
      : pages_(span.pages), page_bytes_(2 * page_pairs(op) * sizeof(Pair)), work_(work) {
    int count = Fetcher::kRuns;
    while (count < kSpan / kPage && span.pages[count] != span.pages[count - 1])
      count += Fetcher::kRuns;
    lines_ = left_ = count / Fetcher::kRuns * page_bytes_ / kLine;
  }

  TM_INLINE void advance() {
    for (credit_ += lines_; credit_ >= work_ && left_ > 0; credit_ -= work_, --left_) {
      TM_UNROLL for (int page = 0; page < Fetcher::kRuns; ++page)
          prefetch(beyond(pages_[page], at_));
      if ((at_ += kLine) == page_bytes_) at_ = 0, pages_ += Fetcher::kRuns;
    }
  }

 private:
  const Pair* const* pages_;
  size_t page_bytes_, at_ = 0;
  int work_, lines_, left_, credit_ = 0;
};

// A square of values has the tokens of two pages, so they are copied together.
TM_INLINE void gather_values(const Attention& op, const Span& span, Keys keys, Square* values,
                             PageFetcher& fetcher) {
  const int strips = padded_dim(op) / kStrip;
  for (int key = keys.first; key < round_up(keys.end, kChunk); key += kPage) {
    const Pair* from = span.pages[key / kPage] + page_pairs(op);
    fetcher.advance();
    for (int strip = 0; strip < strips; ++strip) {
      auto* to = values[strip * kSpanChunks + key / kChunk].words + key % kChunk / 2;
      TM_UNROLL for (int pair = 0; pair < kPage / 2; ++pair) {
        std::memcpy(to[pair], from + (pair * strips + strip) * kStrip, kLine);
      }
    }
  }
}

// Where a head ends within a chunk, the page's values are read as keys, against zeros.
template <int Down>
TM_INLINE void score_keys(const Attention& op, const Operand* queries, const Span& span, Keys keys,
                          float (*scores)[kSpan], PageFetcher& fetcher) {
  using Sums = Block<Down, kStrips / Down>;
  const int depth = query_depth(op);
  for (int key = keys.first; key < keys.end; key += kPanel / Down) {
    Sums::clear();
    for (int at = 0; at < depth; at += kChunk) {
      Sums::add(queries + at, depth * sizeof(Operand),
                [&](int page) { return span.pages[key / kPage + page] + at / 2 * kPage; });
      fetcher.advance();
    }
    Sums::store(scores[0] + key, kSpan);
  }
}

// Up to kMostQueries queries' weights for a span.
struct Weighed {
  alignas(64) Operand weights[kMostQueries][kSpan];
  float carries[kMostQueries];
  float* outputs;
  int rows;
  Keys keys;
};

// Adds the weighted values to the outputs, from strip `first` on. `beside` runs after each chunk.
template <int Down, int Strips = kStrips / Down, class Beside>
TM_INLINE void mix_values(const Attention& op, const Weighed& block, const Square* values,
                          Beside beside, int first = 0) {
  using Sums = Block<Down, Strips>;
  const int dim = padded_dim(op);
  for (; (first + Strips) * kStrip <= dim; first += Strips) {
    Sums::clear();
    for (int key = block.keys.first; key < block.keys.end; key += kChunk) {
      Sums::add(block.weights[0] + key, sizeof block.weights[0],
                [&](int strip) { return values + (first + strip) * kSpanChunks + key / kChunk; });
      beside();
    }
    alignas(64) float mixed[Down * kBlockRows][Strips * kStrip];
    Sums::store(mixed[0], Strips * kStrip);
    for (int r = 0; r < block.rows; ++r) {
      TM_UNROLL for (int i = 0; i < Strips * kStrip; i += kLanes) {
        float* output = block.outputs + r * dim + first * kStrip + i;
        store(output, multiply_add(load(output), splat(block.carries[r]), load(mixed[r] + i)));
      }
    }
  }
  if constexpr (Strips > 1) mix_values<Down, Strips / 2>(op, block, values, beside, first);
}

// Queries from `first` to `end` read `span`, while `next` is fetched. A unit that has idled for a
// few hundred nanoseconds is slow to start, so a block is softened while the last is mixed.
inline void attend_span(const Attention& op, const Queries& queries, int first, int end,
                        const Span& span, const Span& next, std::byte* scratch) {
  const Keys all = queries.reach(op, span, first, end - first);
  if (all.first >= all.end) return;
  const MatrixUnit unit;
  const WithoutDenormals mode;
  const int pages = ceil_div(all.end - all.first, kPage);
  PageFetcher fetcher(
      op, next, pages + ceil_div(end - first, kBlockRows) * pages * ceil_div(op.head_dim, kPanel));
  auto* values = reinterpret_cast<Square*>(scratch);
  gather_values(op, span, all, values, fetcher);

  alignas(64) float scores[kMostQueries][kSpan];
  Weighed blocks[2], *block = blocks, *last = blocks + 1;
  last->rows = 0;
  const auto mix_last = [&](auto beside) TM_INLINED {
    with_rows<2>(ceil_div(last->rows, kBlockRows),
                 [&]<int Down>() TM_INLINED { mix_values<Down>(op, *last, values, beside); });
  };
  for (int query = first; query < end; query += kMostQueries) {
    const int rows = block->rows = lesser(kMostQueries, end - query);
    const Keys keys = block->keys = queries.reach(op, span, query, rows);
    if (keys.first >= keys.end) continue;
    block->outputs = queries.outputs + query * padded_dim(op);
    with_rows<2>(ceil_div(rows, kBlockRows), [&]<int Down>() TM_INLINED {
      score_keys<Down>(op, queries.operands + query * query_depth(op), span, keys, scores, fetcher);
    });
    int r = 0;
    const auto soften_some = [&]() __attribute__((noinline)) {
      with_rows<2>(lesser(2, rows - r), [&]<int Rows>() TM_INLINED {
        for (int i = r; i < r + Rows; ++i) {
          restrict_scores(op, scores[i], queries.visible(op, span, query + i), keys);
        }
        soften<Rows>(scores + r, keys, queries.peaks + query + r, queries.totals + query + r,
                     block->weights + r, block->carries + r);
        r += Rows;
      });
    };
    mix_last([&] { fetcher.advance(), soften_some(); });
    while (r < rows) soften_some();
    std::swap(block, last);
  }
  mix_last([&] { fetcher.advance(); });
}

}  // namespace tokenmill::TM_PATH
