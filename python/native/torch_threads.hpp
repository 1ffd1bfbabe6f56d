// An executor on PyTorch's own threads. A second pool would compete with them for the cores, and a
// second OpenMP runtime crashes on macOS. The modules link no libtorch, so Python hands them two
// functions of its stable C interface.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>
#include <cstdint>

#include "lowprec/core/error.hpp"
#include "lowprec/core/fork.hpp"

namespace lowprec::python {

class torch_threads {
 public:
  static void bind(nanobind::module_& module) {
    module.def("use_torch_threads", [](std::uintptr_t parallel_for, std::uintptr_t count_threads) {
      parallel_for_ = std::bit_cast<decltype(parallel_for_)>(parallel_for);
      count_threads_ = std::bit_cast<decltype(count_threads_)>(count_threads);
    });
  }

  static int concurrency() {
    std::uint32_t count = 1;
    if (count_threads_ != nullptr && !detail::lost_threads_in_fork) count_threads_(&count);
    return static_cast<int>(count);
  }

  template <class Work>
  static void run(int workers, const Work& work) {
    const auto run_some = [](std::int64_t begin, std::int64_t end, void* erased) {
      for (auto worker = static_cast<int>(begin); worker < end; ++worker)
        (*static_cast<const Work*>(erased))(worker);
    };
    parallel_for_(0, workers, 1, run_some, const_cast<Work*>(&work));
  }

 private:
  static inline std::int32_t (*parallel_for_)(std::int64_t begin, std::int64_t end,
                                              std::int64_t grain,
                                              void (*)(std::int64_t, std::int64_t, void*),
                                              void* work) = nullptr;
  static inline std::int32_t (*count_threads_)(std::uint32_t*) = nullptr;
};

}  // namespace lowprec::python
