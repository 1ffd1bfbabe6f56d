// Ends the program with the status that CTest reports as "skipped".
#include <cstdio>
#include <cstdlib>

#include "lowprec/cuda/runtime.cuh"

namespace {

[[maybe_unused]] const int found_device = []() noexcept {
  try {
    return lowprec::detail::cuda::current_device();
  } catch (const lowprec::error& failure) {
    (void)std::fprintf(stderr, "skipped: %s\n", failure.what());
    std::_Exit(77);
  }
}();

}  // namespace
