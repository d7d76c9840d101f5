// The Cpu class, which runs a kernel at once or records it for replay.
#pragma once

#include <functional>
#include <memory>

#include "bindings/arrays.h"
#include "dispatch.h"
#include "runtime/thread_pool.h"

namespace tokenmill::bindings {

// Takes the number of rows, the only size that changes between replays.
using Kernel = std::function<void(int)>;

struct Recording {
  std::shared_ptr<ThreadPool> pool;
  std::vector<Kernel> kernels;
  int max_rows = INT32_MAX;

  void replay(int rows) const {
    require(rows > 0 && rows <= max_rows, "a replay needs from 1 to as many rows as were recorded");
    nb::gil_scoped_release released;
    for (const Kernel& kernel : kernels) kernel(rows);
  }
};

class Cpu {
 public:
  Cpu(const std::string& isa, int threads) {
    require(threads > 0, "the number of threads must be positive");
    for (const auto& [name, kernels] : runnable_paths()) {
      if (name == isa) path = kernels;
    }
    require(path != nullptr, "this processor does not have that instruction set");
    pool = std::make_shared<ThreadPool>(threads);
  }

  const Path* path_for(Format format) const {
    return needs_float_operands(format) ? with_float_operands(path) : path;
  }

  uint64_t progress() const { return pool->progress(); }

  Recording record(const nb::callable& calls) {
    Recording recording{pool};
    recording_ = &recording;
    const std::shared_ptr<void> restore(nullptr, [this](void*) { recording_ = nullptr; });
    calls();
    return recording;
  }

  template <class Op>
  void submit(int rows, void (*kernel)(ThreadPool&, const Op&, int), const Op& op) {
    submit(rows, [kernel, op, pool = pool.get()](int rows) { kernel(*pool, op, rows); });
  }

  void submit(int rows, Kernel kernel) {
    require(rows > 0, "there are no rows");
    if (recording_) {
      recording_->kernels.push_back(std::move(kernel));
      recording_->max_rows = std::min(recording_->max_rows, rows);
    } else {
      nb::gil_scoped_release released;
      kernel(rows);
    }
  }

  const Path* path = nullptr;
  std::shared_ptr<ThreadPool> pool;

 private:
  Recording* recording_ = nullptr;
};

}  // namespace tokenmill::bindings
