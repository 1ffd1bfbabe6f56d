// What a rule over whole tensors tells the optimizer: the arrays that it needs, and its items of
// work.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/error.hpp"
#include "lowprec/core/integer.hpp"

namespace lowprec {

/// A tensor's share of one launch: `items`, which together touch about so many `elements`.
struct tensor_work {
  index_t items;
  index_t elements;
};

/// Hands a `tensor_rule` its arrays for one tensor, in the executor's memory. The pointers may be
/// null, so `lay_out` only stores them.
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

  tensor_memory(const std::string& name, const std::vector<index_t>& shape, index_t size,
                const std::vector<index_t>& splits, void* own, void* shared)
      : name_(name),
        shape_(shape),
        size_(size),
        splits_(splits),
        own_{static_cast<std::byte*>(own)},
        shared_{static_cast<std::byte*>(shared)} {}

  /// Of the tensor.
  const std::string& name() const { return name_; }
  const std::vector<index_t>& shape() const { return shape_; }
  index_t size() const { return size_; }
  /// The rows of each matrix that it joins, as `optimizer::add` was given them, or none.
  const std::vector<index_t>& splits() const { return splits_; }

  /// Floats that start as zeros, and that checkpoints hold as "TENSOR@name".
  float* saved(std::string name, std::vector<index_t> shape, values admitted = values::any) {
    index_t count = 1;
    for (const index_t length : shape) count *= length;
    saved_.push_back({std::move(name), std::move(shape), scratch(count), admitted});
    return saved_.back().data;
  }

  /// One that only carries results from stage to stage within a step.
  template <class T = float>
  T* scratch(index_t count) {
    return own_.take<T>(count);
  }

  /// One that all tensors share, for `after`, which takes them in turn.
  template <class T = float>
  T* workspace(index_t count) {
    return shared_.take<T>(count);
  }

  /// For the optimizer.
  index_t own_bytes() const { return own_.bytes; }
  index_t workspace_bytes() const { return shared_.bytes; }
  const std::vector<saved_array>& saved_arrays() const { return saved_; }

 private:
  struct region {
    std::byte* memory;
    index_t bytes = 0;

    template <class T>
    T* take(index_t count) {
      if (count < 0) detail::fail("tensor_memory", "an array cannot have ", count, " elements");
      constexpr index_t alignment = 16;  // as a GPU's products like it
      const index_t first = detail::round_up(bytes, alignment);
      bytes = first + count * index_t{sizeof(T)};
      return memory == nullptr ? nullptr : static_cast<T*>(static_cast<void*>(memory + first));
    }
  };

  const std::string& name_;
  const std::vector<index_t>& shape_;
  index_t size_;
  const std::vector<index_t>& splits_;
  region own_;
  region shared_;
  std::vector<saved_array> saved_;
};

}  // namespace lowprec
