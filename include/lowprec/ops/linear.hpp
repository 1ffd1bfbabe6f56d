// The fully connected layer as a pair of functions, whose integer arithmetic is guarded.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/ops/column_sums.hpp"
#include "lowprec/ops/linear/int8_products.hpp"
#include "lowprec/ops/product_guard.hpp"

namespace lowprec {

/// What a linear layer's backward writes. It skips each that is left out. A braced list means
/// gradients of the weights' type, so name this type for others, such as floats.
template <class T, class Gradient = T>
struct linear_gradients {
  gradient_view<T, 2> dx = {};
  gradient_view<Gradient, 2> weight = {};
  gradient_view<Gradient, 1> bias = {};
};

namespace detail {

// A backward has no bias among its inputs.
template <class Exec, class T, class W, class Bias = W>
void check_linear_inputs(dense_arguments<Exec>& call, const array_view<T, 2>& x,
                         const array_view<W, 2>& weight, const array_view<Bias, 1>& bias = {}) {
  call.reads("x", x, {x.extent(0), weight.extent(1)});
  call.reads("the weight", weight);
  if (bias.size() > 0) call.reads("the bias", bias, {weight.extent(0)});
}

// For the checks. The weights and their gradient may lie column after column, as GPT-2's do.
template <class T>
array_view<T, 2> as_if_contiguous(const array_view<T, 2>& matrix) {
  return matrix.is_contiguous() || !transposed(matrix).is_contiguous()
             ? matrix
             : view(matrix.data(), matrix.extent(0), matrix.extent(1));
}

// Completes the checks of a backward, whose `call` has listed its inputs.
template <class Exec, class T, class Gradient>
void check_linear_gradients(dense_arguments<Exec>& call, index_t rows, const auto& weight,
                            const linear_gradients<T, Gradient>& all) {
  check_element_types<Gradient>();
  call.writes("dx", all.dx, {rows, weight.extent(1)});
  call.writes("the weight's gradient", all.weight, weight.shape());
  call.writes("the bias's gradient", all.bias, {weight.extent(0)});
}

}  // namespace detail

/// `y = x * transposed(weight) + bias`. All arrays are contiguous, but `weight` may be a transposed
/// one. `bias` may be `{}`. `guard` is a `product_guard`, which may be left out under `as_stored`.
template <class Matmul = as_stored, class Exec, class T, class W, class Bias = W>
guard_choice linear(const Exec& exec, const detail::input<T>& x, const array_view<W, 2>& weight,
                    const array_view<Bias, 1>& bias, const array_view<T, 2>& y,
                    detail::guard_argument<Matmul> guard = {}, const guard_options& options = {}) {
  detail::check_element_types<T, W, Bias>();
  detail::dense_arguments call("linear", exec);
  detail::check_linear_inputs(call, x, detail::as_if_contiguous(weight), bias);
  call.writes("y", y, {x.extent(0), weight.extent(0)});
  guard.options = options;
  guard.multiply(exec, detail::product_of<product::forward>(x, detail::input<W>(weight)), y,
                 detail::optional_bias<std::remove_const_t<Bias>>{bias});
  return guard.options.recomputation_of;
}

/// `x`, `weight` and `guard` are those of the forward, but `x` may be an empty view if the weight's
/// gradient is skipped. `workspace` grows to what is needed.
template <class Matmul = as_stored, class Exec, class X, class W,
          class Gradient = std::remove_const_t<W>, class T = std::remove_const_t<X>>
void linear_backward(const Exec& exec, const array_view<X, 2>& x, const array_view<W, 2>& weight,
                     const detail::input<T>& dy,
                     const linear_gradients<std::type_identity_t<T>, Gradient>& gradients,
                     buffer<std::byte, Exec>& workspace, detail::guard_argument<Matmul> guard = {},
                     const guard_options& options = {}) {
  const auto& [dx, dw, db] = gradients;
  detail::dense_arguments call("linear_backward", exec);
  const bool has_x = detail::is_given(x) || !dw.is_skipped();
  const index_t rows = has_x ? x.extent(0) : dy.extent(0);
  const auto dense_weight = detail::as_if_contiguous(weight);
  call.reads("dy", dy, {rows, weight.extent(0)});
  has_x ? detail::check_linear_inputs(call, x, dense_weight)
        : call.reads("the weight", dense_weight);
  detail::check_linear_gradients(
      call, rows, dense_weight,
      linear_gradients<T, Gradient>{dx, detail::as_if_contiguous(dw.values), db});
  guard.options = options;
  if constexpr (detail::takes_integers<Matmul, Exec>) guard.guard->begin_backward(x, options);
  column_sums(exec, dy, db, workspace);
  if constexpr (detail::takes_int8<Matmul, Exec>) {
    using operand = int8_operand<std::remove_const_t<W>, Exec>;
    detail::multiply_int8_gradients(exec, guard, dy, detail::input<T>(x), detail::input<W>(weight),
                                    dx, dw, []() -> const operand* { return nullptr; });
  } else {
    if (!dw.is_skipped())
      guard.multiply(exec, detail::product_of<product::weight_gradient>(dy, detail::input<T>(x)),
                     dw.values, detail::epilogue_for(dw.accumulates));
    if (!dx.is_skipped())
      guard.multiply(exec,
                     detail::product_of<product::input_gradient>(dy, detail::input<W>(weight)),
                     dx.values, detail::epilogue_for(dx.accumulates));
  }
}

}  // namespace lowprec
