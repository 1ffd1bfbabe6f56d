// Device memory that outlives its owner while a captured graph may use it. A buffer that grows, as
// for a larger batch, would otherwise free what each replay goes on reading and writing.
#pragma once

#include <cuda_runtime.h>
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "lowprec/cuda/errors.cuh"

namespace lowprec::detail::cuda {

class device_memory {
 public:
  // Never destroyed, because objects with static storage free their memory last.
  static device_memory& instance() {
    static auto* const only = new device_memory;
    return *only;
  }

  void* allocate(std::size_t bytes) {
    free_unused();
    void* memory = nullptr;
    check("cudaMalloc", cudaMalloc(&memory, bytes));
    std::unique_ptr<void, cudaError_t (*)(void*)> unlisted(memory, cudaFree);
    const std::lock_guard lock(mutex_);
    owned_[memory] = {captures_};
    return unlisted.release();
  }

  void deallocate(void* memory) noexcept {
    {
      const std::lock_guard lock(mutex_);
      auto node = owned_.extract(memory);
      node.mapped().at_death = captures_;
      if (is_in_a_graph(node.mapped())) {
        retired_.insert(std::move(node));
        return;
      }
    }
    (void)cudaFree(memory);  // which waits for the device, so no kernel can be using it
    free_unused();
  }

  // Before any work goes on a stream. A graph that is being captured takes a reference to a flag,
  // which CUDA drops once that graph and all its instances are gone.
  void note_capture(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaGraph_t captured = nullptr;
    check("cudaStreamGetCaptureInfo", cudaStreamGetCaptureInfo(stream, &status, &id, &captured));
    if (status != cudaStreamCaptureStatusActive) return;
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = graphs_.try_emplace(id);
    if (!is_new) return;
    graph& own = place->second;
    own.number = ++captures_;
    cudaUserObject_t reference = nullptr;
    check("cudaUserObjectCreate",
          cudaUserObjectCreate(
              &reference, &own, [](void* gone) { static_cast<graph*>(gone)->is_alive = false; }, 1,
              cudaUserObjectNoDestructorSync));
    check("cudaGraphRetainUserObject",
          cudaGraphRetainUserObject(captured, reference, 1, cudaGraphUserObjectMove));
  }

 private:
  struct graph {
    std::uint64_t number = 0;
    std::atomic<bool> is_alive = true;
  };
  // The numbers of captures so far.
  struct life {
    std::uint64_t at_birth;
    std::uint64_t at_death = 0;
  };
  using allocations = std::map<void*, life>;

  bool is_in_a_graph(const life& span) const {
    return std::any_of(graphs_.begin(), graphs_.end(), [&](const auto& each) {
      return each.second.is_alive && each.second.number > span.at_birth &&
             each.second.number <= span.at_death;
    });
  }

  void free_unused() noexcept {
    allocations unused;
    {
      const std::lock_guard lock(mutex_);
      if (std::erase_if(graphs_, [](const auto& each) { return !each.second.is_alive; }) == 0)
        return;
      for (auto each = retired_.begin(); each != retired_.end();) {
        const auto here = each++;
        if (!is_in_a_graph(here->second)) unused.insert(retired_.extract(here));
      }
    }
    for (const auto& [memory, span] : unused) (void)cudaFree(memory);
  }

  std::mutex mutex_;
  std::uint64_t captures_ = 0;
  std::map<std::uint64_t, graph> graphs_;  // by CUDA's id
  allocations owned_;
  allocations retired_;
};

inline void* allocate(std::size_t bytes) { return device_memory::instance().allocate(bytes); }
inline void deallocate(void* memory) { device_memory::instance().deallocate(memory); }

using allocation = std::unique_ptr<void, void (*)(void*)>;

}  // namespace lowprec::detail::cuda
