// A persistent thread pool for short parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenmill {

// Owns the threads and their scratch memory. Each thread starts on its own contiguous share of the
// tasks, which keeps its memory reads sequential, and then steals from the far end of the others'
// shares. A loop ends when its tasks are done, without waiting for every thread, so a descheduled
// thread delays at most one task.
//
// Only one thread at a time may call it. That thread also runs tasks.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  // How many loops have begun. Any thread may ask, to tell a slow step from a stuck one.
  uint64_t progress() const { return loops_; }

  // Calls body(task, scratch) for every task. Scratch is the calling thread's own, 64-byte aligned.
  template <class Body>
  void run(int tasks, size_t scratch_bytes, const Body& body) {
    launch(tasks, scratch_bytes, &body, [](const void* closure, int task, std::byte* scratch) {
      (*static_cast<const Body*>(closure))(task, scratch);
    });
  }

  // Scratch that all threads see, valid until the next call.
  std::byte* shared(size_t bytes);

 private:
  using Call = void (*)(const void*, int, std::byte*);
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // The first task in the low half, the end in the high half.
    std::vector<Line> scratch;
  };

  void launch(int tasks, size_t scratch_bytes, const void* closure, Call call);
  void serve(int thread);
  void work(int thread);
  void stop();

  const int threads_;
  std::unique_ptr<Share[]> shares_;
  std::vector<Line> shared_;
  size_t scratch_bytes_ = 0;
  std::vector<std::thread> helpers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<uint64_t> loops_{0};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace tokenmill
