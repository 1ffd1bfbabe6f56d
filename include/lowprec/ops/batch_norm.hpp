// Batch normalisation of the columns of a matrix. For images, a row is a pixel.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/norm.hpp"

namespace lowprec {

/// The rows of the {count, channels} array of floats that `batch_norm` writes for its backward.
struct batch_statistics {
  static constexpr index_t mean = 0;
  static constexpr index_t variance = 1;   ///< Unbiased, as running statistics take it.
  static constexpr index_t rstd = 2;       ///< One over the standard deviation.
  static constexpr index_t gain_rstd = 3;  ///< That times the weight.
  static constexpr index_t row_share = 4;  ///< Of one row in the mean, which is 0 in evaluation.
  static constexpr index_t count = 5;
};

struct batch_norm_options {
  float eps = 1e-5F;
  /// For evaluation: the statistics to use in place of the batch's.
  array_view<const float, 1> mean = {};
  array_view<const float, 1> variance = {};
  /// For training: statistics that move toward the batch's, by the fraction `momentum`.
  array_view<float, 1> running_mean = {};
  array_view<float, 1> running_variance = {};
  float momentum = 0.1F;
};

namespace detail {

// Moves a mean and a variance toward a batch's. A kernel does this in passing, to save a launch.
struct moving_average {
  const float* from[2] = {};
  float* to[2] = {};  // or null, to do nothing
  float momentum = 0;

  LOWPREC_HOST_DEVICE void update(index_t channel, float mean, float variance) const {
    if (to[0] == nullptr) return;
    to[0][channel] = (1 - momentum) * from[0][channel] + momentum * mean;
    to[1][channel] = (1 - momentum) * from[1][channel] + momentum * variance;
  }
};

// A job for `sum_columns`. It takes the variance of shifted data, which a large mean does not
// cancel. Each band of rows sums in float relative to its own first row, so that one outlier spoils
// no other band, and the bands merge in double.
template <class T>
struct batch_statistics_sums {
  const T* x;
  index_t rows;  // 0 in evaluation
  index_t channels;
  const float* gain;
  const float* given_mean;  // or null
  const float* given_variance;
  float eps;
  float* statistics;
  moving_average running;
  float row_share = rows > 0 ? 1 / static_cast<float>(rows) : 0;

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, index_t row, Lane& sum, Lane& squares) const {
    const index_t pivot = row & -band_rows;
    const Lane centred = at.load(x + row * channels) - at.load(x + pivot * channels);
    sum = sum + centred;
    squares = lane::mul_add(centred, centred, squares);
  }

  LOWPREC_HOST_DEVICE double element(index_t row, index_t channel) const {
    return double{float{x[row * channels + channel]}};
  }

  LOWPREC_HOST_DEVICE several_sums<double, 2> widen(index_t channel, index_t band, float sum,
                                                    float squares) const {
    const index_t first = band * band_rows;
    const index_t count = smaller(rows - first, band_rows);
    if (squares_are_in_range(squares, eps)) {
      const double shift = element(first, channel) - element(0, channel);
      const double shifted = double{sum} + static_cast<double>(count) * shift;
      return {{shifted, double{squares} + shift * (double{sum} + shifted)}};
    }
    // The squares have left the range of a float, so the band is summed again in double.
    several_sums<double, 2> again{};
    for (index_t row = first; row < first + count; ++row) {
      const double centred = element(row, channel) - element(0, channel);
      again = again + several_sums<double, 2>{{centred, centred * centred}};
    }
    return again;
  }

