// A small product as dot products, in GEMV's tiles. Both operands are contiguous along k, and one
// has too few lines to repay transposing B or to fill the micro-kernel's lanes.
#pragma once

#include <algorithm>

#include "lowprec/cpu/product/gemm/small.hpp"

namespace lowprec::detail::cpu {

// One block of C. B is read where it lies, and so is A if it has the unit's type.
//
//   for each 16 rows of A
//     for each few columns          their sums go through the epilogue together
//       for each block of kc steps  A's rows are widened, and the kernel adds their products
[[gnu::noinline]] inline void run_small_dots(const small_product& work, const small_arrays& arrays,
                                             index_t group, const range& rows,
                                             const range& columns) {
  const small_code& code = *work.code;
  const small_matrix a = small_matrix::a_of(work, arrays, group);
  const small_matrix b = small_matrix::b_of(work, arrays, group);
  constexpr index_t panel_rows = 16;
  constexpr index_t widened_row_bytes = padded_row_bytes(small_dot_steps * dword_bytes);
  alignas(line_bytes) std::byte widened[panel_rows * widened_row_bytes];
  alignas(line_bytes) float sums[small_sums];

  for (index_t row = rows.begin; row < rows.end; row += panel_rows) {
    const range panel = rows.piece(row, panel_rows);
    for (index_t column = columns.begin; column < columns.end; column += small_sums / panel_rows) {
      const range lines = columns.piece(column, small_sums / panel_rows);
      const index_t stride = round_up(lines.size(), 16);
      std::fill_n(sums, round_up(panel.size(), gemv_mr) * stride, 0.0F);
      for (index_t k = 0; k < work.k; k += work.plan.kc) {
        const index_t depth = smaller(work.k - k, work.plan.kc);
        gemv_job job{const_cast<std::byte*>(a.at(row, k)),
                     a.strides.line * a.type.size,
                     panel.size(),
                     b.at(column, k),
                     0,
                     b.strides.line,
                     true,
                     lines.size(),
                     depth,
                     sums,
                     stride};
        if (!a.has_units_type()) {
          small_matrix::widen(a.type, job.a, a.strides.line, panel.size(), depth, widened,
                              widened_row_bytes);
          job.a = widened, job.a_stride = widened_row_bytes;
        }
        const flushed_subnormals mode(!code.is_bf16 && work.is_worth_flushing());
        code.dots(job);
      }
      store_small(work, arrays, group, panel, lines, sums, stride);
    }
  }
}

}  // namespace lowprec::detail::cpu
