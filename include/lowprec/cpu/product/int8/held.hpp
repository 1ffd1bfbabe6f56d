// Quantises an operand once for a loop of products.
#pragma once

#include <optional>
#include <utility>

#include "lowprec/cpu/product/int8/matrix.hpp"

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

  // Whether the memory has yet to be filled for panels of this width, which the caller then does.
  bool needs_filling(index_t nr) { return std::exchange(filled_nr_, nr) != nr; }

 private:
  static inline thread_local held_operand* innermost = nullptr;

  const void* data_;
  held_operand* outer_;
  std::optional<shared_int8_memory> memory_;
  index_t filled_nr_ = 0;
};

}  // namespace lowprec::detail::cpu
