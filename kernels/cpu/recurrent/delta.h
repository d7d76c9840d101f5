// The gated delta rule, row by row, so that a prefill and a decode do the same arithmetic.
//
// The columns of a head's matrix do not depend on each other. So a strip of them stays in the L1
// cache while a block of rows goes by, and each row makes one pass over it: that pass updates the
// strip, applies the row's query, and applies the next row's key.
#pragma once

#include "isa/prefetch.h"
#include "recurrent/delta_args.h"
#include "recurrent/states.h"
#include "rowwise/norm.h"

namespace tokenmill::TM_PATH {

// One head of one sequence.
class DeltaHead {
 public:
  static constexpr int kBlockRows = 16;

  static size_t scratch_bytes(const DeltaRule& op) {
    return sizeof(float) * op.key_dim * (round_up(op.value_dim, kDeltaStrip) + 2 * kBlockRows);
  }

  TM_INLINE DeltaHead(const DeltaRule& op, int head, int first_row, std::byte* scratch)
      : op_(op),
        columns_(op.columns[head]),
        head_(head),
        floats_(size_t(op.key_dim) * round_up(op.value_dim, kDeltaStrip)),
        spare_(reinterpret_cast<float*>(scratch)),
        matrix_(op.states.source(first_row, head)) {
    if (!matrix_) matrix_ = static_cast<float*>(std::memset(spare_, 0, floats_ * sizeof(float)));
  }

  // Runs the sequence's next rows, which are at most kBlockRows.
  void advance(int first, int count) {
    float* vectors = spare_ + floats_;
    for (int i = 0; i < count; ++i) prepare(rows_[i], first + i, vectors + 2 * i * op_.key_dim);
    for (int column = 0; column < op_.value_dim; column += kWidth) advance_strip(column, count);
    matrix_ = rows_[count - 1].matrix;
    for (int i = 0; i < count; ++i) finish(rows_[i]);
  }

 private:
  // How many of a strip's columns go through the registers at once.
  static constexpr int kVectors = kIsa == Isa::kAvx512 ? 2 : 4, kWidth = kVectors * kLanes;
  static_assert(kDeltaStrip % kWidth == 0);

  struct Row {
    const float *in, *query, *key;
    float *out, *matrix, *copy;  // `matrix` receives the state after the row, as does any `copy`.
    float decay, beta;
  };

  // Copies `from`, scaled to the length `length`.
  TM_INLINE void normalize(float* to, const float* from, float length) const {
    const int dim = op_.key_dim;
    Vec squares{};
    for (int i = 0; i < dim; i += kLanes) {
      const Vec value = load_some(from + i, dim - i);
      squares = multiply_add(value, value, squares);
    }
    const float scale = length / sqrtf(sum_of(squares) + 1e-6f);
    for (int i = 0; i < dim; i += kLanes) {
      store_some(to + i, load_some(from + i, dim - i) * scale, dim - i);
    }
  }

  TM_INLINE void prepare(Row& own, size_t row, float* vectors) const {
    own.in = op_.in + row * op_.width;
    own.out = op_.out + (row * op_.heads + head_) * op_.value_dim;
    own.query = vectors, own.key = vectors + op_.key_dim;
    normalize(vectors, own.in + columns_.query, 1 / sqrtf(op_.key_dim));
    normalize(vectors + op_.key_dim, own.in + columns_.key, 1);

    const float* ba = op_.ba + row * 2 * op_.heads;
    const float time = ba[columns_.a] + op_.time_biases[head_];
    const float exponent = -op_.rates[head_] * (time > 20 ? time : log1pf(expf(time)));
    own.decay = exponent < -60 ? 0 : expf(exponent);  // Denormal products would be slow.
    own.beta = 1 / (1 + expf(-ba[columns_.b]));

    static_assert(kTargets == 2);
    float *first = op_.states.target(row, 0, head_), *second = op_.states.target(row, 1, head_);
    own.matrix = first ? first : second ? second : spare_;
    own.copy = second == own.matrix ? nullptr : second;
  }

