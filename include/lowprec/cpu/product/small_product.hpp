// A small product with its types erased, in parts that change at different rates.
#pragma once

#include "lowprec/cpu/product/gemv/kernels.hpp"
#include "lowprec/cpu/product/output.hpp"
#include "lowprec/cpu/product/plan/small.hpp"

namespace lowprec::detail::cpu {

struct small_gemv_shape {
  index_t lines;
  index_t depth;
  index_t stride;  // of the matrix, along the axis that is not contiguous
  index_t x_step;
  bool is_k_major;
};

// y = alpha * matrix * x.
using small_gemv_function = void (*)(const small_gemv_shape& shape, const void* matrix,
                                     const void* x, void* y, stored_type type, float alpha);

// What follows from the types and the CPU. It is found once.
struct small_code {
  struct input {
    index_t size;
    bool is_float;
    copy_function widen;
  };

  small_units units;
  const unit_kernels* kernels;
  input a;
  input b;
  small_gemv_function gemv;  // for operands of one type
  gemv_function dots;
  bool is_bf16;  // the unit
  index_t c_size;
  store_function store;
  bool ignores_position;
};

// What follows from the shapes. A loop may keep it.
struct small_product : small_problem {
  index_t c_row;  // strides
  index_t c_column;
  batch_strides per_group;
  const small_code* code;
  small_plan plan;
  small_gemv_shape gemv;

  // With fewer multiplications, changing the mode takes longer than subnormals could.
  bool is_worth_flushing() const { return m * n * k > 4096; }
};

// Returns whether the product is small.
LOWPREC_DETAIL_ON_DEMAND
[[gnu::noinline, gnu::flatten]] bool plan_small_product(small_product& work) {
  small_plan& plan = work.plan;
  if (!plan_small(work, work.code->units, plan)) return false;
  if (!plan.is_gemv) return true;
  const plain_strides& matrix = plan.swaps_operands ? work.a : work.b;
  const plain_strides& vector = plan.swaps_operands ? work.b : work.a;
  work.gemv = {plan.nc, work.k, plan.b_is_k_major ? matrix.line : matrix.step,
               work.k == 1 ? 1 : vector.step, plan.b_is_k_major};
  return true;
}

struct small_arrays {
  const void* a;
  const void* b;
  void* c;
  const void* stage;
  scale_and_bias direct;
};

// At least `count` numbers that are `step` apart. A tiny product would notice a turn for each.
template <std::size_t Room>
LOWPREC_INLINE inline void count_from(index_t first, index_t step, index_t count,
                                      index_t (&list)[Room]) {
  static_assert(Room % 4 == 0);
  for (index_t i = 0; i < count; i += 4, first += 4 * step) {
    list[i] = first, list[i + 1] = first + step;
    list[i + 2] = first + 2 * step, list[i + 3] = first + 3 * step;
  }
}

// Takes at most a panel of rows through the epilogue.
inline void store_small(const small_product& work, const small_arrays& arrays, index_t group,
                        range rows, range columns, const float* sums, index_t stride) {
  index_t offsets[a_panel_rows];
  index_t numbers[a_panel_rows];
  count_from(group * work.per_group.c + rows.begin * work.c_row, work.c_row, rows.size(), offsets);
  count_from(group * work.m + rows.begin, 1, rows.size(), numbers);
  const run part{columns.begin, columns.size(), columns.begin * work.c_column};
  work.code->store(arrays.c, arrays.stage,
                   {sums, stride, rows.size(), offsets, numbers, work.c_column, part});
}

}  // namespace lowprec::detail::cpu
