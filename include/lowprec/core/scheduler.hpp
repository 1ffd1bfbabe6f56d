// What a pool of threads asks of the operating system's scheduler.
#pragma once

#include <sched.h>

#include <cstdint>
#include <ctime>

namespace lowprec::detail::scheduler {

using nanoseconds = std::int64_t;
inline constexpr nanoseconds microsecond = 1000;
inline constexpr nanoseconds millisecond = 1000 * microsecond;

inline nanoseconds time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return nanoseconds{time.tv_sec} * 1000 * millisecond + time.tv_nsec;
}

inline nanoseconds now() { return time_on(CLOCK_MONOTONIC); }

// How long this thread has had a core.
inline nanoseconds cpu_time() { return time_on(CLOCK_THREAD_CPUTIME_ID); }

// One turn of a loop that spins.
inline void pause() {
#if defined(__x86_64__) || defined(__i386__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void yield() { sched_yield(); }

#if defined(__linux__)

inline int current_core() { return sched_getcpu(); }

// Linux often wakes a thread on the core of its waker, and leaves it there while the other cores
// have work. This moves the thread off `core` if it is there, and keeps its affinity.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || current_core() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  cpu_set_t others = allowed;
  CPU_CLR(static_cast<unsigned>(core), &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

inline int current_core() { return -1; }
inline void leave_core(int /*core*/) {}

#endif

}  // namespace lowprec::detail::scheduler
