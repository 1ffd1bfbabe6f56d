// Tells how a CPU would compute a product, without computing it.
#pragma once

#include "lowprec/cpu/product/plan/planner.hpp"
#include "lowprec/cpu/workers.hpp"

namespace lowprec {
namespace detail::cpu {

product_plan plan_on(const auto& exec, const auto& problem, const auto& output) {
  if (output.size() == 0) return {};
  return planner::of<native_dispatch>(problem.allowed, thread_pool(exec).size()).plan(problem);
}

// An executor under which a product computes nothing, and tells which unit it would take.
template <class Dispatch>
struct dry_run {
  mutable int integer_bits = 0;  // of the latest product's unit, or 0 if that multiplies floats

  void plan(const auto& problem) const {
    // The unit does not depend on the threads.
    const packed_type element = planner::of<Dispatch>(problem.allowed).plan(problem).unit->element;
    integer_bits = element == packed_type::int8 ? 8 : (element == packed_type::int16 ? 16 : 0);
  }
};

template <class Matmul>
struct planned_products {
  static constexpr bool is_host_memory = true;

  template <class Other>
  using with_matmul = planned_products<Other>;

  static void gemm(const auto& exec, const auto& a, const auto& b, const auto&... /*output*/) {
    exec.plan(gemm_problem::of<Matmul>(a, b));
  }

  template <conv_pass Pass = conv_pass::forward>
  static void conv2d(const auto& exec, const conv_geometry& geometry, const auto& a, const auto& b,
                     const auto& c, const auto& /*stage*/) {
    exec.plan(conv_problem::of<Pass, Matmul>(geometry, a, b, c));
  }
  static void conv2d_backward_data(const auto&... all) { conv2d<conv_pass::backward_data>(all...); }
  static void conv2d_backward_weights(const auto&... all) {
    conv2d<conv_pass::backward_weights>(all...);
  }
};

}  // namespace detail::cpu

template <class Dispatch>
struct detail::backend<detail::cpu::dry_run<Dispatch>> : detail::cpu::planned_products<as_stored> {
};

/// Each takes the operands and the output of the operation that it is named for, and reads no
/// element.
template <class Matmul = as_stored, host_executor Exec, detail::operand_of_rank<2> A,
          detail::operand_of_rank<2> B, class C>
product_plan gemm_plan(const Exec& exec, const A& left, const B& right, const array_view<C, 2>& c) {
  const auto a = detail::readable(left);
  const auto b = detail::readable(right);
  detail::check_depths(a, b);
  detail::check_shape("gemm", "c", c, {a.extent(0), b.extent(1)});
  return detail::cpu::plan_on(exec, detail::cpu::gemm_problem::of<Matmul>(a, b), c);
}

template <class Matmul = as_stored, host_executor Exec, class X, class W, class Y>
product_plan conv2d_plan(const Exec& exec, const array_view<X, 4>& x, const array_view<W, 4>& w,
                         const array_view<Y, 4>& y, const conv2d_options& options = {}) {
  using namespace detail::cpu;
  const auto geometry = detail::checked_geometry("conv2d", x, w, "y", y, options);
  return plan_on(exec, conv_problem::of<conv_pass::forward, Matmul>(geometry, x, w, y), y);
}

template <class Matmul = as_stored, host_executor Exec, class Y, class W, class X>
product_plan conv2d_backward_data_plan(const Exec& exec, const array_view<Y, 4>& dy,
                                       const array_view<W, 4>& w, const array_view<X, 4>& dx,
                                       const conv2d_options& options = {}) {
  using namespace detail::cpu;
  const auto geometry = detail::checked_geometry("conv2d_backward_data", dx, w, "dy", dy, options);
  return plan_on(exec, conv_problem::of<conv_pass::backward_data, Matmul>(geometry, dy, w, dx), dx);
}

template <class Matmul = as_stored, host_executor Exec, class X, class Y, class W>
product_plan conv2d_backward_weights_plan(const Exec& exec, const array_view<X, 4>& x,
                                          const array_view<Y, 4>& dy, const array_view<W, 4>& dw,
                                          const conv2d_options& options = {}) {
  using namespace detail::cpu;
  const auto geometry =
      detail::checked_geometry("conv2d_backward_weights", x, dw, "dy", dy, options);
  return plan_on(exec, conv_problem::of<conv_pass::backward_weights, Matmul>(geometry, x, dy, dw),
                 dw);
}

}  // namespace lowprec
