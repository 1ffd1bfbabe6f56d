// The shared test cases on a GPU, be it hardware or the model.
#pragma once

#include <cstddef>
#include <vector>

#include "lowprec/cuda/backend.cuh"
#include "lowprec/ops.hpp"

namespace lp = lowprec;

#define CUDA_CALL(call) lp::detail::cuda::check(#call, call)

namespace test {

// It does not wait for the default stream, so work that strays there shows.
inline cudaStream_t stream() {
  static auto* const only = [] {
    cudaStream_t made = nullptr;
    CUDA_CALL(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    // As on the model, so that no test grows with the device.
    lp::detail::backend<lp::gpu>::context_of(lp::gpu(made)).assume_multiprocessors(2);
    return made;
  }();
  return only;
}

class own_stream {
 public:
  own_stream() { CUDA_CALL(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  own_stream(const own_stream&) = delete;
  own_stream& operator=(const own_stream&) = delete;
  ~own_stream() { (void)cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

// For `doctest::skip`, which asks before the program starts. It is 0 without a device.
inline int attribute(cudaDeviceAttr which) noexcept {
  int value = 0;
  (void)cudaDeviceGetAttribute(&value, which, 0);
  return value;
}

inline bool has_fp8_cores() noexcept {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
             attribute(cudaDevAttrComputeCapabilityMinor) >=
         89;
}

// Waits after each primitive, so that a test can read the results as it does on a CPU.
struct executor : lp::gpu {
  executor() : lp::gpu(test::stream()) {}
  explicit executor(const lp::gpu& other) : lp::gpu(other) {}
};

inline executor exec() { return {}; }

// The host's memory, which the device reads over the bus. Managed memory can hang a shared GPU.
template <class T>
struct pinned_allocator {
  using value_type = T;

  pinned_allocator() = default;
  template <class Other>
  pinned_allocator(pinned_allocator<Other> /*other*/) {}

  static T* allocate(std::size_t count) {
    void* memory = nullptr;
    CUDA_CALL(cudaMallocHost(&memory, count * sizeof(T)));
    return static_cast<T*>(memory);
  }
  static void deallocate(T* memory, std::size_t /*count*/) { (void)cudaFreeHost(memory); }
  bool operator==(const pinned_allocator&) const = default;
};

template <class T>
using vector = std::vector<T, pinned_allocator<T>>;

}  // namespace test

#define FORWARD_AND_WAIT(primitive)                                           \
  template <class... Arguments>                                               \
  static void primitive(const lp::gpu& exec, const Arguments&... arguments) { \
    backend<lp::gpu>::primitive(exec, arguments...);                          \
    exec.wait();                                                              \
  }

template <>
struct lowprec::detail::backend<test::executor> : backend<lp::gpu> {
  template <class Matmul>
  using with_matmul = backend;

  FORWARD_AND_WAIT(launch)
  FORWARD_AND_WAIT(gemm)

  template <conv_pass Pass, class... Arguments>
  static void conv2d(const lp::gpu& exec, const Arguments&... arguments) {
    backend<lp::gpu>::conv2d<Pass>(exec, arguments...);
    exec.wait();
  }

  template <class Pass, class Workspace>
  static void attention(const test::executor& exec, const Pass& pass, Workspace& workspace) {
    backend<lp::gpu>::attention(exec, pass, workspace);
    exec.wait();
  }
};

#undef FORWARD_AND_WAIT
