// The matrix product on the CPU: erase the types, get a plan, and run its algorithm.
#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "lowprec/cpu/product/gemm/int8.hpp"
#include "lowprec/cpu/product/gemm/packed.hpp"
#include "lowprec/cpu/product/gemm/small.hpp"
#include "lowprec/cpu/product/gemv/small.hpp"
#include "lowprec/cpu/product/gemv/small_dots.hpp"
#include "lowprec/cpu/product/gemv/streamed.hpp"

namespace lowprec::detail::cpu {

// Small products, which branch off before any layout is made.

template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
[[gnu::noinline, gnu::cold]] small_code find_small_code() {
  constexpr allowed_units allowed = allowed_units::of<Matmul, A, B>();
  const auto units = small_units::of(active_table<Dispatch>(allowed.suit_tiles()), allowed,
                                     shared_type_of<A, B>, std::same_as<A, float>, sizeof(B));
  const unit& chosen = *units.chosen;
  small_gemv_function gemv = nullptr;
  if constexpr (std::same_as<A, B>) gemv = small_gemv_kernel<Dispatch, A>(chosen);
  return {
      units,
      &kernels_for<Dispatch, allowed>(chosen),
      {sizeof(A), std::same_as<A, float>, copy_kernel<Dispatch, A>(chosen, packed_type::f32)},
      {sizeof(B), std::same_as<B, float>, copy_kernel<Dispatch, B>(chosen, packed_type::f32)},
      gemv,
      gemv_kernel<Dispatch, const B*>(
          {.algorithm = product_plan::method::gemv, .unit = &chosen, .widens_a = chosen.kr == 1}),
      chosen.element == packed_type::bf16,
      sizeof(C),
      store_kernel<Dispatch, C, Stage>(chosen),
      ignores_position<Stage>};
}

// Describes a product in `work`, and returns whether it is small.
template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
[[gnu::always_inline]] inline bool prepare_small(const array_view<const A, 2>& a,
                                                 const array_view<const B, 2>& b,
                                                 const array_view<C, 2>& c, const Stage& /*stage*/,
                                                 const batch_strides& batch, bool b_is_prepacked,
                                                 small_product& work) {
  static const small_code code = find_small_code<Dispatch, Matmul, A, B, C, Stage>();
  work.batch = batch.count, work.m = a.extent(0), work.n = b.extent(1), work.k = a.extent(1);
  work.a = {a.stride(0), a.stride(1)}, work.b = {b.stride(1), b.stride(0)};
  work.c_row = c.stride(0), work.c_column = c.stride(1);
  work.per_group = batch;
  work.code = &code;
  work.b_panel_size = 0;
  if (b_is_prepacked) {
    if (!code.units.reads_prepacked) return false;
    set_prepacked(*code.units.chosen, work);
  }
  return plan_small_product(work);
}

LOWPREC_DETAIL_ON_DEMAND
[[gnu::noinline]] void run_small_tasks(const thread_pool& pool, small_product work,
                                       const small_arrays& arrays) {
  const profile_part part("small products");
  share_small(work, work.code->units, pool.size(), work.plan);
  const small_plan& plan = work.plan;
  const index_t row_blocks = plan.is_gemv ? 1 : ceil_div(work.m, plan.mc);
  const index_t per_group = plan.is_gemv ? 1 : row_blocks * ceil_div(work.n, plan.nc);
  const range tasks{0, work.batch * per_group};
  // A thread takes several tasks at a time, because taking one costs as much as running a small
  // one.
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
        (plan.is_dots ? run_small_dots : run_small_gemm)(
            work, arrays, number / per_group,
            range{0, work.m}.piece(block % row_blocks * plan.mc, plan.mc),
            range{0, work.n}.piece(block / row_blocks * plan.nc, plan.nc));
      }
    }
  });
}

// Runs a product that is a single task, and otherwise returns false.
LOWPREC_DETAIL_ON_DEMAND
[[gnu::noinline]] bool run_small_alone(const small_product& work, const small_arrays& arrays) {
  if (work.batch > 1) return false;
  if (work.plan.is_gemv) {
    const bool swaps = work.plan.swaps_operands;
    if (smaller(work.m, work.n) == 1 && !work.is_worth_flushing() &&
        stores_in_place(work, arrays.direct)) {
      work.code->gemv(work.gemv, swaps ? arrays.a : arrays.b, swaps ? arrays.b : arrays.a, arrays.c,
                      arrays.direct.type, arrays.direct.alpha);
    } else {
      run_small_gemv(work, arrays, 0);
    }
    return true;
  }
  if (work.m > work.plan.mc || work.n > work.plan.nc || may_share(work, work.code->units))
    return false;
  (work.plan.is_dots ? run_small_dots : run_small_gemm)(work, arrays, 0, {0, work.m}, {0, work.n});
  return true;
}

template <class Exec, class C, class Stage>
[[gnu::always_inline]] inline void run_small(const Exec& exec, const small_product& work,
                                             const void* a, const void* b, C* c,
                                             const Stage& stage) {
  // This refuses a wrong number of threads at any size. Asking OpenMP for its default is too slow.
  if constexpr (std::same_as<Exec, parallel>) {
    if (exec.threads != 0) (void)exec.concurrency();
  }
  const small_arrays arrays{a, b, c, &stage, scale_and_bias::for_output<C>(stage)};
  if (!run_small_alone(work, arrays)) run_small_tasks(thread_pool(exec), work, arrays);
}

// All other products.