  TM_INLINE void advance_strip(int column, int count) const {
    const size_t at = size_t(column - column % kDeltaStrip) * op_.key_dim + column % kDeltaStrip;
    const float* from = matrix_ + at;
    Vec recalled[kVectors] = {};
    for (int i = 0; i < op_.key_dim; ++i) {
      const Vec key = splat(rows_[0].key[i]);
      TM_UNROLL for (int v = 0; v < kVectors; ++v) {
        fuse_into(recalled[v], load(from + i * kDeltaStrip + v * kLanes), key);
      }
    }
    for (int i = 0; i < count; ++i) {
      const Row& row = rows_[i];
      if (i + 1 < count) {
        update<true>(row, from, at, column, recalled, rows_[i + 1].key);
      } else {
        update<false>(row, from, at, column, recalled, nullptr);
      }
      from = row.matrix + at;
      for (int k = 0; row.copy && k < op_.key_dim; ++k) {
        std::memcpy(row.copy + at + k * kDeltaStrip, from + k * kDeltaStrip, sizeof recalled);
      }
    }
  }

  // `recalled` is key @ matrix: for this row on entry, and for the next one on return.
  template <bool kHasNext>
  TM_INLINE void update(const Row& row, const float* from, size_t at, int column,
                        Vec (&recalled)[kVectors], const float* next_keys) const {
    const int dim = op_.key_dim, left = op_.value_dim - column;
    const Vec decay = splat(row.decay);
    Vec change[kVectors], result[kVectors] = {}, next[kVectors] = {};
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec value = load_some(row.in + columns_.value + column + v * kLanes, left - v * kLanes);
      change[v] = (value - decay * recalled[v]) * row.beta;
    }
    const float *keys = row.key, *queries = row.query;
    const void* next_strip = byte_offset(matrix_ + at, sizeof(float) * dim * kDeltaStrip);
    float* to = row.matrix + at;
    for (int i = 0; i < dim; ++i) {
      const Vec key = splat(keys[i]), query = splat(queries[i]);
      const Vec next_key = kHasNext ? splat(next_keys[i]) : Vec{};
      TM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int own = i * kDeltaStrip + v * kLanes;
        const Vec cell = multiply_add(load(from + own), decay, key * change[v]);
        store(to + own, cell);
        fuse_into(result[v], cell, query);
        if (kHasNext) fuse_into(next[v], cell, next_key);
        // A decode waits for memory, since it uses each strip once.
        if (!kHasNext && v * sizeof(Vec) % kLine == 0) {
          prefetch(byte_offset(next_strip, sizeof(float) * own));
        }
      }
    }
    TM_UNROLL for (int v = 0; v < kVectors; ++v) {
      store_some(row.out + column + v * kLanes, result[v], left - v * kLanes);
      recalled[v] = next[v];
    }
  }

  TM_INLINE void finish(const Row& row) const {
    const int dim = op_.value_dim;
    divide_by_rms(row.out, row.out, op_.gains, dim, op_.epsilon);
    for (int i = 0; i < dim; i += kLanes) {
      const Vec gate = load_some(row.in + columns_.gate + i, dim - i);
      store_some(row.out + i, load_some(row.out + i, dim - i) * gate, dim - i);
    }
  }

  const DeltaRule& op_;
  const DeltaColumns columns_;
  const int head_;
  const size_t floats_;
  float* const spare_;   // For the matrix after a row that writes no state.
  const float* matrix_;  // After the rows so far.
  Row rows_[kBlockRows];
};

inline void delta_rule(ThreadPool& pool, const DeltaRule& op, int rows) {
  const auto run = [&](int first, int end, int head, std::byte* scratch) {
    DeltaHead own(op, head, first, scratch);
    for (int row = first; row < end; row += DeltaHead::kBlockRows) {
      own.advance(row, lesser(end - row, DeltaHead::kBlockRows));
    }
  };
  for_each_sequence(pool, op.states, rows, op.heads, DeltaHead::scratch_bytes(op), run);
}

}  // namespace tokenmill::TM_PATH
