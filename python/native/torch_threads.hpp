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
      torch_parallel_for = std::bit_cast<decltype(torch_parallel_for)>(parallel_for);
      torch_get_num_threads = std::bit_cast<decltype(torch_get_num_threads)>(count_threads);
    });
  }

  static int concurrency() {
    std::uint32_t count = 1;
    if (torch_get_num_threads != nullptr && !detail::lost_threads_in_fork)
      torch_get_num_threads(&count);
    return static_cast<int>(count);
  }

  template <class Work>
  static void run(int workers, const Work& work) {
    const auto run_some = [](std::int64_t begin, std::int64_t end, void* erased) {
      for (auto worker = static_cast<int>(begin); worker < end; ++worker)
        (*static_cast<const Work*>(erased))(worker);
    };
    torch_parallel_for(0, workers, 1, run_some, const_cast<Work*>(&work));
  }

 private:
  static inline std::int32_t (*torch_parallel_for)(std::int64_t begin, std::int64_t end,
                                                   std::int64_t grain,
                                                   void (*)(std::int64_t, std::int64_t, void*),
                                                   void* work) = nullptr;
  static inline std::int32_t (*torch_get_num_threads)(std::uint32_t*) = nullptr;
};

}  // namespace lowprec::python