// The pointers keep a program from compiling code that its types do not need.
struct gemm_call {
  gemm_problem problem;
  operand_shape<2> c;
  batch_strides batch;
  product work;
  gemv_function (*gemv_kernel_for[2])(const product_plan&);  // for A's type and for B's
  void (*int8_gemm)(const thread_pool&, const product&) = nullptr;
  void (*take_codes)(product&) = nullptr;  // in place of B's values
};

inline void set_layout(const operand_shape<2>& matrix, bool keeps_axes,
                       layout::group_shift per_matrix, layout& shape) {
  const std::size_t rows = keeps_axes ? 0 : 1;
  shape.set_matrix(matrix.extent(rows), matrix.extent(1 - rows), matrix.stride(rows),
                   matrix.stride(1 - rows), per_matrix);
}

// Completes a call that has its plan.
inline void bind(gemm_call& call, product_layouts& layouts) {
  auto& [problem, c, batch, work, gemv_kernel_for, int8_gemm, take_codes] = call;
  const product_plan& plan = work.plan;
  if (plan.swaps_operands) {
    std::swap(problem.a, problem.b);
    std::swap(work.a, work.b);
    std::swap(batch.a, batch.b);
  }
  set_layout(problem.a, plan.a_is_k_major, {batch.a}, layouts.a);
  set_layout(problem.b, plan.b_is_k_major, {batch.b}, layouts.b);
  // If the operands are swapped and the sums are not transposed back, C itself is.
  set_layout(c, plan.swaps_operands == plan.transposes_sums, {batch.c, c.extent(0)}, layouts.c);
  work.bind(layouts);
}

template <class Dispatch>
void run_gemm(const thread_pool& pool, gemm_call& call) {
  auto& [problem, c, batch, work, gemv_kernel_for, int8_gemm, take_codes] = call;
  const product_plan& plan = work.plan;
  work.plan = planner::of<Dispatch>(problem.allowed, pool.size()).plan(problem);
  if (plan.algorithm == product_plan::method::packed_gemm && plan.k_per_scale > 0) take_codes(work);
  const thread_scratch<product_layouts> layouts;
  cpu::bind(call, *layouts);

  const split_sums splits(work);
  if (plan.is_gemv()) {
    run_gemv(pool, work, gemv_kernel_for[plan.swaps_operands ? 0 : 1](plan),
             problem.b.stride(plan.b_is_k_major ? 0 : 1));
  } else if (plan.algorithm == product_plan::method::int8_gemm) {
    int8_gemm(pool, work);
  } else {
    run_packed_gemm(pool, work);
  }
  splits.reduce(pool);
}

// Runs one or two independent products together if all take int8, and otherwise returns false.
template <class Dispatch>
bool run_if_int8(const thread_pool& pool, std::span<gemm_call> calls) {
  for (auto& [problem, c, batch, work, gemv_kernel_for, int8_gemm, take_codes] : calls) {
    work.plan = planner::of<Dispatch>(problem.allowed, pool.size()).plan(problem);
    if (work.plan.algorithm != product_plan::method::int8_gemm) return false;
  }
  const thread_scratch<product_layouts> layouts[2];
  std::optional<split_sums> splits[2];
  for (std::size_t i = 0; i < calls.size(); ++i) {
    product& work = calls[i].work;
    if (work.then != nullptr) work.then->is_taken = plan_fusion(work.plan, work.then->parts);
    cpu::bind(calls[i], *layouts[i]);
    splits[i].emplace(work);
  }
  const int8_product all[] = {{calls.front().work}, {calls.back().work}};
  run_int8_gemms(pool, {all, calls.size()});
  for (std::size_t i = 0; i < calls.size(); ++i) splits[i]->reduce(pool);
  return true;
}

// The call refers to all of these arguments.
template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
[[gnu::noinline]] gemm_call call_of(const A& a, const B& b, const array_view<C, 2>& c,
                                    const Stage& stage, const batch_strides& batch,
                                    bool a_in_panels, bool b_in_panels) {
  constexpr bool may_quantize = std::same_as<Matmul, block_int8>;
  gemm_call call{gemm_problem::of<Matmul>(a, b, batch),
                 operand_shape<2>::of(c),
                 batch,
                 product::of<Dispatch, Matmul>(a, b, c.data(), stage),
                 {gemv_kernel<Dispatch, std::remove_cvref_t<decltype(a.data())>>,
                  gemv_kernel<Dispatch, std::remove_cvref_t<decltype(b.data())>>}};
  call.problem.takes_c_transposed = ignores_position<Stage> && c.stride(0) == 1;
  if (a_in_panels) call.problem.a.storage = storage_kind::int8;
  if (b_in_panels)
    call.problem.b.storage = may_quantize ? storage_kind::int8 : storage_kind::prepacked;
  if constexpr (may_quantize) call.int8_gemm = run_int8_gemm<>;
  if constexpr (meets_codes<A, B>) {
    call.take_codes = [](product& work) {
      const auto& source = *reinterpret_cast<const decltype(B::source)*>(work.b.data);
      work.b = operand::of<Dispatch>(source.codes), work.b_scales = block_scales::of(source);
      work.kernels_for = kernels_for<Dispatch, allowed_units{.bf16 = true}>;
    };
  }
  return call;
}

template <class Dispatch, class Matmul, class A, class B, class C, class Stage>
[[gnu::noinline]] void gemm(const thread_pool& pool, const A& a, const B& b,
                            const array_view<C, 2>& c, const Stage& stage,
                            const batch_strides& batch, bool a_in_panels, bool b_in_panels) {
  gemm_call call = call_of<Dispatch, Matmul>(a, b, c, stage, batch, a_in_panels, b_in_panels);
  run_gemm<Dispatch>(pool, call);
}

}  // namespace lowprec::detail::cpu
