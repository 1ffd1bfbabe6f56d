// What a stream keeps between calls, and how a kernel gets onto it.
#pragma once

#include <cuda_runtime.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/cuda/device.cuh"
#include "lowprec/cuda/memory.cuh"

namespace lowprec::detail::cuda {

struct scratch {
  void* memory;
  std::size_t bytes;
};

struct launch_shape {
  index_t blocks;
  int threads;
  int shared_bytes;
};

// A stream, its device, and the scratch memory for its work.
class context {
 public:
  // NVIDIA's advice for cuBLASLt on Hopper, and more than split sums need.
  static constexpr std::size_t own_workspace_bytes = std::size_t{32} << 20U;
  static constexpr std::size_t workspace_alignment = 256;

  context(int device, cudaStream_t stream)
      : device_(device),
        stream_(stream),
        multiprocessors_(attribute(device, cudaDevAttrMultiProcessorCount)),
        max_shared_bytes_(attribute(device, cudaDevAttrMaxSharedMemoryPerBlockOptin)),
        capability_(10 * attribute(device, cudaDevAttrComputeCapabilityMajor) +
                    attribute(device, cudaDevAttrComputeCapabilityMinor)),
        shares_host_memory_(attribute(device, cudaDevAttrPageableMemoryAccessUsesHostPageTables) !=
                            0) {}

  // Storage for each thread, device and stream, so that `lp::gpu{stream}` is cheap as a temporary
  // and a graph that was captured through one does not lose its workspace.
  static std::shared_ptr<context> of(cudaStream_t stream) {
    thread_local std::map<std::pair<int, cudaStream_t>, std::shared_ptr<context>> known;
    const int device = current_device();
    std::shared_ptr<context>& found = known[{device, stream}];
    if (!found) found = std::make_shared<context>(device, stream);
    return found;
  }

  void use_workspace(void* memory, std::size_t bytes) {
    if (bytes > 0 && !can_reach(memory)) fail("gpu", "the workspace is not in the device's memory");
    const bool fits = std::align(workspace_alignment, 0, memory, bytes) != nullptr;
    workspace_ = fits ? memory : nullptr;
    workspace_bytes_ = fits ? bytes : 0;
  }

  int device() const { return device_; }
  cudaStream_t stream() const { return stream_; }
  int multiprocessors() const { return multiprocessors_; }
  // For tests, whose small products then take the paths of large ones.
  void assume_multiprocessors(int count) { multiprocessors_ = count; }
  int max_shared_bytes() const { return max_shared_bytes_; }
  bool has_fp8_cores() const { return capability_ >= 89; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  std::string device_name() const {
    cudaDeviceProp properties{};
    check("cudaGetDeviceProperties", cudaGetDeviceProperties(&properties, device_));
    return properties.name;
  }

  // f(workspace), while no other thread can put work for the same memory on the stream.
  template <class F>
  auto with_workspace(const F& f) {
    const std::lock_guard lock(mutex_);
    if (workspace_ == nullptr && workspace_bytes_ > 0) {
      workspace_ = allocate_own(workspace_bytes_);
    }
    return f(workspace_);
  }

  // f(staging, workspace) with `bytes` more, or false if the user's workspace cannot spare them.
  template <class F>
  bool with_staging(std::size_t bytes, const F& f) {
    return with_workspace([&](void* workspace) {
      auto* const first = static_cast<std::byte*>(workspace);
      if (owned_.empty())
        return bytes <= workspace_bytes_ &&
               f(first, scratch{first + bytes, workspace_bytes_ - bytes});
      if (bytes > staging_.bytes)
        staging_ = {allocate_own(std::bit_ceil(bytes)), std::bit_ceil(bytes)};
      return f(static_cast<std::byte*>(staging_.memory), scratch{workspace, workspace_bytes_});
    });
  }

  // A library's handle, which only `with_workspace` may use.
  std::shared_ptr<void>& library_handle() { return library_handle_; }

  // Paging the host's ordinary memory in on demand would hide a mistake behind a slow run.
  bool can_reach(const void* pointer) const {
    const device_scope scope(device_);
    cudaPointerAttributes found{};
    check("cudaPointerGetAttributes", cudaPointerGetAttributes(&found, pointer));
    return found.type == cudaMemoryTypeUnregistered ? shares_host_memory_
                                                    : found.devicePointer != nullptr;
  }

  bool is_capturing() const {
    const device_scope scope(device_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check("cudaStreamIsCapturing", cudaStreamIsCapturing(stream_, &status));
    return status != cudaStreamCaptureStatusNone;
  }

  void wait() const {
    const device_scope scope(device_);
    check("cudaStreamSynchronize", cudaStreamSynchronize(stream_));
  }

  template <class Kernel>
  void launch(const launch_shape& shape, Kernel kernel) const {
    if (shape.blocks > std::numeric_limits<int>::max()) {
      fail("gpu", "the work needs ", shape.blocks, " blocks, more than a launch can have");
    }
    const void* entry = device::entry_point<Kernel>();
    constexpr int shared_bytes_without_asking = 48 << 10;
    if (shape.shared_bytes > shared_bytes_without_asking) {
      check("cudaFuncSetAttribute",
            cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shape.shared_bytes));
    }
    void* arguments[] = {&kernel};
    check("cudaLaunchKernel",
          cudaLaunchKernel(entry, dim3(static_cast<unsigned>(shape.blocks)),
                           dim3(static_cast<unsigned>(shape.threads)), arguments,
                           static_cast<std::size_t>(shape.shared_bytes), stream_));
  }

 private:
  static int attribute(int device, cudaDeviceAttr which) {
    int value = 0;
    check("cudaDeviceGetAttribute", cudaDeviceGetAttribute(&value, which, device));
    return value;
  }

  void* allocate_own(std::size_t bytes) {
    allocation memory(allocate(bytes), deallocate);
    return owned_.emplace_back(std::move(memory)).get();
  }

  int device_;
  cudaStream_t stream_;
  int multiprocessors_;
  int max_shared_bytes_;
  int capability_;
  bool shares_host_memory_;

  std::mutex mutex_;
  void* workspace_ = nullptr;
  std::size_t workspace_bytes_ = own_workspace_bytes;
  scratch staging_{};
  std::vector<allocation> owned_;
  std::shared_ptr<void> library_handle_;
};

// Surrounds all work that goes on a context's stream.
class working_on : device_scope {
 public:
  explicit working_on(const context& on) : device_scope(on.device()) {
    device_memory::instance().note_capture(on.stream());
  }
};

}  // namespace lowprec::detail::cuda
