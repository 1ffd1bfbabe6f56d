// The same training on a GPU. Only the executor and the copies to it differ.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <limits>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "common/example.hpp"
#include "common/transfer.hpp"
#include "lowprec/cuda.cuh"

namespace examples {

inline void check_cuda(const char* call, cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

// A copy with pinned memory does not wait, and a captured graph repeats it with what is there then.
template <class T>
class transfer<T, lp::gpu> {
 public:
  explicit transfer(const lp::gpu& exec) : on_device_(0, exec) {}

  std::span<T> stage(std::size_t count) {
    // A count always gets the same memory, so a graph still finds it after a larger batch.
    const std::size_t capacity = std::bit_ceil(count);
    if (!pinned_.contains(capacity)) {
      void* memory = nullptr;
      check_cuda("cudaMallocHost", cudaMallocHost(&memory, capacity * sizeof(T)));
      pinned_.emplace(capacity, pinned(memory, cudaFreeHost));
    }
    return staged_ = {static_cast<T*>(pinned_.at(capacity).get()), count};
  }

  const T* upload() {
    T* const target = on_device_.shaped({std::ssize(staged_)}).data();
    copy(target, staged_.data());
    return target;
  }

  void download(const T* source) { copy(stage(1).data(), source); }
  T downloaded() const { return staged_[0]; }

 private:
  using pinned = std::unique_ptr<void, cudaError_t (*)(void*)>;

  void copy(T* target, const T* source) {
    check_cuda("cudaMemcpyAsync",
               cudaMemcpyAsync(target, source, staged_.size_bytes(), cudaMemcpyDefault,
                               on_device_.executor().stream()));
  }

  std::map<std::size_t, pinned> pinned_;  // by capacity
  std::span<T> staged_;
  lp::buffer<T, lp::gpu> on_device_;
};

struct gpu_device {
  static constexpr const char* name = "gpu";

  static lp::gpu executor(const settings& /*chosen*/, const ranks& team) {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) == cudaSuccess && devices > 1)
      cudaSetDevice(team.rank() % devices);
    return {};
  }

  // What so many ranks can take together, if each needs the same. We ask CUDA, because only it
  // knows which devices CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER leave, and in which order.
  static std::size_t free_bytes(int rank_count) {
    const lp::gpu first;  // which explains a missing driver or device
    int devices = 0;
    check_cuda("cudaGetDeviceCount", cudaGetDeviceCount(&devices));
    std::size_t of_a_rank = std::numeric_limits<std::size_t>::max();
    for (int device = std::min(devices, rank_count) - 1; device >= 0; --device) {
      std::size_t free = 0;
      std::size_t total = 0;
      check_cuda("cudaSetDevice", cudaSetDevice(device));
      check_cuda("cudaMemGetInfo", cudaMemGetInfo(&free, &total));
      const int sharing = (rank_count - device + devices - 1) / devices;
      of_a_rank = std::min(of_a_rank, free / static_cast<std::size_t>(sharing));
    }
    return of_a_rank * static_cast<std::size_t>(rank_count);
  }

  static std::string hardware(const lp::gpu& gpu) { return gpu.name(); }
};

}  // namespace examples
