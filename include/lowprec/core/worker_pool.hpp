// Shares a caller's work with whichever of its workers are free to take it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <new>

#include "lowprec/core/scheduler.hpp"
#include "lowprec/core/worker_account.hpp"

namespace lowprec::detail {

// The caller offers a job to each worker, starts on it at once, and takes back the offers that are
// still open when nothing is left. There is no barrier, so a worker that has no core delays nobody.
//
// A pool has one caller, which is number 0. Its owner brings the threads, which call `serve`.
class worker_pool {
  using nanoseconds = scheduler::nanoseconds;

 public:
  using work_function = void (*)(const void* work, int part);

  // Threads that wait spin for a while before they sleep, unless the pool is passive. Without
  // memory, the pool has no workers.
  worker_pool(int size, bool is_passive) noexcept
      : mailboxes_(new (std::nothrow) mailbox[static_cast<std::size_t>(size)]),
        size_(mailboxes_ ? size : 1),
        is_passive_(is_passive) {}

  int size() const { return size_; }

  // Calls `call(work, part)` once for each part, on the threads whose numbers are below `parts`.
  // A pool that has closed calls nothing, and returns false.
  bool run(int parts, work_function call, const void* work) noexcept {
    // Only this thread makes the state `used`, so it cannot slip between these two.
    if (!change(use_, used, running) && !change(use_, unused, running)) return false;
    job_.call = call, job_.work = work, job_.parts = parts;
    job_.next.store(1, std::memory_order_relaxed);
    job_.awaited_since.store(0, std::memory_order_relaxed);
    callers_core_.store(scheduler::current_core(), std::memory_order_relaxed);
    jobs_.store(jobs_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    const auto threads = static_cast<int>(smaller(parts, size_));
    for (int worker = 1; worker < threads; ++worker) post(worker, offered);
    call(work, 0);
    take_parts();
    // All offers go first, or a late worker could accept while we wait for another.
    for (int worker = 1; worker < threads; ++worker) change(state_of(worker), offered, idle);
    for (int worker = 1; worker < threads; ++worker) await(state_of(worker));
    use_.store(used, std::memory_order_release);
    return true;
  }

  // The life of a worker, from 1 to `size() - 1`. It ends when the pool closes.
  void serve(int worker) noexcept {
    std::atomic<int>& state = state_of(worker);
    worker_account account;
    while (wait_for_offer(state, account)) {
      leave_callers_core();
      // This comes before accepting, because Linux preempts a thread here if its slice is over.
      const nanoseconds cpu_start = scheduler::cpu_time();
      if (!change(state, offered, working)) continue;
      const nanoseconds start = scheduler::now();
      take_parts();
      const nanoseconds rest = settle(account, start, cpu_start);
      if (state.exchange(idle) == awaited) state.notify_one();
      // Offers still arrive, so the worker joins a long job as soon as it has rested.
      if (rest > 0) sleep_unless_closed(rest);
    }
  }

  // Returns when the pool has closed, and closes it if a whole `period` passes without a job.
  void close_when_unused(nanoseconds period) noexcept {
    while (sleep_unless_closed(period)) {
      if (!change(use_, used, unused) && change(use_, unused, closed)) return dismiss_workers();
    }
  }

  // For the caller, between jobs.
  void close() noexcept {
    if (use_.exchange(closed) != closed) dismiss_workers();
  }

 private:
  enum worker_state : int { idle, asleep, offered, working, awaited, dismissed };
  enum pool_state : int { unused, used, running, closed };

  struct alignas(128) mailbox {
    std::atomic<int> state = idle;
  };

  struct alignas(128) job {
    work_function call = nullptr;
    const void* work = nullptr;
    int parts = 0;
    std::atomic<int> next = 0;
    std::atomic<nanoseconds> awaited_since = 0;
  };

  static bool change(std::atomic<int>& state, int from, int to) {
    return state.load() == from && state.compare_exchange_strong(from, to);
  }

  std::atomic<int>& state_of(int worker) const {
    return mailboxes_[static_cast<std::size_t>(worker)].state;
  }

  void post(int worker, worker_state message) const {
    if (state_of(worker).exchange(message) == asleep) state_of(worker).notify_one();
  }

  void take_parts() {
    for (int part = job_.next++; part < job_.parts; part = job_.next++) job_.call(job_.work, part);
  }

  // The caller does not yield as it spins, since that could cost it a time slice.
  void await(std::atomic<int>& state) {
    constexpr nanoseconds longest_spin = 500 * scheduler::microsecond;
    if (state.load() != working) return;
    if (job_.awaited_since.load(std::memory_order_relaxed) == 0)
      job_.awaited_since.store(scheduler::now(), std::memory_order_relaxed);
    const nanoseconds end = job_.awaited_since + (is_passive_ ? 0 : longest_spin);
    while (state.load() == working && scheduler::now() < end) scheduler::pause();
    if (change(state, working, awaited)) state.wait(awaited);
  }

  // Returns false once the worker is dismissed.
  bool wait_for_offer(std::atomic<int>& state, worker_account& account) {
    // Operations often follow each other at once. After that, any other thread may have the core.
    constexpr nanoseconds longest_pause = 10 * scheduler::microsecond;
    constexpr nanoseconds longest_spin = 2 * scheduler::millisecond;
    nanoseconds start = scheduler::now();
    for (;;) {
      if (const int seen = state.load(); seen != idle) return seen != dismissed;
      const nanoseconds waited = scheduler::now() - start;
      if (is_passive_ || waited > longest_spin) {
        if (change(state, idle, asleep)) state.wait(asleep);
        // Short jobs are over before a sleeper wakes, so it must spin to catch the next.
        start = scheduler::now();
      } else if (waited > longest_pause) {
        leave_callers_core();
        yield(account);
      } else {
        scheduler::pause();
      }
    }
  }

  // A worker that queues for a core while whole jobs go by is no help, and it makes the scheduler
  // move other programs onto the caller's core. That costs the caller up to half of the time.
  void yield(worker_account& account) {
    constexpr nanoseconds shortest_absence = scheduler::millisecond;
    const nanoseconds start = scheduler::now();
    const unsigned jobs_before = jobs_.load(std::memory_order_relaxed);
    scheduler::yield();
    const nanoseconds absence = scheduler::now() - start;
    if (absence < shortest_absence || jobs_.load(std::memory_order_relaxed) - jobs_before < 2)
      return;
    if (const nanoseconds rest = account.settle(0, absence / 2, 1); rest > 0)
      sleep_unless_closed(rest);
  }

  void leave_callers_core() const {
    scheduler::leave_core(callers_core_.load(std::memory_order_relaxed));
  }

  // A stall is time in which the caller waited while this worker had no core.
  nanoseconds settle(worker_account& account, nanoseconds start, nanoseconds cpu_start) const {
    constexpr nanoseconds shortest_stall = 200 * scheduler::microsecond;
    const nanoseconds end = scheduler::now();
    const nanoseconds elapsed = end - start;
    const nanoseconds worked =
        elapsed < shortest_stall ? elapsed : scheduler::cpu_time() - cpu_start;
    const nanoseconds since = job_.awaited_since.load(std::memory_order_relaxed);
    const nanoseconds stalled = since == 0 ? 0 : larger(smaller(end - since, elapsed - worked), 0);
    return account.settle(worked, stalled, job_.parts - 1);
  }

  // Returns whether the pool is still open.
  bool sleep_unless_closed(nanoseconds time) {
    std::unique_lock lock(mutex_);
    return !closing_.wait_for(lock, std::chrono::nanoseconds(time), [this] { return is_closed_; });
  }

  void dismiss_workers() {
    for (int worker = 1; worker < size_; ++worker) post(worker, dismissed);
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    closing_.notify_all();
  }

  job job_;
  std::unique_ptr<mailbox[]> mailboxes_;
  int size_;
  bool is_passive_;

  alignas(128) std::atomic<int> callers_core_ = -1;
  std::atomic<unsigned> jobs_ = 0;
  alignas(128) std::atomic<int> use_ = used;
  std::mutex mutex_;
  std::condition_variable closing_;
  bool is_closed_ = false;
};

}  // namespace lowprec::detail
