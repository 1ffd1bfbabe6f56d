// An executor under which a product computes nothing, and tells which unit it would take.
#pragma once

#include "lowprec/cpu/conv.hpp"
#include "lowprec/cpu/gemm.hpp"

namespace lowprec::detail {
namespace cpu {

template <class Dispatch>
struct dry_run {
  mutable int integer_bits = 0;  // of the latest product's unit, or 0 if that multiplies floats

  template <class Problem>
  void plan(const Problem& problem) const {
    // The unit does not depend on the threads.
    const cpu_table& table = active_table<Dispatch>(problem.allowed.suit_tiles());
    const packed_type element = planner(table, 1).plan(problem).unit->element;
    integer_bits = element == packed_type::int8 ? 8 : (element == packed_type::int16 ? 16 : 0);
  }
};

template <class Dispatch, class Matmul = as_stored>
struct planned_products {
  using executor = dry_run<Dispatch>;
  static constexpr bool is_host_memory = true;

  template <class Other>
  using with_matmul = planned_products<Dispatch, Other>;

  static void gemm(const executor& exec, const auto& a, const auto& b, const auto&... /*output*/) {
    exec.plan(gemm_problem_of<Matmul>(a, b, 1));
  }

  static void conv2d(const executor& exec, const auto&... arguments) {
    conv<conv_pass::forward>(exec, arguments...);
  }
  static void conv2d_backward_data(const executor& exec, const auto&... arguments) {
    conv<conv_pass::backward_data>(exec, arguments...);
  }
  static void conv2d_backward_weights(const executor& exec, const auto&... arguments) {
    conv<conv_pass::backward_weights>(exec, arguments...);
  }

 private:
  template <conv_pass Pass>
  static void conv(const executor& exec, const conv_geometry& geometry, const auto& a,
                   const auto& b, const auto& c, const auto& /*stage*/) {
    exec.plan(conv_problem_of<Pass, Matmul>(geometry, a, b, c));
  }
};

}  // namespace cpu

template <class Dispatch>
struct backend<cpu::dry_run<Dispatch>> : cpu::planned_products<Dispatch> {};

}  // namespace lowprec::detail
