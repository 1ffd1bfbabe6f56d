// The executor lp::gpu, and its primitives.
#pragma once

#include <bit>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "lowprec/core/executor.hpp"
#include "lowprec/core/view.hpp"
#include "lowprec/cuda/attention/driver.cuh"
#include "lowprec/cuda/launch.cuh"
#include "lowprec/cuda/product/operations.cuh"
#include "lowprec/ops/attention/tiles.hpp"

#if defined(LOWPREC_CUBLASLT)
#include "lowprec/cuda/fp8_gemm.cuh"
#endif

namespace lowprec {

// The two forms have different names to the linker, so files built with and without cuBLASLt mix.
#if defined(LOWPREC_CUBLASLT)
inline namespace with_cublaslt {
#else
inline namespace without_cublaslt {
#endif

/// A CUDA stream of the device that is current when it is made. Operations are put on it, whichever
/// device is current then, and return without waiting.
/// It is cheap to make and to copy. With no driver or no device, making one throws `lp::error`.
class gpu {
 public:
  /// The default stream.
  gpu() : gpu(nullptr) {}

  /// Products borrow scratch memory that the device's streams share.
  explicit gpu(cudaStream_t stream) : context_(std::make_shared<detail::cuda::context>(stream)) {}

  /// With the user's scratch memory, of any size. Nothing else may use it while this has work.
  template <class T>
  gpu(cudaStream_t stream, const array_view<T, 1>& workspace) : gpu(stream) {
    detail::check_contiguous("gpu", "the workspace", workspace);
    context_->use_workspace(workspace.data(),
                            static_cast<std::size_t>(workspace.size()) * sizeof(T));
  }

  cudaStream_t stream() const { return context_->stream(); }

  /// The device's name, such as "NVIDIA H200".
  std::string name() const {
    cudaDeviceProp found{};
    detail::cuda::check("cudaGetDeviceProperties",
                        cudaGetDeviceProperties(&found, context_->device()));
    return found.name;
  }

  /// Returns when all work on the stream has finished.
  void wait() const {
    const detail::cuda::device_scope scope(context_->device());
    detail::cuda::check("cudaStreamSynchronize", cudaStreamSynchronize(stream()));
  }

 private:
  friend struct detail::backend<gpu>;
  std::shared_ptr<detail::cuda::context> context_;
};

}  // inline namespace

template <>
struct detail::backend<gpu> {
  static constexpr bool is_host_memory = false;

  // On tensor cores, quantising to integers would take longer than it saves.
  template <class Matmul>
  using with_matmul = backend;

  using small_gemm_plan = bool;  // only a CPU has plans to keep

  static std::string_view arithmetic() { return "CUDA"; }

  static cuda::context& context_of(const gpu& exec) { return *exec.context_; }

  static bool can_reach(const gpu& exec, const void* pointer) {
    return exec.context_->can_reach(pointer);
  }

  static bool is_capturing(const gpu& exec) {
    const cuda::device_scope scope(exec.context_->device());
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cuda::check("cudaStreamIsCapturing", cudaStreamIsCapturing(exec.stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  static void* allocate(const gpu& exec, std::size_t bytes) {
    const cuda::device_scope scope(exec.context_->device());
    const auto undo = [&](void* unused) { deallocate(exec, unused); };
    std::unique_ptr<void, decltype(undo)> memory(
        cuda::device_memory::instance().allocate(exec.context_->device(), bytes), undo);
    cuda::check("cudaMemsetAsync", cudaMemsetAsync(memory.get(), 0, bytes, exec.stream()));
    return memory.release();
  }

  // Freeing waits for the device, so that is the moment to give back spare scratch memory too.
  static void deallocate(const gpu& exec, void* memory) {
    if (cuda::device_memory::instance().deallocate(memory)) exec.context_->trim_scratch();
  }

  static void copy(const gpu& exec, void* target, const void* source, std::size_t bytes) {
    if (bytes == 0) return;
    const cuda::device_scope scope(exec.context_->device());
    cuda::check("cudaMemcpyAsync",
                cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, exec.stream()));
    exec.wait();
  }

  template <class Kernel>
  static void launch(const gpu& exec, index_t items, index_t item_size, const Kernel& kernel) {
    const cuda::working_on scope(*exec.context_);
    cuda::launch(*exec.context_, items, item_size, kernel);
  }

  // f(memory), for the work that it puts on the stream. What a user's workspace cannot hold is
  // allocated for this call.
  template <class Exec, class F>
  static void with_scratch(const Exec& exec, std::size_t bytes, const F& f) {
    const cuda::working_on scope(context_of(exec));
    if (context_of(exec).workspace_beside(bytes)) return context_of(exec).with_scratch(bytes, f);
    buffer<std::byte, Exec> memory(bytes, exec);
    f(static_cast<void*>(memory.data()));
  }

  // Keys are below `limit`. A template, so that only its users compile CUB's kernels.
  template <class Key, class Scratch>
  static void sort(const gpu& exec, const Key* keys, Key* sorted, index_t count, Key limit,
                   Scratch& scratch) {
    const cuda::working_on scope(*exec.context_);
    std::size_t bytes = 0;
    const auto run = [&](void* memory) {
      cuda::check("cub::DeviceRadixSort::SortKeys",
                  cuda::device::sort_keys(memory, bytes, keys, sorted, count,
                                          static_cast<int>(std::bit_width(limit)), exec.stream()));
    };
    run(nullptr);  // which only asks for the size
    run(scratch.shaped({static_cast<index_t>(bytes)}).data());
  }

  template <class... Arguments>
  static void gemm(const gpu& exec, const Arguments&... arguments) {
    const cuda::working_on scope(*exec.context_);
#if defined(LOWPREC_CUBLASLT)
    if constexpr (requires { cuda::cublaslt::try_gemm(*exec.context_, arguments...); }) {
      if (cuda::cublaslt::try_gemm(*exec.context_, arguments...)) return;
    }
#endif
    cuda::gemm(*exec.context_, arguments...);
  }

  template <conv_pass Pass>
  static void conv2d(const gpu& exec, const conv_geometry& geometry, const auto& a, const auto& b,
                     const auto& c, const auto& stage, bool /*w_in_panels*/) {
    const cuda::working_on scope(*exec.context_);
    cuda::conv2d<Pass>(*exec.context_, geometry, a, b, c, stage);
  }

  template <class Exec, template <class> class Pass, class T>
  static void attention(const Exec& exec, const Pass<T>& pass, buffer<std::byte, Exec>& workspace) {
    const cuda::working_on scope(context_of(exec));
    if (!cuda::attention::try_fused(context_of(exec), pass, workspace))
      attention_tiles<T, Exec>::run(exec, pass, workspace);
  }
};

}  // namespace lowprec
