// Layer and RMS normalisation of the rows of a matrix, with the residual sum that may come before.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/machinery/dense_arguments.hpp"
#include "lowprec/ops/norm_kernels.hpp"

namespace lowprec {

/// Makes a norm write `sum = x + branch`, and normalise that. `sum` may be `x` or `branch`.
template <class T>
struct norm_residual {
  array_view<const T, 2> branch = {};
  array_view<T, 2> sum = {};
};

/// What a norm's backward writes. It skips each that is left out.
template <class T>
struct norm_gradients {
  gradient_view<T, 2> dx = {};
  gradient_view<float, 1> weight = {};
  gradient_view<float, 1> bias = {};
};

namespace detail {

template <bool IsCentred, class Exec, class T>
void checked_norm(std::string_view name, const Exec& exec, const array_view<const T, 2>& x,
                  const array_view<const float, 1>& weight, const array_view<const float, 1>& bias,
                  float eps, const array_view<T, 2>& y,
                  const array_view<row_statistics, 1>& statistics,
                  const norm_residual<T>& residual) {
  check_element_types<T>();
  const auto [rows, columns] = x.shape();
  const auto& [branch, sum] = residual;
  check_at_least(name, "the width", columns, 1);
  check_not_negative(name, "eps", eps);
  dense_arguments call(name, exec);
  call.reads("x", x);
  call.reads("the weight", weight, {columns});
  if (IsCentred) call.reads("the bias", bias, {columns});
  if (is_given(branch) || is_given(sum)) {
    call.reads("the branch", branch, x.shape());
    call.writes("the sum", sum, x.shape(), {"x", "the branch"});
  }
  call.writes("y", y, x.shape());
  call.writes("the statistics", statistics, {rows});
  run_norm(
      exec, rows,
      row_norm_kernel<T, IsCentred>{x.data(), branch.data(), sum.data(), columns, weight.data(),
                                    bias.data(), eps, y.data(), statistics.data()});
}

template <bool IsCentred, class Exec, class T>
void checked_norm_backward(std::string_view name, const Exec& exec, const array_view<const T, 2>& x,
                           const array_view<const float, 1>& weight,
                           const array_view<const row_statistics, 1>& statistics,
                           const array_view<const T, 2>& dy, const norm_gradients<T>& gradients,
                           buffer<std::byte, Exec>& workspace,
                           const array_view<const T, 2>& d_skip) {
  check_element_types<T>();
  const auto [rows, columns] = x.shape();
  const auto& [dx, d_weight, d_bias] = gradients;
  check_at_least(name, "the width", columns, 1);
  if (!IsCentred && !d_bias.is_skipped()) fail(name, "there is no bias, so leave out its gradient");
  if (is_given(d_skip) && dx.accumulates)
    fail(name, "pass d_skip or accumulate_into(dx), not both");
  dense_arguments call(name, exec);
  call.reads("x", x);
  call.reads("the weight", weight, {columns});
  call.reads("the statistics", statistics, {rows});
  call.reads("dy", dy, x.shape());
  if (is_given(d_skip)) call.reads("d_skip", d_skip, x.shape());
  call.writes("dx", dx, x.shape(), {"d_skip"});
  call.writes("the weight's gradient", d_weight, {columns});
  call.writes("the bias's gradient", d_bias, {columns});
  run_norm_backward<IsCentred>(exec, {rows, columns}, x.data(), weight.data(), statistics.data(),
                               dy.data(), d_skip.data(), dx.target(), d_weight.target(),
                               d_bias.target(), workspace);
}

}  // namespace detail

/// `y = (x - mean) / sqrt(variance + eps) * weight + bias` for each row. All arrays are contiguous.
template <class Exec, class T>
void layer_norm(const Exec& exec, const detail::input<T>& x,
                const array_view<const float, 1>& weight, const array_view<const float, 1>& bias,
                float eps, const array_view<T, 2>& y,
                const array_view<row_statistics, 1>& statistics,
                const norm_residual<T>& residual = {}) {
  detail::checked_norm<true>("layer_norm", exec, x, weight, bias, eps, y, statistics, residual);
}

/// `y = x / sqrt(mean(x^2) + eps) * weight` for each row. All arrays are contiguous.
template <class Exec, class T>
void rms_norm(const Exec& exec, const detail::input<T>& x, const array_view<const float, 1>& weight,
              float eps, const array_view<T, 2>& y, const array_view<row_statistics, 1>& statistics,
              const norm_residual<T>& residual = {}) {
  detail::checked_norm<false>("rms_norm", exec, x, weight, {}, eps, y, statistics, residual);
}

/// `x` is what was normalised, which is the sum if there was a residual. `d_skip` is added to `dx`,
/// and may be `dx` itself. `workspace` grows to what is needed.
template <class Exec, class X, class T = std::remove_const_t<X>>
void layer_norm_backward(const Exec& exec, const array_view<X, 2>& x,
                         const array_view<const float, 1>& weight,
                         const array_view<const row_statistics, 1>& statistics,
                         const detail::input<T>& dy,
                         const std::type_identity_t<norm_gradients<T>>& gradients,
                         buffer<std::byte, Exec>& workspace, const detail::input<T>& d_skip = {}) {
  detail::checked_norm_backward<true, Exec, T>("layer_norm_backward", exec, x, weight, statistics,
                                               dy, gradients, workspace, d_skip);
}

/// The same for `rms_norm`, which has no bias.
template <class Exec, class X, class T = std::remove_const_t<X>>
void rms_norm_backward(const Exec& exec, const array_view<X, 2>& x,
                       const array_view<const float, 1>& weight,
                       const array_view<const row_statistics, 1>& statistics,
                       const detail::input<T>& dy,
                       const std::type_identity_t<norm_gradients<T>>& gradients,
                       buffer<std::byte, Exec>& workspace, const detail::input<T>& d_skip = {}) {
  detail::checked_norm_backward<false, Exec, T>("rms_norm_backward", exec, x, weight, statistics,
                                                dy, gradients, workspace, d_skip);
}

}  // namespace lowprec
