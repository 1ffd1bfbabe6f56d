// The matrix product on the CPU: which way round, and with which kernels.
#pragma once

#include "lowprec/core/view.hpp"
#include "lowprec/cpu/product/choice.hpp"
#include "lowprec/cpu/product/driver.hpp"
#include "lowprec/cpu/product/few_rows_driver.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/prepacked.hpp"

namespace lowprec::detail::cpu {

template <class Matrix>
void describe(const Matrix& matrix, bool as_it_is, layout::group_shift per_matrix, layout& shape) {
  const std::size_t rows = as_it_is ? 0 : 1;
  shape.set_matrix(matrix.extent(rows), matrix.extent(1 - rows), matrix.stride(rows),
                   matrix.stride(1 - rows), per_matrix);
}

template <class Isa, class A, class B>
few_rows_product with_few_rows(product work, const A& a, const B& b) {
  using source = std::remove_cvref_t<decltype(b.data())>;
  const index_t b_stride = b.stride(work.b.rows_are_lines ? 0 : 1);
  if constexpr (std::same_as<source, const bfloat16*> && requires { &Isa::load_pairs; }) {
    if (work.b.rows_are_lines) return {work, b_stride, multiply_few_rows<Isa, source, true>};
  }
  work.a = operand::of<Isa, float>(a.data(), *work.a.shape, true);
  return {work, b_stride, multiply_few_rows<Isa, source, false>};
}

template <class Dispatch, class A, class B>
index_t unpacked_rows_for(const B& b_lines) {
  if (!is_view<B> || b_lines.stride(1) != 1) return few_rows;
  return most_unpacked_rows<Dispatch, typename A::value_type, typename B::value_type>(
      b_lines.extent(1));
}

// Whether the output may as well be taken for its transpose.
template <class Epilogue, class Rounding, class Overflow>
constexpr bool ignores_position(const output_stage<Epilogue, Rounding, Overflow>& /*stage*/) {
  return std::same_as<Epilogue, axpby> && !std::same_as<Rounding, stochastic>;
}

// c = a * transposed(b), or the transpose of that if `swapped`.
template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
void multiply_lines(const thread_pool& pool, const A& a, const B& b, const array_view<C, 2>& c,
                    bool swapped, const Stage& stage, const batch_strides& batch) {
  const lease<product_layouts> layouts;
  const bool b_by_line = runs_along_rows(b);
  describe(b, b_by_line, {batch.b}, layouts->b);
  const bool turns_c = swapped && ignores_position(stage) && c.stride(0) == 1;
  describe(c, !turns_c, {batch.c, c.extent(0)}, layouts->c);
  // A decoder reads along its own rows, which a lone row or column may not be.
  const bool few = !is_in_panels<B> && a.extent(0) <= unpacked_rows_for<Dispatch, A>(b) &&
                   layouts->b.step() == 1 && (is_view<B> || smaller(b.extent(0), b.extent(1)) > 1);
  const bool a_by_line = few || runs_along_rows(a);
  describe(a, a_by_line, {batch.a}, layouts->a);

  const product_shape shape{batch.count, a.extent(0), b.extent(0), a.extent(1)};
  with_kernels<Dispatch, Matmul, typename A::value_type, typename B::value_type>(
      shape, true, [&]<class Isa, class Packed>(Isa, Packed, const kernel_set& kernels) {
        const product work{shape, operand::of<Isa, Packed>(a.data(), layouts->a, a_by_line),
                           operand::of<Isa, Packed>(b.data(), layouts->b, b_by_line),
                           output::of<Isa>(c.data(), layouts->c, stage, swapped && !turns_c),
                           &kernels};
        few ? compute(pool, with_few_rows<Isa>(work, a, b)) : compute(pool, work, is_in_panels<B>);
      });
}

template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
void gemm(const thread_pool& pool, const A& a, const B& b, const array_view<C, 2>& c,
          const Stage& stage, const batch_strides& batch) {
  const B b_lines = lowprec::transposed(b);
  const index_t rows = c.extent(0);
  const index_t columns = c.extent(1);

  const index_t few =
      columns < rows ? unpacked_rows_for<Dispatch, B>(a) : unpacked_rows_for<Dispatch, A>(b_lines);
  // The second operand is packed and the first need not be. So a large B that lies along the sum,
  // as a layer's weights do, goes first, where the sum is long enough to pay for transposing the
  // result.
  constexpr index_t least_swapped_depth = 512;
  constexpr index_t most_swapped_rows = 256;
  const bool swap = smaller(rows, columns) <= few
                        ? columns < rows
                        : rows < columns && rows <= most_swapped_rows && runs_along_rows(b_lines) &&
                              a.extent(1) >= least_swapped_depth;
  if (swap) {
    multiply_lines<Dispatch, Matmul>(pool, b_lines, a, c, true, stage,
                                     {batch.count, batch.b, batch.a, batch.c});
  } else {
    multiply_lines<Dispatch, Matmul>(pool, a, b_lines, c, false, stage, batch);
  }
}

template <class Dispatch, class Matmul, class A, class T, class C, class Stage>
void gemm(const thread_pool& pool, const A& a, const panel_view<T, 2>& b_lines,
          const array_view<C, 2>& c, const Stage& stage, const batch_strides& batch) {
  multiply_lines<Dispatch, Matmul>(pool, a, b_lines, c, false, stage, batch);
}

}  // namespace lowprec::detail::cpu
