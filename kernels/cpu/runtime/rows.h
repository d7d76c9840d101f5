// Splits light, row-by-row work over the thread pool.
#pragma once

#include "isa/simd.h"
#include "runtime/thread_pool.h"

namespace tokenmill::TM_PATH {

// Calls body(row, scratch) for each row. A few rows make a single task, which wakes no other
// thread.
template <class Body>
void for_each_row(ThreadPool& pool, int rows, size_t scratch_bytes, Body body) {
  constexpr int kRowsPerTask = 8;
  pool.run(ceil_div(rows, kRowsPerTask), scratch_bytes, [&](int task, std::byte* scratch) {
    const int end = lesser(rows, (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; ++row) body(size_t(row), scratch);
  });
}

}  // namespace tokenmill::TM_PATH
