#pragma once

#include <atomic>
#include <cfenv>
#include <thread>
#include <vector>

namespace test {

// A user's executor, which starts its workers last first and in the default floating-point mode.
struct fresh_threads {
  int size;
  int concurrency() const { return size; }

  template <class Work>
  void run(int workers, const Work& work) const {
    std::vector<std::jthread> threads;
    while (workers-- > 0) {
      threads.emplace_back([&work, workers] {
        std::fesetround(FE_TONEAREST);
        work(workers);
      });
    }
  }
};

// Calls `f` on all of an executor's threads at once.
template <class Exec, class F>
void on_every_thread(const Exec& exec, const F& f) {
  const int threads = exec.concurrency();
  std::atomic<int> arrivals = 0;
  exec.run(threads, [&](int /*worker*/) {
    for (++arrivals; arrivals < threads;) std::this_thread::yield();
    f();
  });
}

}  // namespace test
