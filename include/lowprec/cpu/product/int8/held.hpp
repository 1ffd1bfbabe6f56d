// Quantises an operand once for a loop of products.
#pragma once

#include <optional>
#include <utility>

#include "lowprec/cpu/product/pack/int8_matrix.hpp"

namespace lowprec::detail::cpu {

using shared_int8_memory = thread_scratch<int8_memory<max_shared_bytes>>;

// While it lives, this thread's products that take this very matrix for B share its bytes. Nobody
// writes the matrix meanwhile.
class held_operand {
 public:
  template <class T>
  explicit held_operand(const array_view<T, 2>& b)
      : data_(b.data()), outer_(std::exchange(innermost, this)) {}
  held_operand(const held_operand&) = delete;
  held_operand& operator=(const held_operand&) = delete;
  ~held_operand() { innermost = outer_; }

  // Null unless `b` is held.
  static held_operand* of(const void* b) {
    return innermost != nullptr && innermost->data_ == b ? innermost : nullptr;
  }

  auto& memory() { return memory_ ? **memory_ : *memory_.emplace(); }

  struct packing {
    index_t n = 0;
    index_t k = 0;
    index_t nr = 0;
    bool is_k_major = false;
    bool operator==(const packing&) const = default;
  };

  // Whether the memory has yet to be filled in this way, which the caller then does.
  bool needs_filling(const packing& wanted) { return std::exchange(filled_, wanted) != wanted; }

 private:
  static inline thread_local held_operand* innermost = nullptr;

  const void* data_;
  held_operand* outer_;
  std::optional<shared_int8_memory> memory_;
  packing filled_;
};

}  // namespace lowprec::detail::cpu
