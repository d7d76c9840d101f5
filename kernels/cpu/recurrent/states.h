// Splits a recurrent layer's work over the thread pool, and reads and writes its states.
#pragma once

#include "isa/simd.h"
#include "recurrent/states_args.h"
#include "runtime/thread_pool.h"

namespace tokenmill::TM_PATH {

// Calls body(first row, end row, part, scratch) for each of the parts of each sequence. It uses the
// pool's shared scratch.
template <class Body>
void for_each_sequence(ThreadPool& pool, const States& states, int rows, int parts,
                       size_t scratch_bytes, Body body) {
  int* starts = reinterpret_cast<int*>(pool.shared((rows + 1) * sizeof(int)));
  int count = 0;
  for (int row = 0; row < rows; ++row) {
    if (states.sources[row] != kPreviousRow) starts[count++] = row;
  }
  starts[count] = rows;
  // A thread's share is some parts of every sequence, so a prefill among decodes is spread evenly.
  pool.run(count * parts, scratch_bytes, [&](int task, std::byte* scratch) {
    body(starts[task % count], starts[task % count + 1], task / count, scratch);
  });
}

// Copies the piece that a sequence's first row starts from.
inline void read_state(const States& states, int row, int piece, float* to, size_t count) {
  const float* from = states.source(row, piece);
  from ? std::memcpy(to, from, count * sizeof(float)) : std::memset(to, 0, count * sizeof(float));
}

// Copies `count` floats to the piece, from its float `at` on, in each state that the row writes.
inline void write_states(const States& states, int row, int piece, const float* from, size_t count,
                         size_t at = 0) {
  for (int which = 0; which < kTargets; ++which) {
    float* to = states.target(row, which, piece);
    if (to) std::memcpy(to + at, from, count * sizeof(float));
  }
}

}  // namespace tokenmill::TM_PATH
