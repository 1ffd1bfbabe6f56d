// The matrix product on the CPU: erase the types, plan, execute.
#pragma once

#include <utility>

#include "lowprec/core/view.hpp"
#include "lowprec/cpu/product/gemm/packed.hpp"
#include "lowprec/cpu/product/gemv/streamed.hpp"
#include "lowprec/cpu/product/int8/algorithms.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/prepacked.hpp"

namespace lowprec::detail::cpu {

using gemv_finder = gemv_function (*)(const product_plan&, bool);

struct gemm_call {
  gemm_problem problem;
  operand_shape<2> c;
  batch_strides batch;
  product_data data;
  gemv_finder gemv_kernel_for[2];  // A's type and B's: either may be the one that streams
};

inline void set_layout(const operand_shape<2>& matrix, bool keeps_axes,
                       layout::group_shift per_matrix, layout& shape) {
  const std::size_t rows = keeps_axes ? 0 : 1;
  shape.set_matrix(matrix.extent(rows), matrix.extent(1 - rows), matrix.stride(rows),
                   matrix.stride(1 - rows), per_matrix);
}

template <class Dispatch>
void run_gemm(const thread_pool& pool, gemm_call& call) {
  auto& [problem, c, batch, data, gemv_kernel_for] = call;
  problem.reused = {batch.count > 1 && batch.a == 0,
                    batch.count > 1 ? batch.b == 0 : held_operand::of(data.b.data) != nullptr};
  const product_plan plan =
      planner(active_table<Dispatch>(problem.allowed.suit_tiles()), pool.size()).plan(problem);
  if (plan.swaps_operands) {
    std::swap(problem.a, problem.b);
    std::swap(data.a, data.b);
    std::swap(batch.a, batch.b);
  }

  const thread_scratch<product_layouts> layouts;
  // Swapped, the product is C^T = B^T A^T, and a column-major C has contiguous rows.
  const bool stores_c_transposed =
      plan.swaps_operands && data.c.ignores_position && c.stride(0) == 1;
  set_layout(problem.a, plan.a_is_k_major, {batch.a}, layouts->a);
  set_layout(problem.b, plan.b_is_k_major, {batch.b}, layouts->b);
  set_layout(c, !stores_c_transposed, {batch.c, c.extent(0)}, layouts->c);
  product work = product::of(plan, data, layouts->a, layouts->b, layouts->c,
                             plan.swaps_operands && !stores_c_transposed);
  if (plan.algorithm == product_plan::method::packed_gemm) return run_packed_gemm(pool, work);
  if (plan.algorithm == product_plan::method::int8_gemm) return data.int8->gemm(pool, work);

  const bool uses_bf16_dot =
      plan.unit->element == packed_type::bf16 && data.b.is_bfloat16 && plan.b_is_k_major;
  if (!uses_bf16_dot) work.a = operand::of(data.a, *plan.unit, packed_type::f32, layouts->a, true);
  perform_tasks<gemv_worker>(pool, work,
                             gemv_kernel_for[plan.swaps_operands ? 0 : 1](plan, uses_bf16_dot),
                             problem.b.stride(plan.b_is_k_major ? 0 : 1));
}

template <class Matmul, class A, class B>
gemm_problem gemm_problem_of(const A& a, const B& b, index_t batch) {
  gemm_problem problem{operand_shape<2>::of(a), operand_shape<2>::of(b), batch,
                       allowed_units::of<Matmul, typename A::value_type, typename B::value_type>()};
  problem.type = shared_type_of<typename A::value_type, typename B::value_type>;
  if constexpr (!is_in_panels<B>) {  // which already has a row for each column of C
    std::swap(problem.b.extents[0], problem.b.extents[1]);
    std::swap(problem.b.strides[0], problem.b.strides[1]);
  }
  return problem;
}

template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
[[gnu::noinline]] void gemm(const thread_pool& pool, const A& a, const B& b,
                            const array_view<C, 2>& c, const Stage& stage,
                            const batch_strides& batch) {
  gemm_call call{gemm_problem_of<Matmul>(a, b, batch.count),
                 operand_shape<2>::of(c),
                 batch,
                 product_data::of<Dispatch, Matmul>(a, b, c.data(), stage),
                 {}};
  if constexpr (std::same_as<Matmul, block_int8>) call.data.int8 = &all_int8_algorithms;
  if constexpr (!is_in_panels<B>) {
    call.gemv_kernel_for[0] = gemv_kernel<Dispatch, std::remove_cvref_t<decltype(a.data())>>;
    call.gemv_kernel_for[1] = gemv_kernel<Dispatch, std::remove_cvref_t<decltype(b.data())>>;
  }
  run_gemm<Dispatch>(pool, call);
}

}  // namespace lowprec::detail::cpu
