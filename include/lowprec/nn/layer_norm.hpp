// Layer normalisation, and RMS normalisation, which is the same about a mean of zero.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <string>

#include "lowprec/nn/norm.hpp"

namespace lowprec {
namespace detail {

// Of a row times `scale`, a power of two that is 1 unless the squares would leave float's range.
struct row_statistics {
  float scale;
  float mean;
  float correction;  // what rounding took from the mean
  float rstd;        // one over the standard deviation
  float unscaled_rstd;
};

// The input, and what the forward pass found of its rows.
template <class T>
struct normalized_rows {
  const T* x;
  row_statistics* statistics;
  index_t columns;
  bool is_centred;

  template <class Cursor>
  LOWPREC_LANEWISE auto load(const Cursor& at, index_t row, row_statistics own) const {
    const auto centred = lane::mul_add(at.load(x + row * columns), own.scale, -own.mean);
    return (centred - own.correction) * own.rstd;
  }
};

// An item is a row. It is in cache after the first pass, so this is the corrected two-pass
// variance.
template <class T>
struct layer_norm_kernel {
  normalized_rows<T> rows;
  const float* gain;
  const float* bias;
  float eps;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE row_statistics measure(const Team& team, const T* x) const {
    using cursor = typename Team::cursor;
    const auto count = static_cast<float>(rows.columns);
    for (float scale = 1;;) {
      typename Team::lanes sums = 0.0F;
      team.each(0, rows.is_centred ? rows.columns : 0, [&](const cursor& at) LOWPREC_INLINE {
        sums = lane::mul_add(at.load(x), scale, sums);
      });
      const float mean = team_sum(team, sums) / count;
      typename Team::lanes squares = sums = 0.0F;
      team.each(0, rows.columns, [&](const cursor& at) LOWPREC_INLINE {
        const auto centred =
            lane::select(at.active(), lane::mul_add(at.load(x), scale, -mean), 0.0F);
        sums = sums + centred;
        squares = lane::mul_add(centred, centred, squares);
      });
      const float correction = rows.is_centred ? team_sum(team, sums) / count : 0;
      const float mean_square = team_sum(team, squares) / count;
      if (scale == 1 && !squares_are_in_range(mean_square, eps)) {
        scale = scale_for(team, x);
        continue;
      }
      const double variance = double{mean_square} - double{correction} * double{correction};
      const double squared_scale = double{scale} * double{scale};
      const float inverse = inverse_deviation(variance, double{eps} * squared_scale);
      return {scale, mean, correction, inverse,
              scale == 1 ? inverse : inverse_deviation(variance / squared_scale, eps)};
    }
  }

  // Brings the largest magnitude near 1. The exponent is odd, so the scale is never 1, and
  // `measure` tries again only once.
  template <class Team>
  LOWPREC_LANEWISE float scale_for(const Team& team, const T* x) const {
    typename Team::bits largest = 0U;
    team.each(0, rows.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      largest = lane::max(largest, lane::to_bits(lane::abs(at.load(x))));
    });
    const std::uint32_t exponent = lane::to_bits(largest_of(team, largest)) >> 23U;
    return lane::from_bits((255U - lane::min(exponent | 1U, 253U)) << 23U);
  }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using cursor = typename Team::cursor;
    const index_t columns = rows.columns;
    const row_statistics own = measure(team, rows.x + row * columns);
    if (team.leads()) rows.statistics[row] = own;
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      const auto shift = rows.is_centred ? at.load(bias) : typename Team::lanes(0.0F);
      at.store(y + row * columns, lane::mul_add(rows.load(at, row, own), at.load(gain), shift));
    });
  }
};

