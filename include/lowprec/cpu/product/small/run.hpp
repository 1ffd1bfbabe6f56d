// The way into small products, and their tasks.
#pragma once

#include "lowprec/cpu/product/gemm/small.hpp"
#include "lowprec/cpu/product/small/gemv.hpp"
#include "lowprec/cpu/workers.hpp"

namespace lowprec::detail::cpu {

[[gnu::noinline]] inline bool plan_small(small_product& work) {
  small_plan& plan = work.plan;
  if (!plan_small(work, work.code->units, plan)) return false;
  if (!plan.is_gemv) return true;
  const plain_strides& matrix = plan.swaps_operands ? work.a : work.b;
  const plain_strides& vector = plan.swaps_operands ? work.b : work.a;
  work.gemv = {plan.nc, work.k, plan.b_is_k_major ? matrix.line : matrix.step,
               work.k == 1 ? 1 : vector.step, plan.b_is_k_major};
  return true;
}

// Describes a product in `work`, and returns whether it is small.
template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
[[gnu::always_inline]] inline bool prepare_small(const array_view<const A, 2>& a,
                                                 const array_view<const B, 2>& b,
                                                 const array_view<C, 2>& c, const Stage& stage,
                                                 const batch_strides& batch, small_product& work) {
  static const small_code code = small_code::of<Dispatch, Matmul, A, B, C>(stage);
  work.batch = batch.count, work.m = a.extent(0), work.n = b.extent(1), work.k = a.extent(1);
  work.a = {a.stride(0), a.stride(1)}, work.b = {b.stride(1), b.stride(0)};
  work.c_row = c.stride(0), work.c_column = c.stride(1);
  work.per_group = batch;
  work.code = &code;
  return plan_small(work);
}

[[gnu::noinline]] inline void run_small_tasks(const thread_pool& pool, small_product work,
                                              const small_arrays& arrays) {
  share_small(work, work.code->units, pool.size(), work.plan);
  const small_plan& plan = work.plan;
  const index_t row_blocks = plan.is_gemv ? 1 : ceil_div(work.m, plan.mc);
  const index_t per_group = plan.is_gemv ? 1 : row_blocks * ceil_div(work.n, plan.nc);
  const range tasks{0, work.batch * per_group};
  // Several at a time, because taking one costs as much as the smallest.
  const index_t together = plan.threads == 1 ? tasks.end : ceil_div(tasks.end, 8 * plan.threads);
  pool.share(ceil_div(tasks.end, together), plan.threads, [&](task_queue& queue) {
    for (index_t share = 0; queue.take(share);) {
      const range own = tasks.piece(share * together, together);
      for (index_t number = own.begin; number < own.end; ++number) {
        if (plan.is_gemv) {
          run_small_gemv(work, arrays, number);
          continue;
        }
        const index_t block = number % per_group;
        small_gemm_worker::perform(work, arrays, number / per_group,
                                   range{0, work.m}.piece(block % row_blocks * plan.mc, plan.mc),
                                   range{0, work.n}.piece(block / row_blocks * plan.nc, plan.nc));
      }
    }
  });
}

// Runs a product that is a single task, and otherwise returns false.
[[gnu::noinline]] inline bool run_small_alone(const small_product& work,
                                              const small_arrays& arrays) {
  if (work.batch > 1) return false;
  if (work.plan.is_gemv) {
    const bool swaps = work.plan.swaps_operands;
    if (smaller(work.m, work.n) == 1 && !work.is_worth_flushing() &&
        stores_in_place(work, arrays.direct)) {
      work.code->gemv(work.gemv, swaps ? arrays.a : arrays.b, swaps ? arrays.b : arrays.a, arrays.c,
                      work.code->c_size == sizeof(float), arrays.direct.alpha);
    } else {
      run_small_gemv(work, arrays, 0);
    }
    return true;
  }
  if (work.m > work.plan.mc || work.n > work.plan.nc || may_share(work, work.code->units))
    return false;
  small_gemm_worker::perform(work, arrays, 0, {0, work.m}, {0, work.n});
  return true;
}

template <class Exec, class C, class Stage>
[[gnu::always_inline]] inline void run_small(const Exec& exec, const small_product& work,
                                             const void* a, const void* b, C* c,
                                             const Stage& stage) {
  // So that a wrong number is refused at any size. Asking OpenMP for its own would take too long.
  if constexpr (std::same_as<Exec, parallel>) {
    if (exec.threads != 0) (void)exec.concurrency();
  }
  const small_arrays arrays{a, b, c, &stage, scale_and_bias::for_output<C>(stage)};
  if (!run_small_alone(work, arrays)) run_small_tasks(thread_pool(exec), work, arrays);
}

}  // namespace lowprec::detail::cpu
