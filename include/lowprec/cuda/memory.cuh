// Device memory that outlives its owner while a captured graph may use it. A buffer that grows, as
// for a larger batch, would otherwise free what each replay goes on reading and writing.
#pragma once

#include <cuda_runtime.h>
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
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

  // On `device`, which is the current one.
  void* allocate(int device, std::size_t bytes) {
    free_unused();
    void* memory = nullptr;
    check("cudaMalloc", cudaMalloc(&memory, bytes));
    std::unique_ptr<void, cudaError_t (*)(void*)> unlisted(memory, cudaFree);
    const std::lock_guard lock(mutex_);
    owned_[memory] = {device, bytes, captures_};
    return unlisted.release();
  }

  // Returns whether it was freed at once.
  bool deallocate(void* memory) noexcept {
    {
      const std::lock_guard lock(mutex_);
      auto node = owned_.extract(memory);
      node.mapped().at_death = captures_;
      if (is_in_a_graph(node.mapped())) {
        retired_.insert(std::move(node));
        return false;
      }
    }
    (void)cudaFree(memory);  // which waits for the device, so no kernel can be using it
    free_unused();
    return true;
  }

  // A new context may follow a reset, which freed this memory and may have reused its addresses.
  void forget_retired(int device) {
    const std::lock_guard lock(mutex_);
    std::erase_if(retired_, [=](const auto& each) { return each.second.device == device; });
  }

  // Whether it points into an allocation of ours. Only we free those, so the answer stays true.
  bool holds(int device, const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto next = owned_.upper_bound(pointer);
    if (next == owned_.begin()) return false;
    const auto& [first, found] = *std::prev(next);
    return found.device == device &&
           reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(first) <
               found.bytes;
  }

  // Call it before any work goes on a stream. If the stream is capturing a graph, CUDA is asked to
  // tell us when that graph and all its instances are gone. Returns the graph's number, or 0.
  std::uint64_t note_capture(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaGraph_t captured = nullptr;
    check("cudaStreamGetCaptureInfo", cudaStreamGetCaptureInfo(stream, &status, &id, &captured));
    if (status != cudaStreamCaptureStatusActive) return 0;
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = graphs_.try_emplace(id);
    graph& own = place->second;
    if (!is_new) return own.number;
    own.number = ++captures_;
    cudaUserObject_t reference = nullptr;
    check("cudaUserObjectCreate",
          cudaUserObjectCreate(
              &reference, &own, [](void* gone) { static_cast<graph*>(gone)->is_alive = false; }, 1,
              cudaUserObjectNoDestructorSync));
    check("cudaGraphRetainUserObject",
          cudaGraphRetainUserObject(captured, reference, 1, cudaGraphUserObjectMove));
    return own.number;
  }

  bool is_alive(std::uint64_t graph_number) {
    const std::lock_guard lock(mutex_);
    return is_in_a_graph({.at_birth = graph_number - 1, .at_death = graph_number});
  }

 private:
  struct graph {
    std::uint64_t number = 0;
    std::atomic<bool> is_alive = true;
  };
  struct life {
    int device = 0;
    std::size_t bytes = 0;
    // How many captures had begun when it was allocated, and when its owner let it go.
    std::uint64_t at_birth = 0;
    std::uint64_t at_death = 0;
  };
  using allocations = std::map<void*, life, std::less<>>;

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
  allocations retired_;  // their owners are gone, but a graph may still use them
};

}  // namespace lowprec::detail::cuda
