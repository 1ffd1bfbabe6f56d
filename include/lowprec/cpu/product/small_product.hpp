// A small product with its types erased, in parts that change at different rates.
#pragma once

#include "lowprec/cpu/product/gemv/small.hpp"
#include "lowprec/cpu/product/output.hpp"
#include "lowprec/cpu/product/plan/small.hpp"

namespace lowprec::detail::cpu {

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
  bool is_bf16;              // the unit
  index_t c_size;
  store_function store;
  bool ignores_position;

  template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
  [[gnu::noinline, gnu::cold]] static small_code of(const Stage& stage) {
    constexpr allowed_units allowed = allowed_units::of<Matmul, A, B>();
    const auto units = small_units::of(active_table<Dispatch>(allowed.suit_tiles()), allowed,
                                       shared_type_of<A, B>);
    const unit& chosen = *units.chosen;
    small_gemv_function gemv = nullptr;
    if constexpr (std::same_as<A, B>) gemv = small_gemv_kernel<Dispatch, A>(chosen);
    const auto input_of = [&]<class T>(T /*type*/) {
      return input{sizeof(T), std::same_as<T, float>,
                   copy_kernel<Dispatch, T>(chosen, packed_type::f32)};
    };
    const auto c = output_data::of<Dispatch>(static_cast<C*>(nullptr), stage);
    return {units,
            &kernels_for<Dispatch, allowed>(chosen),
            input_of(A{}),
            input_of(B{}),
            gemv,
            chosen.element == packed_type::bf16,
            sizeof(C),
            c.store_for(chosen),
            c.ignores_position};
  }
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

struct small_arrays {
  const void* a;
  const void* b;
  void* c;
  const void* stage;
  scale_and_bias direct;
};

// Takes at most a panel of rows through the epilogue.
inline void store_small(const small_product& work, const small_arrays& arrays, index_t group,
                        range rows, range columns, const float* sums, index_t stride) {
  index_t offsets[a_panel_rows];
  index_t numbers[a_panel_rows];
  for (index_t i = 0; i < rows.size(); ++i) {
    offsets[i] = group * work.per_group.c + (rows.begin + i) * work.c_row;
    numbers[i] = group * work.m + rows.begin + i;
  }
  const run part{columns.begin, columns.size(), columns.begin * work.c_column};
  work.code->store(arrays.c, arrays.stage,
                   {sums, stride, rows.size(), offsets, numbers, work.c_column, part});
}

}  // namespace lowprec::detail::cpu
