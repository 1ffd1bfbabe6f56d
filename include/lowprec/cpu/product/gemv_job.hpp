// What a GEMV kernel is given.
#pragma once

#include <cstddef>

#include "lowprec/core/integer.hpp"

namespace lowprec::detail::cpu {

// sums += a * b. Both `a` and `sums` are padded to whole registers. Except over blocks, `rows` is 1
// or a multiple of `gemv_mr`.
struct gemv_job {
  std::byte* a;      // a copy: floats, or bfloat16 where `dot_lines` takes pairs
  index_t a_stride;  // in bytes
  index_t rows;
  const void* b;
  index_t b_offset;
  index_t b_stride;  // between the rows of its layout
  bool b_is_k_major;
  index_t lines;
  index_t depth;
  float* sums;
  index_t sums_stride;

  template <class T>
  const T* row_of_a(index_t row) const {
    return reinterpret_cast<const T*>(a + row * a_stride);
  }
};

using gemv_function = void (*)(const gemv_job&);

}  // namespace lowprec::detail::cpu
