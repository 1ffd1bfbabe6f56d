// An executor on the library's pool of workers. `lp::parallel` takes its threads from OpenMP, and a
// second OpenMP runtime beside PyTorch's crashes on macOS, so this one brings plain threads.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "lowprec/core/executor.hpp"
#include "lowprec/core/worker_pool.hpp"

namespace lowprec::python {

// The process's one pool, which starts with the first work that is long enough to share.
class shared_pool {
 public:
  // Its workers then sleep between jobs, and leave the cores to PyTorch's threads and to BLAS's.
  static inline bool is_passive = true;

  // Returns false, and calls nothing, if another thread is using the pool.
  static bool run(int threads, int parts, detail::worker_pool::work_function call,
                  const void* work) {
    shared_pool& own = *instance();
    const std::unique_lock lock(own.in_use_, std::try_to_lock);
    if (!lock) return false;
    if (!own.pool_ || own.pool_->size() != threads) own.restart(threads);
    return own.pool_->run(parts, call, work);
  }

 private:
  // It is never destroyed, because Python's daemon threads may compute while the process exits. The
  // child of a fork has none of the workers, and so starts afresh.
  static shared_pool* instance() {
    static shared_pool* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new shared_pool; });
      return new shared_pool;
    }();
    return current;
  }

  void restart(int threads) {
    if (pool_) pool_->close();
    pool_ = std::make_shared<detail::worker_pool>(threads, is_passive);
    try {
      for (int worker = 1; worker < pool_->size(); ++worker)
        std::thread([pool = pool_, worker] { pool->serve(worker); }).detach();
    } catch (const std::system_error&) {
      // The caller takes the parts of the workers that could not start.
    }
  }

  std::mutex in_use_;
  std::shared_ptr<detail::worker_pool> pool_;
};

struct own_threads {
  static inline std::atomic<int> setting = 1;
  int threads = setting;

  int concurrency() const { return threads; }

  template <class Work>
  void run(int workers, const Work& work) const {
    const auto call = [](const void* erased, int worker) {
      (*static_cast<const Work*>(erased))(worker);
    };
    if (!shared_pool::run(threads, workers, call, &work)) serial::run(workers, work);
  }
};

}  // namespace lowprec::python