  LOWPREC_HOST_DEVICE void finish(index_t channel, double sum, double squares) const {
    float mean = given_mean != nullptr ? given_mean[channel] : 0;
    float unbiased = given_mean != nullptr ? given_variance[channel] : 0;
    double variance = unbiased;
    if (rows > 0) {
      const auto n = static_cast<double>(rows);
      const double spread = squares - sum * sum / n;
      mean = static_cast<float>(element(0, channel) + sum / n);
      variance = spread < 0 ? 0 : spread / n;
      unbiased = static_cast<float>(variance * n / (n - 1));
      running.update(channel, mean, unbiased);
    }
    const float rstd = inverse_deviation(variance, eps);
    float* const own = statistics + channel;
    own[batch_statistics::mean * channels] = mean;
    own[batch_statistics::variance * channels] = unbiased;
    own[batch_statistics::rstd * channels] = rstd;
    own[batch_statistics::gain_rstd * channels] = rstd * gain[channel];
    own[batch_statistics::row_share * channels] = row_share;
  }
};

template <class T>
struct batch_gradient_sums {
  const T* x;
  const T* dy;
  index_t channels;
  const float* statistics;
  gradient_target<float> gain;
  gradient_target<float> bias;
  float* terms;  // what dx subtracts: a constant for each channel, then a factor on x - mean
  moving_average running;

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, index_t row, Lane& sum, Lane& products) const {
    const Lane gradient = at.load(dy + row * channels);
    const Lane mean = at.load(statistics + batch_statistics::mean * channels);
    sum = sum + gradient;
    products = lane::mul_add(gradient, at.load(x + row * channels) - mean, products);
  }

  LOWPREC_HOST_DEVICE void finish(index_t channel, double sum, double products) const {
    const float* const own = statistics + channel;
    const float rstd = own[batch_statistics::rstd * channels];
    const float share = own[batch_statistics::row_share * channels];
    const auto of_gain = static_cast<float>(products * double{rstd});
    gain.put_one(channel, of_gain);
    bias.put_one(channel, static_cast<float>(sum));
    terms[channel] = static_cast<float>(sum) * share;
    terms[channels + channel] = of_gain * rstd * share;
    running.update(channel, own[batch_statistics::mean * channels],
                   own[batch_statistics::variance * channels]);
  }
};

// Writes y, or dx. An item is as many rows as make a chunk.
template <class T, bool IsBackward>
struct batch_norm_kernel {
  const T* x;
  const T* dy;
  row_shape shape;
  const float* statistics;
  const float* terms;  // the bias, or the terms of `batch_gradient_sums`
  gradient_target<T> target;

  LOWPREC_HOST_DEVICE index_t rows_per_item() const { return ceil_div(chunk_size, shape.columns); }

  template <class Exec>
  void run(const Exec& exec) const {
    launch(exec, ceil_div(shape.rows, rows_per_item()), chunk_size, *this);
  }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const index_t first = item * rows_per_item();
    const index_t rows = smaller(shape.rows - first, rows_per_item());
    team.each_in_rows(rows, shape.columns, [&](index_t i) LOWPREC_INLINE {
      const index_t offset = (first + i) * shape.columns;
      return [offset, this](const typename Team::cursor& at) LOWPREC_INLINE {
        const auto mean = at.load(statistics + batch_statistics::mean * shape.columns);
        const auto factor = at.load(statistics + batch_statistics::gain_rstd * shape.columns);
        const auto centred = at.load(x + offset) - mean;
        if constexpr (IsBackward) {
          const auto own =
              at.load(dy + offset) - at.load(terms) - centred * at.load(terms + shape.columns);
          target.from(offset).put(at, own * factor);
        } else {
          at.store(target.data + offset, lane::mul_add(centred, factor, at.load(terms)));
        }
      };
    });
  }
};

template <class View>
void check_training_batch(std::string_view name, const View& x) {
  if (row_shape::of(x).rows == 1)
    fail(name, "training needs more than one value in each channel, but x has shape ",
         shape_text(x));
}

template <class Exec, class T>
void run_batch_norm(const Exec& exec, index_t rows, const batch_statistics_sums<T>& job,
                    const float* bias, T* y, buffer<std::byte, Exec>& workspace) {
  sum_columns(exec, {job.rows, job.channels}, job, workspace);
  const row_shape shape{rows, job.channels};
  batch_norm_kernel<T, false>{job.x, nullptr, shape, job.statistics, bias, {y, false}}.run(exec);
}

