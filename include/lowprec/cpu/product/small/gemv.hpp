// A small product of few rows or columns, each of which is a GEMV of its own.
#pragma once

#include "lowprec/cpu/product/small/call.hpp"

namespace lowprec::detail::cpu {

// Whether the kernel can store its sums itself.
inline bool stores_in_place(const small_product& work, const scale_and_bias& direct) {
  return direct.applies && direct.bias == nullptr &&
         work.code->kernels->stores(work.code->c_size) &&
         (work.gemv.lines == 1 || (work.plan.swaps_operands ? work.c_row : work.c_column) == 1);
}

[[gnu::noinline]] inline void run_small_gemv(const small_product& work, const small_arrays& arrays,
                                             index_t group) {
  const small_code& code = *work.code;
  const bool swaps = work.plan.swaps_operands;
  const index_t size = code.a.size;
  const auto* const a = static_cast<const std::byte*>(arrays.a) + group * work.per_group.a * size;
  const auto* const b = static_cast<const std::byte*>(arrays.b) + group * work.per_group.b * size;
  const bool is_direct = stores_in_place(work, arrays.direct);
  const range lines{0, work.gemv.lines};

  alignas(line_bytes) float sums[gemv_block];
  for (index_t i = 0; i < (swaps ? work.n : work.m); ++i) {
    const index_t offset = group * work.per_group.c + i * (swaps ? work.c_column : work.c_row);
    {
      const flushed_subnormals mode(work.is_worth_flushing());
      code.gemv(work.gemv, swaps ? a : b,
                swaps ? b + i * work.b.line * size : a + i * work.a.line * size,
                is_direct ? static_cast<std::byte*>(arrays.c) + offset * code.c_size
                          : static_cast<void*>(sums),
                !is_direct || code.c_size == sizeof(float), is_direct ? arrays.direct.alpha : 1);
    }
    if (is_direct) continue;
    if (!swaps || code.ignores_position) {
      const index_t number = group * work.m + i;
      code.store(
          arrays.c, arrays.stage,
          {sums, 0, 1, &offset, &number, swaps ? work.c_row : work.c_column, {0, lines.size(), 0}});
    } else {
      for (index_t row = 0; row < lines.end; row += a_panel_rows)
        store_small(work, arrays, group, lines.piece(row, a_panel_rows), {i, i + 1}, sums + row, 1);
    }
  }
}

}  // namespace lowprec::detail::cpu
