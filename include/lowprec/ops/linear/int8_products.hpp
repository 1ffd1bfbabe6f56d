// The products of a linear layer under `block_int8`.
#pragma once

#include <type_traits>

#include "lowprec/ops/gradient.hpp"
#include "lowprec/ops/linear/fused_stage.hpp"
#include "lowprec/ops/product_guard.hpp"
#include "lowprec/ops/quantize/int8_operand.hpp"

namespace lowprec::detail {

// Checks a product. `held` is null, or `b` as an `int8_operand`.
template <class B, class Exec>
auto int8_product_of(const Exec& exec, const auto& a, const array_view<const B, 2>& b,
                     std::type_identity_t<const int8_operand<B, Exec>*> held, const auto& c,
                     const auto& epilogue, fused_stage* then = nullptr) {
  const auto right = held != nullptr ? held->as_operand(gemm_side::b) : b;
  return gemm_arguments{a,
                        right,
                        c,
                        checked_gemm(exec, a, right, c, epilogue, nearest_even{}, no_saturate{}),
                        held != nullptr,
                        then};
}

// It takes int8 unless the planner finds it too small.
template <class Exec>
void run_int8_product(const Exec& exec, const auto& each) {
  using backend = backend_for<block_int8, Exec>;
  if (each.c.size() == 0 || (each.then != nullptr && backend::int8_gemms(exec, each))) return;
  backend::gemm(exec, each.a, each.b, each.c, each.stage, {}, false, each.b_is_int8);
}

// Where both take int8, a CPU's threads get the tasks of both at once. `pass` is a `guarded_pass`
// or a `layer_arithmetic`. `held_w()` returns the weights as an `int8_operand`, or null.
template <class Exec, class T, class W, class Gradient>
void multiply_int8_gradients(const Exec& exec, auto& pass, const array_view<const T, 2>& dy,
                             const array_view<const T, 2>& x, const array_view<const W, 2>& w,
                             const gradient_view<T, 2>& dx, const gradient_view<Gradient, 2>& dw,
                             const auto& held_w, fused_stage* after_dx = nullptr) {
  // Whether the product is still to be computed, in int8.
  const auto is_left = [&](const auto& operands, const auto& result) {
    if (result.is_skipped() || result.values.size() == 0) return false;
    if (pass.template allows<block_int8>(exec, operands, result.values)) return true;
    operands.template compute<as_stored>(exec, result.values, epilogue_for(result.accumulates));
    return false;
  };
  const bool has_dw = is_left(product_of<product::weight_gradient>(dy, x), dw);
  const bool has_dx = is_left(product_of<product::input_gradient>(dy, w), dx);

  const auto for_dw = [&] {
    return int8_product_of(exec, transposed(dy), x, nullptr, dw.values,
                           epilogue_for(dw.accumulates));
  };
  const auto for_dx = [&, held = has_dx ? held_w() : nullptr] {
    return int8_product_of(exec, dy, w, held, dx.values, epilogue_for(dx.accumulates), after_dx);
  };
  if (has_dw && has_dx && backend_for<block_int8, Exec>::int8_gemms(exec, for_dx(), for_dw()))
    return;
  if (has_dw) run_int8_product(exec, for_dw());
  if (has_dx) run_int8_product(exec, for_dx());
}

}  // namespace lowprec::detail
