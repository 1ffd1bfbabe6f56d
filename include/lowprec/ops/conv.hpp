// Two-dimensional convolution and its two backward passes.
//
//   x: N, H, W, C     w: K, R, S, C / groups     y: N, P, Q, K
//
// It is cross-correlation, as in PyTorch. To an epilogue, y and dx have a row per pixel and a
// column per channel, and dw has a row per filter.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <tuple>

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

enum class conv_pass { forward, backward_data, backward_weights };

// Each pass reads two tensors, a and b, and writes a third, c.
struct conv_roles {
  std::string_view operation;
  std::string_view names[3];
  std::size_t x;  // which of the three is x or its gradient
  std::size_t w;
  std::size_t y;
};

constexpr conv_roles roles_in(conv_pass pass) {
  constexpr conv_roles all[] = {{"conv2d", {"x", "w", "y"}, 0, 1, 2},
                                {"conv2d_backward_data", {"dy", "w", "dx"}, 2, 1, 0},
                                {"conv2d_backward_weights", {"x", "dy", "dw"}, 0, 2, 1}};
  return all[static_cast<int>(pass)];
}

template <class X, class W>
conv_geometry checked_geometry(std::string_view operation, const X& x, const W& w,
                               const conv2d_options& options) {
  const index_t groups = options.groups;
  check_at_least(operation, "groups", groups, 1);
  if (w.extent(0) % groups != 0 || x.extent(3) % groups != 0 ||
      x.extent(3) / groups != w.extent(3)) {
    fail(operation, "the channels of input ", shape_text(x), " and weights ", shape_text(w),
         " do not make ", groups,
         " group(s); the input must be N,H,W,C and the weights K,R,S,C/groups, with K a multiple "
         "of groups");
  }
  return {checked_window(operation, "height", x.extent(1), w.extent(1), options.stride.height,
                         options.padding.height, options.dilation.height),
          checked_window(operation, "width", x.extent(2), w.extent(2), options.stride.width,
                         options.padding.width, options.dilation.width),
          groups};
}

template <conv_pass Pass, class... Tensors>
conv_geometry checked_pass(const conv2d_options& options, const Tensors&... tensors) {
  constexpr conv_roles roles = roles_in(Pass);
  const auto& x = std::get<roles.x>(std::tie(tensors...));
  const auto& w = std::get<roles.w>(std::tie(tensors...));
  const conv_geometry geometry = checked_geometry(roles.operation, x, w, options);
  check_shape(
      roles.operation, roles.names[roles.y], std::get<roles.y>(std::tie(tensors...)),
      {x.extent(0), geometry.vertical.positions, geometry.horizontal.positions, w.extent(0)});
  return geometry;
}

template <class T>
concept conv_operand = operand_of_rank<T, 4> ||(is_scaled<T>&& T::rank == 4);

// Checks a pass and runs it. The weights are in panels if `prepack` has laid them out.
template <conv_pass Pass, class Matmul, class Exec, class A, class B, class C, class Epilogue,
          class... Policies>
void convolve(const Exec& exec, const A& left, const B& right, bool w_in_panels,
              const array_view<C, 4>& c, const conv2d_options& options, const Epilogue& epilogue,
              const Policies&... policies) {
  constexpr conv_roles roles = roles_in(Pass);
  constexpr std::string_view name = roles.operation;
  constexpr bool is_wgrad = Pass == conv_pass::backward_weights;
  const index_t pixels = c.extent(1) * c.extent(2);
  if constexpr (either_scaled<A, B>) {
    const line_scales of_a =
        checked_scales(name, exec, roles.names[0], left, is_wgrad ? no_axis : 0, c, pixels);
    const line_scales of_b = checked_scales(name, exec, roles.names[1], right,
                                            Pass == conv_pass::forward ? 0 : no_axis, c);
    // The rows of dw come from dy, which is b.
    convolve<Pass, Matmul>(
        exec, values_of(left), values_of(right), w_in_panels, c, options,
        detail::rescaled(is_wgrad ? of_b : of_a, is_wgrad ? of_a : of_b, epilogue), policies...);
  } else {
    check_element_types<C>();
    const auto a = readable(left);
    const auto b = readable(right);
    const conv_geometry geometry = checked_pass<Pass>(options, a, b, c);
    detail::check_operand(name, exec, roles.names[0], a, roles.names[2], c);
    detail::check_operand(name, exec, roles.names[1], b, roles.names[2], c);
    const index_t columns = (is_wgrad ? pixels : 1) * c.extent(3);
    const auto stage = checked_output_stage(name, exec, c, columns, epilogue, policies...);
    if (c.size() > 0)
      backend_for<Matmul, Exec>::template conv2d<Pass>(exec, geometry, a, b, c, stage, w_in_panels);
  }
}

}  // namespace detail

/// The shape that `conv2d` needs its output to have.
template <class X, class W>
std::array<index_t, 4> conv2d_output_shape(const array_view<X, 4>& x, const array_view<W, 4>& w,
                                           const conv2d_options& options = {}) {
  const auto geometry = detail::checked_geometry("conv2d", x, w, options);
  return {x.extent(0), geometry.vertical.positions, geometry.horizontal.positions, w.extent(0)};
}

/// `y = epilogue(x correlated with w)`, summed in fp32 and rounded once. In all three passes, an
/// operand may be `scaled`. It has one scale along an axis that is summed over.
template <class Matmul = as_stored, class Exec, detail::conv_operand X, detail::conv_operand W,
          class Y, class Epilogue = axpby, class Rounding = nearest_even,
          class Overflow = no_saturate>
void conv2d(const Exec& exec, const X& x, const W& w, const array_view<Y, 4>& y,
            const conv2d_options& options = {}, const Epilogue& epilogue = {},
            const Rounding& rounding = {}, Overflow overflow = {}) {
  detail::convolve<detail::conv_pass::forward, Matmul>(exec, x, w, false, y, options, epilogue,
                                                       rounding, overflow);
}

/// The gradient `dx` of the input, from the gradient `dy` of the output.
template <class Matmul = as_stored, class Exec, detail::conv_operand Y, detail::conv_operand W,
          class X, class Epilogue = axpby, class Rounding = nearest_even,
          class Overflow = no_saturate>
void conv2d_backward_data(const Exec& exec, const Y& dy, const W& w, const array_view<X, 4>& dx,
                          const conv2d_options& options = {}, const Epilogue& epilogue = {},
                          const Rounding& rounding = {}, Overflow overflow = {}) {
  detail::convolve<detail::conv_pass::backward_data, Matmul>(exec, dy, w, false, dx, options,
                                                             epilogue, rounding, overflow);
}

/// The gradient `dw` of the weights, from the input and the gradient `dy` of the output.
template <class Matmul = as_stored, class Exec, detail::conv_operand X, detail::conv_operand Y,
          class W, class Epilogue = axpby, class Rounding = nearest_even,
          class Overflow = no_saturate>
void conv2d_backward_weights(const Exec& exec, const X& x, const Y& dy, const array_view<W, 4>& dw,
                             const conv2d_options& options = {}, const Epilogue& epilogue = {},
                             const Rounding& rounding = {}, Overflow overflow = {}) {
  detail::convolve<detail::conv_pass::backward_weights, Matmul>(exec, x, dy, false, dw, options,
                                                                epilogue, rounding, overflow);
}

}  // namespace lowprec