template <class T>
struct layer_norm_backward_kernel {
  normalized_rows<T> rows;
  const float* gain;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using cursor = typename Team::cursor;
    const index_t columns = rows.columns;
    const row_statistics own = rows.statistics[row];
    const auto d_normalized = [&](const cursor& at) LOWPREC_INLINE {
      return at.load(dy + row * columns) * at.load(gain);
    };
    typename Team::lanes sums[] = {0.0F, 0.0F};
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      sums[0] = sums[0] + d_normalized(at);
      sums[1] = lane::mul_add(d_normalized(at), rows.load(at, row, own), sums[1]);
    });
    const float on_mean =
        rows.is_centred ? team_sum(team, sums[0]) / static_cast<float>(columns) : 0;
    const float on_deviation = team_sum(team, sums[1]) / static_cast<float>(columns);
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      dx.from(row * columns)
          .put(at,
               lane::mul_add(rows.load(at, row, own), -on_deviation, d_normalized(at) - on_mean) *
                   own.unscaled_rstd);
    });
  }
};

template <class T>
struct layer_norm_parameter_sums {
  normalized_rows<T> rows;
  const T* dy;
  nn::gradient_target<float> gain;
  nn::gradient_target<float> bias;

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, index_t row, Lane& of_gain, Lane& of_bias) const {
    const Lane gradient = at.load(dy + row * rows.columns);
    of_gain = lane::mul_add(gradient, rows.load(at, row, rows.statistics[row]), of_gain);
    of_bias = of_bias + gradient;
  }

  LOWPREC_HOST_DEVICE void finish(index_t column, double of_gain, double of_bias) const {
    gain.put_one(column, static_cast<float>(of_gain));
    bias.put_one(column, static_cast<float>(of_bias));
  }
};

template <class P, class Exec>
class row_norm : public norm_layer<row_norm<P, Exec>, P, Exec> {
  using base = norm_layer<row_norm, P, Exec>;
  friend nn::layer<row_norm, P, Exec>;

 public:
  using typename base::activation;

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto [rows, columns] = this->checked_rows(x);
    const auto y = this->begin_forward(x, x.shape());
    rows_ = {this->save_input(x).data(), statistics_.shaped({rows}).data(), columns,
             this->bias().size() > 0};
    launch(this->executor(), rows, columns,
           layer_norm_kernel<activation>{rows_, this->save_weights(this->weight()).data(),
                                         this->bias().values().data(), this->eps(), y.data()});
    return this->end_forward(y);
  }

 protected:
  row_norm(const std::string& name, index_t width, float eps, bool is_centred, const Exec& exec)
      : base(name, width, eps, is_centred, exec), statistics_(exec) {}

 private:
  void propagate(const auto& dy, const auto& dx, const nn::backward_options& options) {
    const auto [rows, columns] = row_shape::of(dy);
    const layer_norm_parameter_sums<activation> sums{
        rows_, dy.data(), this->weight().target(options.weight), this->bias().target(options.bias)};
    if (!sums.gain.is_skipped() || !sums.bias.is_skipped()) this->sum_columns(rows, columns, sums);
    if (options.input == nn::write::skip) return;
    launch(this->executor(), rows, columns,
           layer_norm_backward_kernel<activation>{rows_,
                                                  this->weight().values().data(),
                                                  dy.data(),
                                                  {dx.data(), options.input == nn::write::add}});
  }

  pass_buffer<row_statistics, Exec> statistics_;
  normalized_rows<activation> rows_{};
};

}  // namespace detail

namespace nn {

struct layer_norm_settings {
  float eps = 1e-5F;
};

/// Gives each row along the last axis a mean of 0 and a variance of 1, and then a gain and a bias.
template <class P, class Exec = parallel>
class layer_norm : public detail::row_norm<P, Exec> {
 public:
  layer_norm(const std::string& name, extent width, const layer_norm_settings& settings = {},
             const Exec& exec = {})
      : detail::row_norm<P, Exec>(name, width, settings.eps, true, exec) {}
};

struct rms_norm_settings {
  float eps = FLT_EPSILON;
};

/// `y = x / sqrt(mean(x^2) + eps) * weight`, along the last axis.
template <class P, class Exec = parallel>
class rms_norm : public detail::row_norm<P, Exec> {
 public:
  rms_norm(const std::string& name, extent width, const rms_norm_settings& settings = {},
           const Exec& exec = {})
      : detail::row_norm<P, Exec>(name, width, settings.eps, false, exec) {}
};

}  // namespace nn
}  // namespace lowprec
