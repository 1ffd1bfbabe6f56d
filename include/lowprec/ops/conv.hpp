// Two-dimensional convolution and its two backward passes.
//
//   x: N, H, W, C     w: K, R, S, C / groups     y: N, P, Q, K
//
// It is cross-correlation, as in PyTorch. To an epilogue, y and dx have a row per pixel and a
// column per channel, and dw has a row per filter.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "lowprec/core/executor.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/machinery/window.hpp"
#include "lowprec/ops/matmul.hpp"
#include "lowprec/ops/quantize/scaled.hpp"

namespace lowprec {

struct conv2d_options {
  extent2d stride = {1, 1};
  extent2d padding = {0, 0};
  extent2d dilation = {1, 1};
  extent groups = 1;
};

namespace detail {

struct conv_geometry {
  window_axis vertical;
  window_axis horizontal;
  index_t groups;
};

template <class X, class W>
conv_geometry checked_geometry(std::string_view operation, const X& x, const W& w,
                               const conv2d_options& options) {
  const index_t groups = options.groups;
  check_at_least(operation, "groups", groups, 1);
  if (w.extent(0) % groups != 0 || x.extent(3) % groups != 0 ||
      x.extent(3) / groups != w.extent(3)) {
    fail(operation, "the channels of input ", shape_text(x), " and weights ", shape_text(w),
         " do not make ", groups, " group(s); the layouts are N,H,W,C and K,R,S,C/groups");
  }
  return {checked_window(operation, "height", x.extent(1), w.extent(1), options.stride.height,
                         options.padding.height, options.dilation.height),
          checked_window(operation, "width", x.extent(2), w.extent(2), options.stride.width,
                         options.padding.width, options.dilation.width),
          groups};
}

template <class X, class W, class Y>
conv_geometry checked_geometry(std::string_view operation, const X& x, const W& w,
                               std::string_view y_name, const Y& y, const conv2d_options& options) {
  const conv_geometry geometry = checked_geometry(operation, x, w, options);
  check_shape(
      operation, y_name, y,
      {x.extent(0), geometry.vertical.positions, geometry.horizontal.positions, w.extent(0)});
  return geometry;
}

// Returns the geometry and the output stage.
template <class Exec, class X, class W, class Y, class... Policies>
auto checked_conv2d(const Exec& exec, const X& x, const W& w, const array_view<Y, 4>& y,
                    const conv2d_options& options, const Policies&... policies) {
  constexpr std::string_view name = "conv2d";
  check_element_types<Y>();
  const auto geometry = checked_geometry(name, x, w, "y", y, options);
  detail::check_operand(name, exec, "x", x, "y", y);
  detail::check_operand(name, exec, "w", w, "y", y);
  return std::pair(geometry, checked_output_stage(name, exec, y, y.extent(3), policies...));
}

}  // namespace detail

/// The shape that `conv2d` needs its output to have.
template <class X, class W>
std::array<index_t, 4> conv2d_output_shape(const array_view<X, 4>& x, const array_view<W, 4>& w,
                                           const conv2d_options& options = {}) {
  const auto geometry = detail::checked_geometry("conv2d", x, w, options);
  return {x.extent(0), geometry.vertical.positions, geometry.horizontal.positions, w.extent(0)};
}

/// `y = epilogue(x correlated with w)`, summed in fp32 and rounded once.
template <class Matmul = as_stored, class Exec, detail::operand_of_rank<4> X,
          detail::operand_of_rank<4> W, class Y, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void conv2d(const Exec& exec, const X& input, const W& weights, const array_view<Y, 4>& y,
            const conv2d_options& options = {}, const Epilogue& epilogue = {},
            const Rounding& rounding = {}, Overflow overflow = {}) {
  const auto x = detail::readable(input);
  const auto w = detail::readable(weights);
  const auto [geometry, stage] =
      detail::checked_conv2d(exec, x, w, y, options, epilogue, rounding, overflow);
  if (y.size() > 0) detail::backend_for<Matmul, Exec>::conv2d(exec, geometry, x, w, y, stage);
}

/// The gradient `dx` of the input, from the gradient `dy` of the output.
template <class Matmul = as_stored, class Exec, detail::operand_of_rank<4> Y,
          detail::operand_of_rank<4> W, class X, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void conv2d_backward_data(const Exec& exec, const Y& gradient, const W& weights,
                          const array_view<X, 4>& dx, const conv2d_options& options = {},
                          const Epilogue& epilogue = {}, const Rounding& rounding = {},
                          Overflow overflow = {}) {
  constexpr std::string_view name = "conv2d_backward_data";
  detail::check_element_types<X>();
  const auto dy = detail::readable(gradient);
  const auto w = detail::readable(weights);
  const auto geometry = detail::checked_geometry(name, dx, w, "dy", dy, options);
  detail::check_operand(name, exec, "dy", dy, "dx", dx);
  detail::check_operand(name, exec, "w", w, "dx", dx);
  const auto stage =
      detail::checked_output_stage(name, exec, dx, dx.extent(3), epilogue, rounding, overflow);
  if (dx.size() == 0) return;
  detail::backend_for<Matmul, Exec>::conv2d_backward_data(exec, geometry, dy, w, dx, stage);
}

/// The gradient `dw` of the weights, from the input and the gradient `dy` of the output.
template <class Matmul = as_stored, class Exec, detail::operand_of_rank<4> X,
          detail::operand_of_rank<4> Y, class W, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
void conv2d_backward_weights(const Exec& exec, const X& input, const Y& gradient,
                             const array_view<W, 4>& dw, const conv2d_options& options = {},
                             const Epilogue& epilogue = {}, const Rounding& rounding = {},
                             Overflow overflow = {}) {
  constexpr std::string_view name = "conv2d_backward_weights";
  detail::check_element_types<W>();
  const auto x = detail::readable(input);
  const auto dy = detail::readable(gradient);
  const auto geometry = detail::checked_geometry(name, x, dw, "dy", dy, options);
  detail::check_operand(name, exec, "x", x, "dw", dw);
  detail::check_operand(name, exec, "dy", dy, "dw", dw);
  const index_t columns = dw.extent(1) * dw.extent(2) * dw.extent(3);
  const auto stage =
      detail::checked_output_stage(name, exec, dw, columns, epilogue, rounding, overflow);
  if (dw.size() == 0) return;
  detail::backend_for<Matmul, Exec>::conv2d_backward_weights(exec, geometry, x, dy, dw, stage);
}

// The same three with one or both operands `scaled`. An axis that is summed over has one scale.

template <class Matmul = as_stored, class Exec, class X, class W, class Y, class Epilogue = axpby,
          class... Policies>
requires detail::either_scaled<X, W>
void conv2d(const Exec& exec, const X& x, const W& w, const array_view<Y, 4>& y,
            const conv2d_options& options = {}, const Epilogue& epilogue = {},
            const Policies&... policies) {
  constexpr std::string_view name = "conv2d";
  conv2d<Matmul>(
      exec, detail::values_of(x), detail::values_of(w), y, options,
      detail::rescaled(detail::checked_scales(name, exec, "x", x, 0, y, y.extent(1) * y.extent(2)),
                       detail::checked_scales(name, exec, "w", w, 0, y), epilogue),
      policies...);
}

template <class Matmul = as_stored, class Exec, class Y, class W, class X, class Epilogue = axpby,
          class... Policies>
requires detail::either_scaled<Y, W>
void conv2d_backward_data(const Exec& exec, const Y& dy, const W& w, const array_view<X, 4>& dx,
                          const conv2d_options& options = {}, const Epilogue& epilogue = {},
                          const Policies&... policies) {
  constexpr std::string_view name = "conv2d_backward_data";
  conv2d_backward_data<Matmul>(
      exec, detail::values_of(dy), detail::values_of(w), dx, options,
      detail::rescaled(
          detail::checked_scales(name, exec, "dy", dy, 0, dx, dx.extent(1) * dx.extent(2)),
          detail::checked_scales(name, exec, "w", w, detail::no_axis, dx), epilogue),
      policies...);
}

template <class Matmul = as_stored, class Exec, class X, class Y, class W, class Epilogue = axpby,
          class... Policies>
requires detail::either_scaled<X, Y>
void conv2d_backward_weights(const Exec& exec, const X& x, const Y& dy, const array_view<W, 4>& dw,
                             const conv2d_options& options = {}, const Epilogue& epilogue = {},
                             const Policies&... policies) {
  constexpr std::string_view name = "conv2d_backward_weights";
  conv2d_backward_weights<Matmul>(
      exec, detail::values_of(x), detail::values_of(dy), dw, options,
      detail::rescaled(detail::checked_scales(name, exec, "dy", dy, detail::no_axis, dw),
                       detail::checked_scales(name, exec, "x", x, detail::no_axis, dw), epilogue),
      policies...);
}

}  // namespace lowprec
