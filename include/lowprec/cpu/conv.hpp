// The three passes of a convolution on the CPU. Each is an implicit GEMM:
//   forward                  y = patches of x * filters
//   backward_data (dgrad)    dx = patches of dy, under the transposed window * reversed filters
//   backward_weights (wgrad) dw = transposed dy * patches of x
#pragma once

#include <utility>

#include "lowprec/cpu/product/conv/col2im.hpp"
#include "lowprec/cpu/product/conv/direct.hpp"
#include "lowprec/cpu/product/conv/few_channels.hpp"
#include "lowprec/cpu/product/conv/int8_image.hpp"

namespace lowprec::detail::cpu {

// A is the tensor that the window slides over. The pointers keep a program from compiling code that
// its types do not need.
struct conv_call {
  conv_problem problem;
  product work;
  direct_function (*direct_for)(const product_plan&) = nullptr;
  void (*int8_gemm)(const thread_pool&, const product&) = nullptr;
  void (*int8_image)(const thread_pool&, const product&, const window_axis&,
                     const window_axis&) = nullptr;
};

// Kept between calls, for their memory.
struct conv_layouts : product_layouts {
  window_bands bands;
  layout patches_of_dx;

  void describe(const conv_problem& problem, const product_plan& plan) {
    using method = product_plan::method;
    const operand_shape<4>& w = problem.w;
    const bool is_dgrad = problem.pass == conv_pass::backward_data;
    // Only a GEMM reads A as patches. The other algorithms walk the window themselves.
    if (plan.algorithm == method::packed_gemm || plan.algorithm == method::int8_gemm) {
      bands.cut(problem.down(), problem.across());
      bands.describe_patches(problem.source(), plan.groups, a);
    } else {
      bands.cover(problem.source());
      bands.describe_pixels(problem.source(), plan.groups, a);
      bands.cover(problem.at_positions());
    }
    bands.describe_pixels(problem.at_positions(), plan.groups, problem.is_wgrad() ? b : c);

    if (problem.is_wgrad()) return describe_filters(w, plan.groups, c);
    if (plan.algorithm == method::depthwise) return describe_taps(w, is_dgrad, b);
    if (plan.algorithm == method::few_channels && plan.unit->kr > 1)
      return describe_paired_filters(w, b);
    if (is_dgrad && plan.algorithm != method::col2im && plan.algorithm != method::grouped)
      return describe_reversed_filters(w, plan.groups, b);
    describe_filters(w, plan.groups, b);
  }
};

template <class Dispatch>
void run_conv(const thread_pool& pool, const conv_call& call) {
  using method = product_plan::method;
  const profile_part part("convolutions");
  const conv_problem& problem = call.problem;
  product work = call.work;
  work.plan = planner::of<Dispatch>(problem.allowed, pool.size()).plan(problem);
  const thread_scratch<conv_layouts> layouts;
  layouts->describe(problem, work.plan);
  work.bind(*layouts);

  const split_sums splits(work);
  const method algorithm = work.plan.algorithm;
  if (algorithm == method::few_channels) {
    run_few_channels(pool, work, window_pass::over_elements(problem));
  } else if (work.plan.is_direct()) {
    run_direct(pool, work, window_pass::of(problem), call.direct_for(work.plan));
  } else if (algorithm == method::col2im) {
    run_col2im<Dispatch>(pool, work, problem, layouts->patches_of_dx);
  } else if (algorithm == method::int8_image) {
    call.int8_image(pool, work, problem.down(), problem.across());
  } else {
    if (problem.is_wgrad()) std::swap(work.a, work.b);  // into the order of the formula above
    algorithm == method::int8_gemm ? call.int8_gemm(pool, work) : run_packed_gemm(pool, work);
  }
  splits.reduce(pool);
}

template <class Dispatch, conv_pass Pass, class Matmul, class A, class B, class C, class Stage>
void conv(const thread_pool& pool, const conv_geometry& geometry, const A& a, const B& b,
          const C& c, const Stage& stage, bool w_in_panels) {
  conv_call call{conv_problem::of<Pass, Matmul>(geometry, a, b, c),
                 product::of<Dispatch, Matmul>(a, b, c.data(), stage)};
  if (w_in_panels) call.problem.w.storage = storage_kind::prepacked;
  if constexpr (is_view<A> && is_view<B>) {
    using gradient =
        std::conditional_t<Pass == conv_pass::backward_weights, typename B::value_type, void>;
    call.direct_for = direct_kernel<Dispatch, typename A::value_type, gradient>;
  }
  if constexpr (std::same_as<Matmul, block_int8>)
    call.int8_gemm = run_int8_gemm<>, call.int8_image = run_int8_image<Dispatch>;
  run_conv<Dispatch>(pool, call);
}

}  // namespace lowprec::detail::cpu
