// The indexer of sparse attention: it scores a row's earlier tokens, and picks the best of them.
//
// Each lane of a vector is one head. A key's score is summed over the heads in one fixed order, and
// depends on no other key or row.
#pragma once

#include "attention/latent_attention.h"

namespace tokenmill::TM_PATH::indexer {

using latent::kMostVectors, latent::kQueries, latent::Lanes;

constexpr int kKeysPerTask = 512;
constexpr int kRowsPerThread = 4;

TM_INLINE uint16_t* find_key(const Indexer& op, int table, int position) {
  const size_t block = op.blocks[table + position / op.block_size];
  return op.cache + block * op.block_stride + size_t(position % op.block_size) * op.token_values();
}

// Calls put(dimension, value) for each dimension of a query or key, whose start is rotated.
template <class Put>
TM_INLINE void rotate_head(const Indexer& op, const float* in, int position, Put put) {
  rotate_pairs(op, in, position, put);
  for (int i = op.rotary_dim; i < op.dim; ++i) put(i, in[i]);
}

inline void write_keys(ThreadPool& pool, const Indexer& op, int rows) {
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    uint16_t* key = find_key(op, op.tables[row], op.positions[row]);
    rotate_head(op, op.keys + row * op.dim, op.positions[row], [&](int i, float value) {
      key[i] = op.format == Format::kF16 ? to_f16(value) : to_bf16(value);
    });
    for (int i = op.dim; i < op.token_values(); ++i) key[i] = 0;
  });
}

// Returns an integer that compares as the score does. NaN counts as +inf, and -0 as +0.
TM_INLINE uint32_t rank_of(float score) {
  const uint32_t bits = std::bit_cast<uint32_t>(score < INFINITY ? score + 0.f : INFINITY);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Heads go in groups of kQueries. A group's `Lanes` are each dimension, and then the weights.
inline size_t query_size(const Indexer& op) {
  return size_t(ceil_div(op.heads, kQueries)) * (op.dim + 1);
}

inline size_t score_scratch_bytes(const Indexer& op) {
  return query_size(op) * sizeof(Lanes) + sizeof(float) * kTileRows * op.token_values();
}

inline void gather_queries(const Indexer& op, size_t row, Lanes* queries) {
  std::memset(queries, 0, query_size(op) * sizeof(Lanes));
  for (int head = 0; head < op.heads; ++head) {
    Lanes* group = queries + size_t(head / kQueries) * (op.dim + 1);
    const size_t query = row * op.heads + head;
    rotate_head(op, op.queries + query * op.dim, op.positions[row],
                [&](int i, float value) { group[i][head % kQueries] = value; });
    group[op.dim][head % kQueries] = op.weights[query];
  }
}

// Adds the weighted ReLU of one group's products with a tile of keys to each key's lanes.
template <int Vectors = kMostVectors>
TM_INLINE void add_group(const Indexer& op, const float* keys, const Lanes* group, int heads,
                         Vec* sums) {
  if constexpr (Vectors > 1) {
    if (heads <= (Vectors - 1) * kLanes) {
      return add_group<Vectors - 1>(op, keys, group, heads, sums);
    }
  }
  Lanes products[kTileRows];
  latent::multiply_tile<Vectors>(products, keys, op.token_values(), 1, group, op.dim);
  for (int key = 0; key < kTileRows; ++key) {
    for (int v = 0; v < Vectors; ++v) {
      const Vec product = products[key].at[v];
      sums[key] = multiply_add(product < 0.f ? Vec{} : product, group[op.dim].at[v], sums[key]);
    }
  }
}

inline void score_keys(const Indexer& op, size_t row, int start, int end, uint32_t* ranks,
                       std::byte* scratch) {
  auto* queries = reinterpret_cast<Lanes*>(scratch);
  auto* keys = reinterpret_cast<float*>(queries + query_size(op));
  gather_queries(op, row, queries);
  const auto cached = [&](int key) { return find_key(op, op.tables[row], lesser(key, end - 1)); };
  for (int first = start; first < end; first += kTileRows) {
    for (int i = 0; i < kTileRows; ++i) {
      read_latent(op, cached(first + i), cached(first + i + kTileRows),
                  keys + i * op.token_values());
    }
    Vec sums[kTileRows] = {};
    const Lanes* group = queries;
    for (int head = 0; head < op.heads; head += kQueries, group += op.dim + 1) {
      add_group(op, keys, group, op.heads - head, sums);
    }
    for (int i = 0; i < lesser(kTileRows, end - first); ++i) {
      ranks[first + i] = rank_of(sum_of(sums[i]));
    }
  }
}

// Radix selection of the `top` highest ranks. Of those that tie at the cut, it takes the earliest.
inline void pick_highest(const uint32_t* ranks, int context, int top, float* picks) {
  uint32_t cut = 0, known = 0;
  int ties = top;  // How many are yet to be taken from those that start as `cut` does.
  for (int shift = 24; shift >= 0; shift -= 8) {
    int counts[256] = {};
    for (int key = 0; key < context; ++key) {
      if ((ranks[key] & known) == cut) ++counts[ranks[key] >> shift & 0xff];
    }
    uint32_t bin = 255;
    for (; counts[bin] < ties; --bin) ties -= counts[bin];
    cut |= bin << shift;
    known |= 0xffu << shift;
  }
  for (int key = 0; key < context; ++key) {
    if (ranks[key] > cut || (ranks[key] == cut && ties-- > 0)) *picks++ = key;
  }
}

// Rows go in rounds, which bounds the memory that their scores take.
inline void pick_keys(ThreadPool& pool, const Indexer& op, int rows) {
  write_keys(pool, op, rows);
  const int round = kRowsPerThread * pool.threads();
  for (int first = 0; first < rows; first += round) {
    const int count = lesser(round, rows - first);
    const auto context = [&](int i) { return op.positions[first + i] + 1; };
    int longest = 0;  // Of the rows that have more keys than they may pick.
    for (int i = 0; i < count; ++i) {
      if (context(i) > op.top) longest = greater(longest, context(i));
    }
    auto* shared = reinterpret_cast<uint32_t*>(pool.shared(sizeof(uint32_t) * count * longest));
    const auto ranks = [&](int i) { return shared + size_t(i) * longest; };
    const int tasks = count * ceil_div(longest, kKeysPerTask);
    pool.run(tasks, score_scratch_bytes(op), [&](int task, std::byte* scratch) {
      const int i = task % count, start = task / count * kKeysPerTask;
      if (context(i) <= op.top || start >= context(i)) return;
      score_keys(op, first + i, start, lesser(start + kKeysPerTask, context(i)), ranks(i), scratch);
    });
    pool.run(count, 0, [&](int i, std::byte*) {
      float* picks = op.picks + size_t(first + i) * op.top;
      if (context(i) > op.top) return pick_highest(ranks(i), context(i), op.top, picks);
      for (int key = 0; key < op.top; ++key) picks[key] = key < context(i) ? key : -1;
    });
  }
}

}  // namespace tokenmill::TM_PATH::indexer
