// The threads of lp::parallel: a pool for each calling thread, whose workers OpenMP provides.
#pragma once

#if defined(_OPENMP)

#include <omp.h>
#include <pthread.h>
#include <strings.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "lowprec/core/config.hpp"
#include "lowprec/core/fork.hpp"
#include "lowprec/core/worker_pool.hpp"

namespace lowprec::detail {

// A parallel region ends in a barrier, so an operation cannot be one. Instead a background thread
// opens a single region, in which the workers serve the pool. Being OpenMP's, they follow
// OMP_PROC_BIND and OMP_STACKSIZE. The runtime also counts them, and so keeps the program's other
// teams, such as libtorch's, from spinning on the cores that they need. The region ends when the
// pool goes unused, so that those teams may spin again.
LOWPREC_DETAIL_ON_DEMAND
class openmp_team {
 public:
  // Calls `call(work, part)` once for each part, on at most `threads` threads.
  [[gnu::noinline]] static void run(int threads, int parts, worker_pool::work_function call,
                                    const void* work) noexcept;

  openmp_team(const openmp_team&) = delete;
  openmp_team& operator=(const openmp_team&) = delete;

 private:
  struct host_arguments {
    worker_pool* pool;
    int callers_place;  // -1 if it is not bound
  };

  openmp_team() = default;

  ~openmp_team() {
    // The threads cannot be joined in a forked child, nor if a functor has called `exit`.
    if (!lost_threads_in_fork && !is_unavailable) stop();
    is_unavailable = true;
  }

  bool share(int threads, int parts, worker_pool::work_function call, const void* work) {
    if (pool_ != nullptr && pool_->size() >= threads && pool_->run(parts, call, work)) return true;
    stop();
    start(threads);
    return pool_ != nullptr && pool_->run(parts, call, work);
  }

  // If the system has no memory or no thread to give, there is no pool.
  LOWPREC_DETAIL_SETUP void start(int threads) {
    const char* const policy = std::getenv("OMP_WAIT_POLICY");  // NOLINT(concurrency-mt-unsafe)
    const bool is_passive = policy != nullptr && strcasecmp(policy, "passive") == 0;
    std::unique_ptr<worker_pool> pool(new (std::nothrow) worker_pool(threads, is_passive));
    for_host_ = {pool.get(), omp_get_place_num()};
    if (pool && pthread_create(&host_, nullptr, host, &for_host_) == 0) pool_ = pool.release();
  }

  LOWPREC_DETAIL_SETUP void stop() {
    if (pool_ == nullptr) return;
    pool_->close();
    pthread_join(host_, nullptr);
    delete pool_;
    pool_ = nullptr;
  }

  // One of the region's threads stands for the caller, and so takes no work. Under OMP_PROC_BIND
  // that is the one on the caller's place, which in LLVM's runtime need not be the first.
  static void* host(void* erased) {
    constexpr scheduler::nanoseconds patience = 1000 * scheduler::millisecond;
    worker_pool& pool = *static_cast<host_arguments*>(erased)->pool;
    const int callers_place = static_cast<host_arguments*>(erased)->callers_place;
    std::atomic<int> idle = 0;
    // The region's barrier orders the same, but ThreadSanitizer cannot see it.
    std::atomic<int> departures = 0;
#pragma omp parallel num_threads(pool.size())
    {
      if (callers_place >= 0) {
        if (omp_get_place_num() == callers_place) idle = omp_get_thread_num();
#pragma omp barrier
      }
      const int number =
          (omp_get_thread_num() + omp_get_num_threads() - idle) % omp_get_num_threads();
      number == 0 ? pool.close_when_unused(patience) : pool.serve(number);
      ++departures;
    }
    (void)departures.load();
    return nullptr;
  }

  // While this thread's team has a job, and after it has gone: destructors may still compute.
  static inline thread_local bool is_unavailable = false;

  worker_pool* pool_ = nullptr;  // owned, unless its threads cannot be joined
  pthread_t host_{};
  host_arguments for_host_{};
};

template <class OnDemand>
void openmp_team<OnDemand>::run(int threads, int parts, worker_pool::work_function call,
                                const void* work) noexcept {
  const bool may_nest = omp_get_active_level() < omp_get_max_active_levels();
  if (threads > 1 && parts > 1 && may_nest && !is_unavailable) {
    thread_local openmp_team own;
    is_unavailable = true;
    const bool is_done = own.share(threads, parts, call, work);
    is_unavailable = false;
    if (is_done) return;
  }
  for (int part = 0; part < parts; ++part) call(work, part);
}

#if defined(LOWPREC_KERNELS)
extern template class openmp_team<>;
#endif

}  // namespace lowprec::detail

#endif
