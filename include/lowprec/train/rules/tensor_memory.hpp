// What a rule over whole tensors tells the optimizer: the arrays that it needs, and its items of
// work.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/error.hpp"

namespace lowprec {

/// A tensor's share of one launch: `items`, which together touch about so many `elements`.
struct tensor_work {
  index_t items;
  index_t elements;
};

/// Hands a `tensor_rule` its arrays for one tensor. They are floats in the executor's memory, and
/// start as zeros. The pointers may be null, so `lay_out` only stores them.
class tensor_memory {
 public:
  /// What a load accepts in a saved array.
  enum class values { any, non_negative };

  struct saved_array {
    std::string name;
    std::vector<index_t> shape;
    float* data;
    values admitted;
  };

  tensor_memory(const std::vector<index_t>& shape, index_t size, float* memory)
      : shape_(shape), size_(size), memory_(memory) {}

  /// Of the tensor.
  const std::vector<index_t>& shape() const { return shape_; }
  index_t size() const { return size_; }

  /// An array that checkpoints hold, as "TENSOR@name".
  float* saved(std::string name, std::vector<index_t> shape, values admitted = values::any) {
    index_t count = 1;
    for (const index_t length : shape) count *= length;
    saved_.push_back({std::move(name), std::move(shape), scratch(count), admitted});
    return saved_.back().data;
  }

  /// One that only carries results from stage to stage within a step.
  float* scratch(index_t count) {
    if (count < 0) detail::fail("tensor_memory", "an array cannot have ", count, " elements");
    floats_ += count;
    return memory_ == nullptr ? nullptr : memory_ + (floats_ - count);
  }

  /// For the optimizer.
  index_t floats() const { return floats_; }
  const std::vector<saved_array>& saved_arrays() const { return saved_; }

 private:
  const std::vector<index_t>& shape_;
  index_t size_;
  float* memory_;
  index_t floats_ = 0;
  std::vector<saved_array> saved_;
};

}  // namespace lowprec
