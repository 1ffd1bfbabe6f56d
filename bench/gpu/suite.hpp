// The works that gpu_bench can time. Each file enters its own, so any of them links with main.cpp.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

namespace gpu_bench {

// One computation, with its data on the device, and the ways to do it.
struct work {
  virtual ~work() = default;
  virtual void wait() const = 0;

  // By the host's clock, so that the cost of launching counts.
  double mean_ms(const std::function<void()>& call, int calls) const {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    wait();
    const std::chrono::duration<double, std::milli> all = std::chrono::steady_clock::now() - start;
    return all.count() / calls;
  }

  std::map<std::string, std::function<void()>> contenders;
  std::map<std::string, std::int64_t> facts;  // by their units
  std::function<void()> verify = [] {};  // throws if the calls so far did less than they should
};

// Every size is divided by the argument, so that the host model can rehearse the program.
using work_maker = std::function<std::unique_ptr<work>(int shrink)>;

inline std::map<std::string, work_maker>& works() {
  static std::map<std::string, work_maker> all;
  return all;
}

}  // namespace gpu_bench
