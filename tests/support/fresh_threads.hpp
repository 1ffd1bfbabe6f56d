#pragma once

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

}  // namespace test
