// A small product of few rows or columns, each of which is a GEMV of its own.
#pragma once

#include "lowprec/cpu/product/small_product.hpp"

namespace lowprec::detail::cpu {

// Whether the kernel can store its sums itself.
inline bool stores_in_place(const small_product& work, const scale_and_bias& direct) {
  return direct.applies && direct.bias == nullptr &&
         work.code->kernels->stores(work.code->c_size) &&
         (work.gemv.lines == 1 || (work.plan.swaps_operands ? work.c_row : work.c_column) == 1);
}

// Some sums of row or column `i`, whose first element is at `offset` of C, through the epilogue.
inline void store_vector(const small_product& work, const small_arrays& arrays, index_t group,
                         index_t i, index_t offset, range lines, const float* sums) {
  const bool swaps = work.plan.swaps_operands;
  if (swaps && !work.code->ignores_position) {
    for (index_t row = lines.begin; row < lines.end; row += a_panel_rows)
      store_small(work, arrays, group, lines.piece(row, a_panel_rows), {i, i + 1},
                  sums + (row - lines.begin), 1);
    return;
  }
  const index_t number = group * work.m + i;
  const index_t step = swaps ? work.c_row : work.c_column;
  work.code->store(
      arrays.c, arrays.stage,
      {sums, 0, 1, &offset, &number, step, {lines.begin, lines.size(), lines.begin * step}});
}

[[gnu::noinline]] inline void run_small_gemv(const small_product& work, const small_arrays& arrays,
                                             index_t group) {
  const small_code& code = *work.code;
  const bool swaps = work.plan.swaps_operands;
  const index_t size = code.a.size;
  const auto* const a = static_cast<const std::byte*>(arrays.a) + group * work.per_group.a * size;
  const auto* const b = static_cast<const std::byte*>(arrays.b) + group * work.per_group.b * size;
  const auto multiply = [&](index_t i, range lines, void* y, bool holds_floats, float alpha) {
    small_gemv_shape shape = work.gemv;
    shape.lines = lines.size();
    const index_t of_a = (swaps ? lines.begin : i) * work.a.line * size;
    const index_t of_b = (swaps ? i : lines.begin) * work.b.line * size;
    const flushed_subnormals mode(work.is_worth_flushing());
    code.gemv(shape, swaps ? a + of_a : b + of_b, swaps ? b + of_b : a + of_a, y, holds_floats,
              alpha);
  };

  const range all{0, work.gemv.lines};
  const index_t spacing = swaps ? work.c_column : work.c_row;
  alignas(line_bytes) float sums[gemv_block];
  for (index_t i = 0; i < smaller(work.m, work.n); ++i) {
    const index_t offset = group * work.per_group.c + i * spacing;
    if (stores_in_place(work, arrays.direct)) {
      multiply(i, all, static_cast<std::byte*>(arrays.c) + offset * code.c_size,
               code.c_size == sizeof(float), arrays.direct.alpha);
      continue;
    }
    for (index_t line = 0; line < all.end; line += gemv_block) {
      multiply(i, all.piece(line, gemv_block), sums, true, 1);
      store_vector(work, arrays, group, i, offset, all.piece(line, gemv_block), sums);
    }
  }
}

}  // namespace lowprec::detail::cpu
