// The loss for regression.
#pragma once

#include <cstddef>
#include <string_view>

#include "lowprec/ops/machinery/band_sums.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"

namespace lowprec {
namespace detail {

// It keeps the differences in float, because in half their squares overflow from 256 on.
template <class T, class Target>
struct squared_error_body {
  const T* predictions;
  const Target* targets;
  float* errors;
  float* chunk_sums;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    typename Team::lanes squares = 0.0F;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto error = at.load(predictions) - at.load(targets);
      at.store(errors, error);
      squares = lane::mul_add(error, error, squares);
    });
    const float sum = team_sum(team, squares);
    if (team.leads()) chunk_sums[begin / chunk_size] = sum;
  }
};

// A job for `column_totals_kernel`, to which the chunks' sums are one column.
struct mean_of_total {
  index_t size;
  float* mean;

  LOWPREC_HOST_DEVICE void finish(index_t /*column*/, double total) const {
    *mean = static_cast<float>(total / static_cast<double>(larger(size, 1)));
  }
};

template <class T>
struct error_gradient_body {
  const float* errors;
  index_t size;
  gradient_scale scale;
  gradient_target<T> gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const float weight = 2 * scale.share_of(size);
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      gradient.put(at, at.load(errors) * weight);
    });
  }
};

template <class Exec, class T, class Target>
void run_mean_squared_error(const Exec& exec, index_t size, const T* predictions,
                            // NOLINTNEXTLINE(readability-non-const-parameter): kernels write them
                            const Target* targets, float* errors, float* loss,
                            buffer<std::byte, Exec>& workspace) {
  const index_t chunks = ceil_div(size, chunk_size);
  auto* const sums = array_in<float>(workspace, chunks);
  launch_ranges(exec, size, squared_error_body<T, Target>{predictions, targets, errors, sums});
  launch(exec, 1, chunks, column_totals_kernel<mean_of_total>{{size, loss}, chunks, 1, sums});
}

template <class Exec, class T>
void run_mean_squared_error_backward(const Exec& exec, index_t size, const float* errors,
                                     const gradient_scale& scale, gradient_target<T> gradient) {
  launch_ranges(exec, size, error_gradient_body<T>{errors, size, scale, gradient});
}

}  // namespace detail

/// Writes the mean over all elements of `(prediction - target)^2` to `loss`, in the executor's
/// memory. It is 0 for no elements. `errors` gets the differences, which are all that the backward
/// needs. The arrays are contiguous and have one shape. The inputs may have any element types.
template <class Exec, class Prediction, class Target>
void mean_squared_error(const Exec& exec, const array_view<Prediction, 2>& predictions,
                        const array_view<Target, 2>& targets, const array_view<float, 2>& errors,
                        float* loss, buffer<std::byte, Exec>& workspace) {
  detail::check_element_types<float, Prediction, Target>();
  detail::dense_arguments call("mean_squared_error", exec);
  call.reads("the predictions", predictions);
  call.reads("the targets", targets, predictions.shape());
  call.writes("the errors", errors, predictions.shape(), {"the predictions", "the targets"});
  call.writes("the loss", view(loss, 1), {1});
  detail::run_mean_squared_error(exec, errors.size(), predictions.data(), targets.data(),
                                 errors.data(), loss, workspace);
}

/// The gradient of `scale` times the loss. `d_predictions` is a view or a `gradient_view` of any
/// element type, and may be `errors` itself.
template <class Exec, class Gradient = gradient_view<float, 2>>
void mean_squared_error_backward(const Exec& exec, const array_view<const float, 2>& errors,
                                 const gradient_scale& scale, const Gradient& d_predictions) {
  constexpr std::string_view name = "mean_squared_error_backward";
  detail::check_element_types<typename Gradient::element_type>();
  detail::check_reach(name, exec, "the scale", scale.pointer);
  const gradient_view output(d_predictions);
  detail::dense_arguments call(name, exec);
  call.reads("the errors", errors);
  if (!call.writes("d_predictions", output, errors.shape(), {"the errors"})) return;
  detail::run_mean_squared_error_backward(exec, errors.size(), errors.data(), scale,
                                          output.target());
}

}  // namespace lowprec