template <class Exec, class T>
void run_batch_norm_backward(const Exec& exec, row_shape shape, const T* x, const float* statistics,
                             const T* dy, gradient_target<T> dx, gradient_target<float> of_gain,
                             gradient_target<float> of_bias, buffer<std::byte, Exec>& workspace,
                             const moving_average& running = {}) {
  const index_t used = band_floats(shape);
  float* const terms = array_in<float>(workspace, used + 2 * shape.columns) + used;
  const batch_gradient_sums<T> job{x,       dy,      shape.columns, statistics,
                                   of_gain, of_bias, terms,         running};
  sum_columns(exec, shape, job, workspace);
  if (!dx.is_skipped()) batch_norm_kernel<T, true>{x, dy, shape, statistics, terms, dx}.run(exec);
}

}  // namespace detail

/// `y = (x - mean) / sqrt(variance + eps) * weight + bias` for each column. All arrays are
/// contiguous, and `y` may be `x`. `statistics` is {batch_statistics::count, channels}.
template <class Exec, class T>
void batch_norm(const Exec& exec, const detail::input<T>& x,
                const array_view<const float, 1>& weight, const array_view<const float, 1>& bias,
                const array_view<T, 2>& y, const array_view<float, 2>& statistics,
                buffer<std::byte, Exec>& workspace, const batch_norm_options& options = {}) {
  constexpr std::string_view name = "batch_norm";
  detail::check_element_types<T>();
  const auto [rows, channels] = x.shape();
  const auto& [eps, mean, variance, running_mean, running_variance, momentum] = options;
  detail::check_at_least(name, "the width", channels, 1);
  detail::check_not_negative(name, "eps", eps);
  detail::check_fraction(name, "momentum", momentum);
  detail::dense_arguments call(name, exec);
  call.reads("x", x);
  call.reads("the weight", weight, {channels});
  call.reads("the bias", bias, {channels});
  const bool is_training = !detail::is_given(mean) && !detail::is_given(variance);
  if (is_training) {
    detail::check_training_batch(name, x);
  } else {
    call.reads("the mean", mean, {channels});
    call.reads("the variance", variance, {channels});
  }
  if (detail::is_given(running_mean) || detail::is_given(running_variance)) {
    if (!is_training)
      detail::fail(name,
                   "pass mean and variance for evaluation, or "
                   "running_mean and running_variance for training, not both");
    call.writes("the running mean", running_mean, {channels});
    call.writes("the running variance", running_variance, {channels});
  }
  call.writes("y", y, x.shape(), {"x"});
  call.writes("the statistics", statistics, {batch_statistics::count, channels});
  const detail::moving_average running{{running_mean.data(), running_variance.data()},
                                       {running_mean.data(), running_variance.data()},
                                       momentum};
  detail::run_batch_norm(exec, rows,
                         {x.data(), is_training ? rows : 0, channels, weight.data(), mean.data(),
                          variance.data(), eps, statistics.data(), running},
                         bias.data(), y.data(), workspace);
}

/// `statistics` tells it the weight, and whether the forward was in training. `dx` may be `dy`.
template <class Exec, class X, class T = std::remove_const_t<X>>
void batch_norm_backward(const Exec& exec, const array_view<X, 2>& x,
                         const array_view<const float, 2>& statistics, const detail::input<T>& dy,
                         const std::type_identity_t<norm_gradients<T>>& gradients,
                         buffer<std::byte, Exec>& workspace) {
  detail::check_element_types<T>();
  const index_t channels = x.extent(1);
  const auto& [dx, d_weight, d_bias] = gradients;
  detail::check_at_least("batch_norm_backward", "the width", channels, 1);
  detail::dense_arguments call("batch_norm_backward", exec);
  call.reads("x", x);
  call.reads("the statistics", statistics, {batch_statistics::count, channels});
  call.reads("dy", dy, x.shape());
  call.writes("dx", dx, x.shape(), {"dy"});
  call.writes("the weight's gradient", d_weight, {channels});
  call.writes("the bias's gradient", d_bias, {channels});
  detail::run_batch_norm_backward(exec, detail::row_shape::of(x), x.data(), statistics.data(),
                                  dy.data(), dx.target(), d_weight.target(), d_bias.target(),
                                  workspace);
}

}  // namespace lowprec
