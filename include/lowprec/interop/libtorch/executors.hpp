// Where libtorch would do the work: on its threads, or on its current stream.
#pragma once

#include <ATen/Parallel.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <string_view>

#include "lowprec/cpu/backend.hpp"

// Files that nvcc compiles know more devices, so their functions have other names to the linker.
#if defined(__CUDACC__)
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "lowprec/cuda/backend.cuh"
#define LOWPREC_DETAIL_TORCH_DEVICES cpu_and_cuda
#else
#define LOWPREC_DETAIL_TORCH_DEVICES only_cpu
#endif

namespace lowprec {
namespace libtorch {

/// An executor on libtorch's threads, as many as `torch::get_num_threads()`.
struct threads {
  static int concurrency() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

  template <class Work>
  static void run(int workers, const Work& work) {
    at::parallel_for(0, workers, 1, [&](std::int64_t begin, std::int64_t end) {
      for (auto worker = static_cast<int>(begin); worker < end; ++worker) work(worker);
    });
  }
};

#if defined(__CUDACC__)
/// An executor on libtorch's current stream of its current device.
inline gpu current_stream() { return gpu(c10::cuda::getCurrentCUDAStream().stream()); }
#endif

}  // namespace libtorch

namespace detail::libtorch {

// libtorch's device and stream for an executor. The general case is the CPU.
template <class Exec>
struct place {
  static Exec executor() { return {}; }
  static c10::Device device() { return c10::kCPU; }
  static void check_current(std::string_view /*operation*/, const Exec& /*exec*/,
                            c10::Device /*device*/) {}
};

#if defined(__CUDACC__)
template <>
struct place<gpu> {
  static gpu executor() { return lowprec::libtorch::current_stream(); }
  static c10::Device device() { return {c10::kCUDA, c10::cuda::current_device()}; }

  // On another stream, its work would not wait for the backward pass.
  static void check_current(std::string_view operation, const gpu& exec, c10::Device device) {
    if (exec.stream() != c10::cuda::getCurrentCUDAStream(device.index()).stream())
      fail(operation, "libtorch's current stream is not the one on which the optimizer was made");
  }
};
#endif

inline namespace LOWPREC_DETAIL_TORCH_DEVICES {

inline void check_known(std::string_view operation, std::string_view name, c10::Device device) {
#if defined(__CUDACC__)
  if (device.is_cuda()) return;
#endif
  if (!device.is_cpu()) {
    fail(operation, name, " is on ", device.str(),
         "; use a CPU tensor, or a CUDA one from a file that nvcc compiles");
  }
}

// f(exec), on a known device.
template <class F>
void on_device([[maybe_unused]] c10::Device device, const F& f) {
#if defined(__CUDACC__)
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return f(lowprec::libtorch::current_stream());
  }
#endif
  f(lowprec::libtorch::threads{});
}

}  // namespace LOWPREC_DETAIL_TORCH_DEVICES
}  // namespace detail::libtorch
}  // namespace lowprec
