// Moves a step's few inputs and results between the host and an executor, without waiting.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lowprec/lowprec.hpp"

namespace examples {

// This is for CPUs, which share the host's memory. on_gpu.cuh has the GPU's.
template <class T, class Exec>
class transfer {
  static_assert(lowprec::host_executor<Exec>, "include common/on_gpu.cuh first");

 public:
  explicit transfer(const Exec& /*exec*/) {}

  // Where the host puts what the next `upload` sends. Wait for the earlier one first.
  std::span<T> stage(std::size_t count) {
    values_.resize(count);
    return values_;
  }

  // Returns the staged values in the executor's memory.
  const T* upload() { return values_.data(); }

  // Starts to fetch one value, which is `downloaded()` after the next wait for the executor.
  void download(const T* source) { values_.assign(1, *source); }
  T downloaded() const { return values_[0]; }

 private:
  std::vector<T> values_;
};

}  // namespace examples
