// The loop around the GEMV kernels: a block of A is converted, and B streams past it.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/gemv/kernels.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

// B is a plain matrix, whose layout's rows are `b_stride` apart.
class gemv_worker {
 public:
  gemv_worker(const product& work, float* partials, gemv_function kernel, index_t b_stride)
      : work_(work), partials_(partials), kernel_(kernel), b_stride_(b_stride) {}

  void perform(const task& t) {
    // A register more than the block, for the lines that the kernels compute past the edge.
    const index_t stride = round_up(t.columns.size(), 32) + 16;
    const index_t a_stride = padded_row_bytes(work_.plan.kc * dword_bytes);
    const bool goes_row_by_row = t.rows.size() == 1 || work_.plan.streams_blocks();
    const index_t rows = round_up(t.rows.size(), goes_row_by_row ? 1 : gemv_mr);
    auto* const a = reinterpret_cast<std::byte*>(scratch_->b_block);  // which B does not need
    std::fill_n(scratch_->sums, rows * stride, 0.0F);
    std::fill(a + t.rows.size() * a_stride, a + rows * a_stride, std::byte{});

    const bool by_line = work_.b.is_k_major;
    for (index_t k = t.depth.begin; k < t.depth.end; k += work_.plan.kc) {
      const range depth = t.depth.piece(k, work_.plan.kc);
      work_.a.copy_block(t.group, t.rows, depth, false, a, a_stride);
      const index_t corner =
          by_line ? t.columns.begin * b_stride_ + k : k * b_stride_ + t.columns.begin;
      // A decoder's least scale is a subnormal.
      const flushed_subnormals mode(!work_.b.is_decoded() && work_.a.packed_size == dword_bytes);
      kernel_({.a = a,
               .a_stride = a_stride,
               .rows = rows,
               .b = work_.b.data,
               .b_offset = t.group * work_.b.shape->per_group().offset + corner,
               .b_stride = b_stride_,
               .b_is_k_major = by_line,
               .lines = t.columns.size(),
               .depth = depth.size(),
               .sums = scratch_->sums,
               .sums_stride = stride});
    }
    store_sums(work_, partials_, t, t.columns, scratch_->sums, stride);
  }

 private:
  static_assert(max_gemv_rows * padded_row_bytes(gemv_block * dword_bytes) <= max_b_block_bytes);

  const product& work_;
  float* partials_;
  gemv_function kernel_;
  index_t b_stride_;
  thread_scratch<worker_scratch> scratch_;
};

}  // namespace lowprec::detail::cpu
