// Work is shared among XLA's own threads, so that a process never has more threads than cores.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

#include "numbers.h"

// The nth of `count` nearly equal ranges that cover [0, size). The longer ones come first.
struct Part {
  int64_t start, length;
  Part(int64_t size, int64_t count, int64_t n)
      : start(n * (size / count) + std::min(n, size % count)),
        length(size / count + (n < size % count)) {}
};

inline int64_t thread_count(const ffi::ThreadPool& pool) {
  return std::max<int64_t>(pool.num_threads(), 1);
}

// Calls task(0), ..., task(count - 1). The caller takes tasks too, and waits only for those that
// have begun, so it finishes even if every other thread is busy.
inline void for_each(ffi::ThreadPool& pool, int64_t count, std::function<void(int64_t)> task) {
  struct Queue {
    std::function<void(int64_t)> task;
    std::atomic<int64_t> next{0}, done{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };
  auto queue = std::make_shared<Queue>();  // a helper may start after this call has returned
  queue->task = std::move(task);
  auto work = [queue, count] {
    for (int64_t n; (n = queue->next++) < count; ++queue->done) {
      try {
        queue->task(n);
      } catch (...) {
        if (!queue->failed.exchange(true)) queue->error = std::current_exception();
      }
    }
  };
  for (int64_t n = 1; n < std::min(count, thread_count(pool)); ++n)
    pool.Schedule(decltype(work)(work));
  work();
  while (queue->done < count) std::this_thread::yield();
  if (queue->error) std::rethrow_exception(queue->error);
}

// Limits OpenMP to the calling thread, or oneDNN would start threads that spin beside XLA's.
struct OneThread {
  int before = omp_get_max_threads();
  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(before); }
};

// Runs a kernel, and turns what it throws into XLA's error.
inline ffi::Error guarded(const std::function<void()>& kernel) {
  try {
    kernel();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "Out of memory in a native kernel"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}
