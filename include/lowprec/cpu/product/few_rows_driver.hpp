// The loop around the kernels for few rows: a block of A is widened, and B streams past it.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/few_rows.hpp"
#include "lowprec/cpu/product/tasks.hpp"

namespace lowprec::detail::cpu {

// Its `b` is a plain matrix.
struct few_rows_product : product {
  index_t b_stride;
  void (*multiply)(const few_rows_job&);
};

class few_rows_worker {
 public:
  few_rows_worker(const few_rows_product& work, const tiling& tiles, float* partials)
      : work_(work), tiles_(tiles), partials_(partials) {}

  void perform(const task& t) {
    // A register more than the block, for the lines that the kernels compute past the edge.
    const index_t stride = round_up(t.columns.size(), 32) + 16;
    const index_t a_stride = padded_row_bytes(tiles_.depth_block() * word_bytes);
    const index_t rows = t.rows.size() == 1 ? 1 : round_up(t.rows.size(), few_rows);
    auto* const a = reinterpret_cast<std::byte*>(scratch_->b_block);  // which B does not need
    std::fill_n(scratch_->sums, rows * stride, 0.0F);
    std::fill(a + t.rows.size() * a_stride, a + rows * a_stride, std::byte{});

    const bool by_line = work_.b.rows_are_lines;
    for (index_t k = t.depth.begin; k < t.depth.end; k += tiles_.depth_block()) {
      const range depth = t.depth.piece(k, tiles_.depth_block());
      work_.a.copy_block(t.group, t.rows, depth, false, a, a_stride);
      const index_t corner =
          by_line ? t.columns.begin * work_.b_stride + k : k * work_.b_stride + t.columns.begin;
      // A decoder's least scale is a subnormal.
      const flushed_subnormals mode(!work_.b.is_decoded() && work_.a.packed_size == word_bytes);
      work_.multiply({.a = a,
                      .a_stride = a_stride,
                      .rows = rows,
                      .b = work_.b.data,
                      .b_offset = t.group * work_.b.shape->per_group().offset + corner,
                      .b_stride = work_.b_stride,
                      .b_rows_are_lines = by_line,
                      .lines = t.columns.size(),
                      .depth = depth.size(),
                      .sums = scratch_->sums,
                      .sums_stride = stride});
    }
    deliver(work_, tiles_, partials_, t, t.columns, scratch_->sums, stride);
  }

 private:
  static_assert(most_dotted_rows * padded_row_bytes(few_rows_block * word_bytes) <=
                largest_block_bytes);

  const few_rows_product& work_;
  const tiling& tiles_;
  float* partials_;
  lease<worker_scratch> scratch_;
};

inline void compute(const thread_pool& pool, const few_rows_product& work) {
  // Many lines are enough to share, and are read fastest from end to end.
  const bool may_split = work.shape.columns < 256;
  perform_tasks<few_rows_worker>(pool, work,
                                 tiling(work.shape, work.kernels->width, may_split, pool.size()));
}

}  // namespace lowprec::detail::cpu
