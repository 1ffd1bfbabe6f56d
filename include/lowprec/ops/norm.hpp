// Layer and RMS normalisation of the rows of a matrix, with the residual sum that may come before.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/checks.hpp"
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
  array_view<T, 2> dx = {};
  array_view<float, 1> weight = {};
  array_view<float, 1> bias = {};
  bool accumulate = false;  ///< Adds to `weight` and `bias`.
};

namespace detail {

// The checks of one call, whose arrays are all dense.
template <class Exec>
struct norm_checks {
  std::string_view operation;
  const Exec& exec;

  template <class T, std::size_t Rank>
  void read(std::string_view name, const array_view<T, Rank>& array,
            const index_t (&shape)[Rank]) const {
    check_shape(operation, name, array, shape);
    check_contiguous(operation, name, array);
    check_reach(operation, exec, name, array);
  }

  template <class T, std::size_t Rank, class... Others>
  void written(std::string_view name, const array_view<T, Rank>& array,
               const index_t (&shape)[Rank], const Others&... others) const {
    read(name, array, shape);
    (detail::check_apart(operation, name, array, "another argument", others), ...);
  }
};

template <class T, std::size_t Rank>
bool is_given(const array_view<T, Rank>& array) {
  return array.data() != nullptr;
}

template <bool IsCentred, class Exec, class T>
void checked_norm(std::string_view name, const Exec& exec, const array_view<const T, 2>& x,
                  const array_view<const float, 1>& weight, const array_view<const float, 1>& bias,
                  float eps, const array_view<T, 2>& y,
                  const array_view<row_statistics, 1>& statistics,
                  const norm_residual<T>& residual) {
  check_element_types<T>();
  const norm_checks<Exec> check{name, exec};
  const auto [rows, columns] = x.shape();
  const auto& [branch, sum] = residual;
  check_at_least(name, "the width", columns, 1);
  check_not_negative(name, "eps", eps);
  check.read("x", x, x.shape());
  check.read("the weight", weight, {columns});
  if (IsCentred) check.read("the bias", bias, {columns});
  check.written("y", y, x.shape(), x, weight, bias, statistics, branch, sum);
  check.written("the statistics", statistics, {rows}, x, weight, bias, branch, sum);
  if (is_given(branch) || is_given(sum)) {
    check.read("the branch", branch, x.shape());
    check.written("the sum", sum, x.shape(), weight, bias);
    check_in_place_or_apart(name, sum, x);
    check_in_place_or_apart(name, sum, branch);
  }
  launch(exec, rows, columns,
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
  const norm_checks<Exec> check{name, exec};
  const auto [rows, columns] = x.shape();
  const auto& [dx, d_weight, d_bias, adds] = gradients;
  check_at_least(name, "the width", columns, 1);
  check.read("x", x, x.shape());
  check.read("the weight", weight, {columns});
  check.read("the statistics", statistics, {rows});
  check.read("dy", dy, x.shape());
  if (is_given(dx)) check.written("dx", dx, x.shape(), x, weight, statistics, dy);
  if (is_given(d_weight))
    check.written("the weight's gradient", d_weight, {columns}, x, weight, statistics, dy, dx);
  if (is_given(d_bias)) {
    if (!IsCentred) fail(name, "there is no bias to take a gradient");
    check.written("the bias's gradient", d_bias, {columns}, x, weight, statistics, dy, dx,
                  d_weight);
  }
  if (is_given(d_skip)) {
    check.read("d_skip", d_skip, x.shape());
    if (is_given(dx)) check_in_place_or_apart(name, dx, d_skip);
  }
  find_norm_gradients(exec,
                      row_norm_backward_kernel<T, IsCentred>{x.data(),
                                                             {rows, columns},
                                                             weight.data(),
                                                             statistics.data(),
                                                             dy.data(),
                                                             d_skip.data(),
                                                             dx.data(),
                                                             {}},
                      {d_weight.data(), adds}, {d_bias.data(), adds}, workspace);
}

// A matrix to read, whose type another argument decides.
template <class T>
using matrix_of = std::type_identity_t<array_view<const T, 2>>;

}  // namespace detail

/// `y = (x - mean) / sqrt(variance + eps) * weight + bias` for each row. All arrays are contiguous.
template <class Exec, class T>
void layer_norm(const Exec& exec, const detail::matrix_of<T>& x,
                const array_view<const float, 1>& weight, const array_view<const float, 1>& bias,
                float eps, const array_view<T, 2>& y,
                const array_view<row_statistics, 1>& statistics,
                const norm_residual<T>& residual = {}) {
  detail::checked_norm<true>("layer_norm", exec, x, weight, bias, eps, y, statistics, residual);
}

/// `y = x / sqrt(mean(x^2) + eps) * weight` for each row. All arrays are contiguous.
template <class Exec, class T>
void rms_norm(const Exec& exec, const detail::matrix_of<T>& x,
              const array_view<const float, 1>& weight, float eps, const array_view<T, 2>& y,
              const array_view<row_statistics, 1>& statistics,
              const norm_residual<T>& residual = {}) {
  detail::checked_norm<false>("rms_norm", exec, x, weight, {}, eps, y, statistics, residual);
}

/// `x` is what was normalised, which is the sum if there was a residual. `d_skip` is added to `dx`,
/// and may be `dx` itself. `workspace` grows to what is needed.
template <class Exec, class X, class T = std::remove_const_t<X>>
void layer_norm_backward(const Exec& exec, const array_view<X, 2>& x,
                         const array_view<const float, 1>& weight,
                         const array_view<const row_statistics, 1>& statistics,
                         const detail::matrix_of<T>& dy,
                         const std::type_identity_t<norm_gradients<T>>& gradients,
                         buffer<std::byte, Exec>& workspace,
                         const detail::matrix_of<T>& d_skip = {}) {
  detail::checked_norm_backward<true, Exec, T>("layer_norm_backward", exec, x, weight, statistics,
                                               dy, gradients, workspace, d_skip);
}

/// The same for `rms_norm`, which has no bias.
template <class Exec, class X, class T = std::remove_const_t<X>>
void rms_norm_backward(const Exec& exec, const array_view<X, 2>& x,
                       const array_view<const float, 1>& weight,
                       const array_view<const row_statistics, 1>& statistics,
                       const detail::matrix_of<T>& dy,
                       const std::type_identity_t<norm_gradients<T>>& gradients,
                       buffer<std::byte, Exec>& workspace,
                       const detail::matrix_of<T>& d_skip = {}) {
  detail::checked_norm_backward<false, Exec, T>("rms_norm_backward", exec, x, weight, statistics,
                                                dy, gradients, workspace, d_skip);
}

}  // namespace lowprec
