// Layer normalisation.
#pragma once

#include <cstddef>
#include <string>

#include "lowprec/nn/norm.hpp"

namespace lowprec {
namespace detail {

struct row_statistics {
  float mean;
  float inverse_deviation;
};

// The input, and what the forward pass found of its rows.
template <class T>
struct normalized_rows {
  const T* x;
  row_statistics* statistics;
  index_t columns;

  template <class Cursor>
  LOWPREC_LANEWISE auto load(const Cursor& at, index_t row, row_statistics own) const {
    return (at.load(x + row * columns) - own.mean) * own.inverse_deviation;
  }
};

// An item is a row. It is in cache after the first pass, so the variance can be that about the
// mean.
template <class T>
struct layer_norm_kernel {
  normalized_rows<T> rows;
  const float* gain;
  const float* bias;
  float eps;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using cursor = typename Team::cursor;
    const index_t columns = rows.columns;
    const T* const x = rows.x + row * columns;
    typename Team::lanes sums = 0.0F;
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE { sums = sums + at.load(x); });
    const float mean = team_sum(team, sums) / static_cast<float>(columns);
    sums = 0.0F;
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      const auto apart = lane::select(at.active(), at.load(x) - mean, 0.0F);
      sums = lane::mul_add(apart, apart, sums);
    });
    const row_statistics own{
        mean, inverse_deviation(team_sum(team, sums) / static_cast<float>(columns), eps)};
    if (team.leads()) rows.statistics[row] = own;
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      at.store(y + row * columns,
               lane::mul_add(rows.load(at, row, own), at.load(gain), at.load(bias)));
    });
  }
};

template <class T>
struct layer_norm_backward_kernel {
  normalized_rows<T> rows;
  const float* gain;
  const T* dy;
  gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using cursor = typename Team::cursor;
    const index_t columns = rows.columns;
    const row_statistics own = rows.statistics[row];
    const auto pull = [&](const cursor& at)
                          LOWPREC_INLINE { return at.load(dy + row * columns) * at.load(gain); };
    typename Team::lanes sums[] = {0.0F, 0.0F};
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      sums[0] = sums[0] + pull(at);
      sums[1] = lane::mul_add(pull(at), rows.load(at, row, own), sums[1]);
    });
    const float on_mean = team_sum(team, sums[0]) / static_cast<float>(columns);
    const float on_deviation = team_sum(team, sums[1]) / static_cast<float>(columns);
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      dx.from(row * columns)
          .put(at, lane::mul_add(rows.load(at, row, own), -on_deviation, pull(at) - on_mean) *
                       own.inverse_deviation);
    });
  }
};

template <class T>
struct layer_norm_parameter_sums {
  normalized_rows<T> rows;
  const T* dy;
  gradient_target<float> gain;
  gradient_target<float> bias;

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

}  // namespace detail

namespace nn {

struct layer_norm_settings {
  float eps = 1e-5F;
};

/// Gives each row along the last axis a mean of 0 and a variance of 1, and then a gain and a bias.
template <class P, class Exec = parallel>
class layer_norm : public detail::norm_layer<layer_norm<P, Exec>, P, Exec> {
  using base = detail::norm_layer<layer_norm, P, Exec>;
  friend detail::layer<layer_norm, P, Exec>;

 public:
  using typename base::activation;

  layer_norm(const std::string& name, extent width, const layer_norm_settings& settings = {},
             const Exec& exec = {})
      : base(name, width, settings.eps, exec), statistics_(0, exec) {}

  /// The result is valid until the next forward. `x` must stay as it is until the backward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x) {
    const auto [rows, columns] = this->checked_rows(x);
    const auto y = this->begin_forward(x, x.shape());
    rows_ = {x.data(), statistics_.shaped({rows}).data(), columns};
    detail::launch(
        this->executor(), rows, columns,
        detail::layer_norm_kernel<activation>{rows_, this->weight().values().data(),
                                              this->bias().values().data(), this->eps(), y.data()});
    return y;
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    this->check_beside_input(dx, rows_.x, options);
    const auto [rows, columns] = detail::row_shape::of(dy);
    if (options.weight != write::skip || options.bias != write::skip) {
      this->sum_columns(
          rows, detail::layer_norm_parameter_sums<activation>{
                    rows_, dy.data(), this->weight_target(options), this->bias_target(options)});
    }
    // Last, because dx may be the memory of the input.
    if (options.input == write::skip) return;
    detail::launch(
        this->executor(), rows, columns,
        detail::layer_norm_backward_kernel<activation>{rows_,
                                                       this->weight().values().data(),
                                                       dy.data(),
                                                       {dx.data(), options.input == write::add}});
  }

  buffer<detail::row_statistics, Exec> statistics_;
  detail::normalized_rows<activation> rows_{};
};

}  // namespace nn
}  // namespace lowprec
