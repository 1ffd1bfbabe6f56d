// The three passes of a convolution on the CPU. Each is an implicit GEMM:
//   forward                  y = patches of x * filters
//   backward_data (dgrad)    dx = patches of dy, under the transposed window * reversed filters
//   backward_weights (wgrad) dw = transposed dy * patches of x
#pragma once

#include <utility>

#include "lowprec/cpu/product/conv/col2im.hpp"
#include "lowprec/cpu/product/conv/depthwise.hpp"
#include "lowprec/cpu/product/conv/few_channels.hpp"
#include "lowprec/cpu/product/conv/im2col.hpp"
#include "lowprec/cpu/product/gemm/packed.hpp"
#include "lowprec/cpu/product/int8/algorithms.hpp"

namespace lowprec::detail::cpu {

// In `data`, A is the tensor that the window slides over.
struct conv_call {
  conv_problem problem;
  product_data data;
  depthwise_function (*depthwise_for)(const cpu_table&);
};

// Kept between calls, for their memory.
struct conv_layouts : product_layouts {
  window_bands bands;
  layout patches_of_dx;

  void describe(const conv_problem& problem, const product_plan& plan) {
    using method = product_plan::method;
    const auto& [pass, geometry, x, w, y, allowed] = problem;
    const bool is_dgrad = pass == conv_pass::backward_data;
    const bool is_wgrad = pass == conv_pass::backward_weights;
    const operand_shape<4>& source = is_dgrad ? y : x;
    const operand_shape<4>& at_positions = is_dgrad ? x : y;
    // The others walk the window themselves.
    if (plan.algorithm == method::packed_gemm || plan.algorithm == method::int8_gemm) {
      bands.cut(problem.down(), problem.across());
      bands.describe_patches(source, geometry.groups, a);
      bands.describe_pixels(at_positions, plan.groups, is_wgrad ? b : c);
    } else {
      describe_all_pixels(source, plan.groups, a);
      describe_all_pixels(at_positions, plan.groups, is_wgrad ? b : c);
    }

    if (is_wgrad) return describe_filters(w, plan.groups, c);
    if (plan.algorithm == method::depthwise) return describe_taps(w, is_dgrad, b);
    if (plan.algorithm == method::few_channels && plan.unit->kr > 1)
      return describe_paired_filters(w, b);
    if (is_dgrad && plan.algorithm != method::col2im)
      return describe_reversed_filters(w, plan.groups, b);
    describe_filters(w, plan.groups, b);
  }

 private:
  void describe_all_pixels(const nhwc_shape& tensor, index_t groups, layout& matrix) {
    const auto each = [](index_t size) { return window_axis{size, size, 1, 1, 0, 1}; };
    bands.cut(each(tensor.extents.row), each(tensor.extents.pixel));
    bands.describe_pixels(tensor, groups, matrix);
  }
};

template <class Dispatch>
void run_conv(const thread_pool& pool, const conv_call& call) {
  using method = product_plan::method;
  const conv_problem& problem = call.problem;
  const product_plan plan =
      planner(active_table<Dispatch>(problem.allowed.suit_tiles()), pool.size()).plan(problem);
  const thread_scratch<conv_layouts> layouts;
  layouts->describe(problem, plan);

  const bool is_wgrad = problem.pass == conv_pass::backward_weights;
  const bool has_taps_first =
      plan.algorithm == method::depthwise || plan.algorithm == method::few_channels;
  product work =
      product::of(plan, call.data, layouts->a, layouts->b, layouts->c, is_wgrad && has_taps_first);
  if (plan.algorithm == method::few_channels)
    return perform_tasks<few_channels_worker>(pool, work, window_pass::over_elements(problem));
  if (plan.algorithm == method::depthwise)
    return perform_tasks<depthwise_worker>(pool, work, window_pass::of(problem),
                                           call.depthwise_for(active_table<Dispatch>(false)));
  if (plan.algorithm == method::col2im) {
    const image_slices slices(problem.geometry, problem.x.extent(0), problem.w.extent(3),
                              plan.slice_rows);
    slices.describe_patches(layouts->patches_of_dx);
    return run_col2im(pool, work, slices, layouts->patches_of_dx, col2im_kernel<Dispatch>());
  }
  if (plan.algorithm == method::int8_image)
    return call.data.int8->image(pool, work, problem.down(), problem.across());
  if (is_wgrad) std::swap(work.a, work.b);
  plan.algorithm == method::int8_gemm ? call.data.int8->gemm(pool, work)
                                      : run_packed_gemm(pool, work);
}

// Takes the pass's two operands and its output, in the order of the formulas above but for wgrad,
// which takes x first.
template <conv_pass Pass, class Matmul, class A, class B, class C>
conv_problem conv_problem_of(const conv_geometry& geometry, const A& a, const B& b, const C& c) {
  using shape = operand_shape<4>;
  const shape shapes[] = {shape::of(a), shape::of(b), shape::of(c)};
  constexpr int x = Pass == conv_pass::backward_data ? 2 : 0;
  constexpr int w = Pass == conv_pass::backward_weights ? 2 : 1;
  return {Pass,
          geometry,
          shapes[x],
          shapes[w],
          shapes[3 - x - w],
          allowed_units::of<Matmul, typename A::value_type, typename B::value_type>()};
}

template <class Dispatch, conv_pass Pass, class Matmul, class A, class B, class C, class Stage>
void conv(const thread_pool& pool, const conv_geometry& geometry, const A& a, const B& b,
          const C& c, const Stage& stage) {
  conv_call call{conv_problem_of<Pass, Matmul>(geometry, a, b, c),
                 product_data::of<Dispatch, Matmul>(a, b, c.data(), stage), nullptr};
  if constexpr (is_view<A> && is_view<B>) {
    using gradient =
        std::conditional_t<Pass == conv_pass::backward_weights, typename B::value_type, void>;
    call.depthwise_for = depthwise_kernel<Dispatch, typename A::value_type, gradient>;
  }
  if constexpr (std::same_as<Matmul, block_int8>) call.data.int8 = &all_int8_algorithms;
  run_conv<Dispatch>(pool, call);
}

}  // namespace lowprec::detail::cpu
