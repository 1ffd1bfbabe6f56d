// What we keep for a device and for an executor, and how a kernel gets onto a stream.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "lowprec/cuda/device.cuh"
#include "lowprec/cuda/memory.cuh"
#include "lowprec/cuda/scratch.cuh"

namespace lowprec::detail::cuda {

// The one `State` of a CUDA context, made from its device's number. It is never destroyed: objects
// with static storage may use the device last, and after cudaDeviceReset its resources are gone.
template <class State>
State& state_of(int device, unsigned long long context_id) {
  struct table {
    std::mutex mutex;
    std::map<unsigned long long, State> states;
  };
  static auto* const all = new table;
  const std::lock_guard lock(all->mutex);
  return all->states.try_emplace(context_id, device).first->second;
}

inline unsigned long long current_context_id(int device) {
  unsigned long long id = 0;
  check("cuCtxGetId", device::context_id(device, id));
  return id;
}

// What all executors on one device share.
class device_state {
 public:
  explicit device_state(int device)
      : number(device),
        max_shared_bytes(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
        capability(10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                   attribute(cudaDevAttrComputeCapabilityMinor)),
        shares_host_memory(attribute(cudaDevAttrPageableMemoryAccessUsesHostPageTables) != 0),
        multiprocessors_(attribute(cudaDevAttrMultiProcessorCount)) {
    device_memory::instance().forget_retired(device);
  }

  int multiprocessors_for(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    const auto found = assumed_multiprocessors_.find(stream);
    return found != assumed_multiprocessors_.end() ? found->second : multiprocessors_;
  }

  void assume_multiprocessors(cudaStream_t stream, int count) {
    const std::lock_guard lock(mutex_);
    assumed_multiprocessors_[stream] = count;
  }

  // A kernel's limit only rises, so no thread can lower it under another's launch.
  void allow_shared_bytes(const void* kernel, int bytes) {
    constexpr int without_asking = 48 << 10;
    if (bytes <= without_asking) return;
    const std::lock_guard lock(mutex_);
    int& allowed = shared_bytes_[kernel];
    if (bytes <= allowed) return;
    check("cudaFuncSetAttribute",
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    allowed = bytes;
  }

  const int number;
  const int max_shared_bytes;
  const int capability;
  const bool shares_host_memory;
  scratch_pool scratch;
  std::atomic<std::uint64_t> executors = 0;  // counts those made, to number them

 private:
  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check("cudaDeviceGetAttribute", cudaDeviceGetAttribute(&value, which, number));
    return value;
  }

  int multiprocessors_;
  std::mutex mutex_;
  std::map<cudaStream_t, int> assumed_multiprocessors_;
  std::map<const void*, int> shared_bytes_;
};

// A stream of the current device. It owns nothing there, so it is cheap to make, and may outlive
// the stream.
class context {
 public:
  static constexpr std::size_t workspace_alignment = 256;

  explicit context(cudaStream_t stream, int device = current_device())
      : context_id_(current_context_id(device)),
        device_(state_of<device_state>(device, context_id_)),
        stream_(stream),
        number_(++device_.executors),
        multiprocessors_(device_.multiprocessors_for(stream)) {}

  void use_workspace(void* memory, std::size_t bytes) {
    if (bytes > 0 && !can_reach(memory)) fail("gpu", "the workspace is not in the device's memory");
    const bool fits = std::align(workspace_alignment, 0, memory, bytes) != nullptr;
    workspace_ = fits ? memory : nullptr;
    workspace_bytes_ = fits ? bytes : 0;
    has_workspace_ = true;
  }

  int device() const { return device_.number; }
  cudaStream_t stream() const { return stream_; }
  int multiprocessors() const { return multiprocessors_; }
  // For tests, whose small products then take the paths of large ones. It also holds for later
  // executors on this stream.
  void assume_multiprocessors(int count) {
    device_.assume_multiprocessors(stream_, multiprocessors_ = count);
  }
  int max_shared_bytes() const { return device_.max_shared_bytes; }
  bool has_fp8_cores() const { return device_.capability >= 89; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  // What is left of the workspace beside copies of `bytes`, or nothing if they do not fit. Our own
  // memory grows to hold both.
  std::optional<std::size_t> workspace_beside(std::size_t bytes) const {
    if (!has_workspace_) return workspace_bytes_;
    if (bytes > workspace_bytes_) return std::nullopt;
    return workspace_bytes_ - bytes;
  }

  // f(memory), while no other work can be given the same `bytes`.
  template <class F>
  auto with_scratch(std::size_t bytes, const F& f) {
    if (bytes == 0) return f(static_cast<void*>(nullptr));
    if (has_workspace_) {
      const std::lock_guard lock(workspace_mutex_);
      return f(workspace_);
    }
    const std::uint64_t graph = device_memory::instance().note_capture(stream_);
    return device_.scratch.lend({stream_, this_thread_number(), graph, number_}, bytes, f);
  }

  // The `State` that all executors on this device share.
  template <class State>
  State& shared() const {
    return state_of<State>(device(), context_id_);
  }

  void trim_scratch() const noexcept { device_.scratch.trim(); }

  // CUDA is asked each time about the user's memory, which may be freed and its address reused.
  // Host memory that the device would page in is refused, or a mistake would only make a slow run.
  bool can_reach(const void* pointer) const {
    if (device_memory::instance().holds(device(), pointer)) return true;
    const device_scope scope(device());
    cudaPointerAttributes found{};
    check("cudaPointerGetAttributes", cudaPointerGetAttributes(&found, pointer));
    return found.type == cudaMemoryTypeUnregistered ? device_.shares_host_memory
                                                    : found.devicePointer != nullptr;
  }

  template <class Kernel>
  void launch(index_t blocks, int threads, int shared_bytes, Kernel kernel) const {
    if (blocks > std::numeric_limits<int>::max())
      fail("gpu", "this call needs ", blocks,
           " thread blocks, over CUDA's limit; split the arrays");
    const void* entry = device::entry_point<Kernel>();
    device_.allow_shared_bytes(entry, shared_bytes);
    void* arguments[] = {&kernel};
    check("cudaLaunchKernel", cudaLaunchKernel(entry, dim3(static_cast<unsigned>(blocks)),
                                               dim3(static_cast<unsigned>(threads)), arguments,
                                               static_cast<std::size_t>(shared_bytes), stream_));
  }

 private:
  unsigned long long context_id_;
  device_state& device_;
  cudaStream_t stream_;
  std::uint64_t number_;
  int multiprocessors_;

  bool has_workspace_ = false;  // whether the user gave one
  std::mutex workspace_mutex_;
  void* workspace_ = nullptr;
  std::size_t workspace_bytes_ = scratch_pool::usual_bytes;
};

// Surrounds all work that goes on a context's stream.
class working_on : device_scope {
 public:
  explicit working_on(const context& on) : device_scope(on.device()) {
    device_memory::instance().note_capture(on.stream());
  }
};

}  // namespace lowprec::detail::cuda
