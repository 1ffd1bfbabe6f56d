// Shares numbered tasks among an executor's threads.
#pragma once

#include <atomic>
#include <cfenv>
#include <exception>
#include <utility>

#include "lowprec/core/executor.hpp"
#include "lowprec/core/integer.hpp"
#include "lowprec/core/shared_work.hpp"

namespace lowprec::detail::cpu {

// Workers take the next task when they are free, so a core that is held up delays nobody for long.
class task_queue {
 public:
  explicit task_queue(index_t size) : size_(size) {}

  bool take(index_t& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < size_;
  }

  // Keeps the first exception for the caller, and lets no further task start.
  void abandon(const std::exception_ptr& cause) {
    next_.store(size_, std::memory_order_relaxed);
    if (!failed_.exchange(true)) failure_ = cause;
  }

  void finish_worker() { ++finished_workers_; }
  int finished_workers() const { return finished_workers_; }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::atomic<index_t> next_ = 0;
  index_t size_;
  std::atomic<int> finished_workers_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

// An executor with its type erased, so that the code above it is compiled once.
class thread_pool {
 public:
  template <host_executor Exec>
  explicit thread_pool(const Exec& exec)
      : exec_(&exec),
        size_(static_cast<int>(larger(exec.concurrency(), 1))),
        run_([](const void* erased, int workers, const job& work) {
          static_cast<const Exec*>(erased)->run(workers, [&work](int) { work.run_as_worker(); });
        }) {}

  int size() const { return size_; }

  // Calls `worker(queue)` on at most `max_workers` threads. Each call drains the queue.
  template <class Worker>
  void share(index_t tasks, index_t max_workers, const Worker& worker) const {
    task_queue queue(tasks);
    const auto workers = static_cast<int>(smaller(smaller(tasks, max_workers), size_));
    if (workers <= 1) return worker(queue);

    job work{&queue, &worker, [](const void* erased, task_queue& tasks_left) {
               (*static_cast<const Worker*>(erased))(tasks_left);
             }};
    std::fegetenv(&work.callers_mode);
    run_(exec_, workers, work);
    if (const int finished = queue.finished_workers(); finished != workers) {
      fail("executor", "run(", workers,
           ", work) must call work once for each worker and wait for "
           "them all, but it returned after ",
           finished, " calls");
    }
    queue.rethrow_failure();
  }

 private:
  struct job {
    task_queue* queue;
    const void* worker;
    void (*call)(const void*, task_queue&);
    std::fenv_t callers_mode{};

    // Results must not depend on which thread ran a task, so each takes on the caller's rounding
    // and flush-to-zero modes.
    void run_as_worker() const noexcept {
      std::fenv_t own_mode;
      std::fegetenv(&own_mode);
      std::fesetenv(&callers_mode);
      const bool was_in_shared_work = std::exchange(is_in_shared_work, true);
#if defined(__cpp_exceptions)
      try {
        call(worker, *queue);
      } catch (...) {
        queue->abandon(std::current_exception());
      }
#else
      call(worker, *queue);
#endif
      is_in_shared_work = was_in_shared_work;
      std::fesetenv(&own_mode);
      queue->finish_worker();
    }
  };

  const void* exec_;
  int size_;
  void (*run_)(const void*, int, const job&);
};

}  // namespace lowprec::detail::cpu
