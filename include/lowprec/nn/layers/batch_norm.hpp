// Batch normalisation.
#pragma once

#include <cstddef>
#include <string>

#include "lowprec/nn/machinery/norm.hpp"
#include "lowprec/train/optimizer/running_statistics.hpp"

namespace lowprec {
namespace detail {

// An array of floats, one for each channel, under each of these names.
struct channel_arrays {
  enum name {
    running_mean,
    running_variance,
    proposed_mean,  // what the next applied step keeps: passes that had a backward
    proposed_variance,
    pending_mean,  // those, and the training forwards since the last backward
    pending_variance,
    batch_variance,  // unbiased
    mean,            // this and the next two as the latest forward used them
    rstd,            // one over the standard deviation
    gain_rstd,       // that times the gain
    on_mean,         // the gradient's terms through the batch's mean, and through its deviation
    on_deviation,
    count
  };

  float* first;
  index_t channels;

  LOWPREC_HOST_DEVICE float* operator[](name which) const { return first + which * channels; }
};

LOWPREC_HOST_DEVICE inline float moving_average(float running, float sample, float momentum) {
  return (1 - momentum) * running + momentum * sample;
}

// The variance of shifted data, which a large mean does not cancel. Each band of rows sums in float
// relative to its own first row, so that one outlier spoils no other band, and the bands merge in
// double. In evaluation `rows` is 0.
template <class T>
struct batch_statistics_sums {
  using array = channel_arrays::name;

  const T* x;
  channel_arrays of;
  const float* gain;
  index_t rows;
  float eps;
  float momentum;
  bool has_pending;

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, index_t row, Lane& sum, Lane& squares) const {
    const index_t pivot = row & -band_rows;
    const Lane centred = at.load(x + row * of.channels) - at.load(x + pivot * of.channels);
    sum = sum + centred;
    squares = lane::mul_add(centred, centred, squares);
  }

  LOWPREC_HOST_DEVICE double element(index_t row, index_t channel) const {
    return double{float{x[row * of.channels + channel]}};
  }

  LOWPREC_HOST_DEVICE sum_pair widen(index_t channel, index_t band, float sum,
                                     float squares) const {
    const index_t first = band * band_rows;
    const index_t count = smaller(rows - first, band_rows);
    if (squares_are_in_range(squares, eps)) {
      const double shift = element(first, channel) - element(0, channel);
      const double shifted = double{sum} + static_cast<double>(count) * shift;
      return {shifted, double{squares} + shift * (double{sum} + shifted)};
    }
    sum_pair again;
    for (index_t row = first; row < first + count; ++row) {
      const double centred = element(row, channel) - element(0, channel);
      again = again + sum_pair{centred, centred * centred};
    }
    return again;
  }

  LOWPREC_HOST_DEVICE void finish(index_t channel, double sum, double squares) const {
    float mean = of[array::running_mean][channel];
    double variance = of[array::running_variance][channel];
    if (rows > 0) {
      const auto n = static_cast<double>(rows);
      const double spread = squares - sum * sum / n;
      mean = static_cast<float>(element(0, channel) + sum / n);
      variance = spread < 0 ? 0 : spread / n;
      of[array::batch_variance][channel] = static_cast<float>(variance * n / (n - 1));
      const auto advance = [&](array pending, array proposed, float sample) {
        of[pending][channel] =
            moving_average(of[has_pending ? pending : proposed][channel], sample, momentum);
      };
      advance(array::pending_mean, array::proposed_mean, mean);
      advance(array::pending_variance, array::proposed_variance,
              of[array::batch_variance][channel]);
    }
    of[array::mean][channel] = mean;
    of[array::rstd][channel] = inverse_deviation(variance, eps);
    of[array::gain_rstd][channel] = of[array::rstd][channel] * gain[channel];
  }
};

template <class T>
struct batch_gradient_sums {
  using array = channel_arrays::name;

  const T* x;
  const T* dy;
  channel_arrays of;
  float share;     // of one row in the statistics
  float momentum;  // 0 unless this backward proposes its batch's statistics
  nn::gradient_target<float> gain;
  nn::gradient_target<float> bias;

  template <class Cursor, class Lane>
  LOWPREC_LANEWISE void add(const Cursor& at, index_t row, Lane& sum, Lane& products) const {
    const Lane gradient = at.load(dy + row * of.channels);
    sum = sum + gradient;
    products = lane::mul_add(gradient, at.load(x + row * of.channels) - at.load(of[array::mean]),
                             products);
  }

  LOWPREC_HOST_DEVICE void finish(index_t channel, double sum, double products) const {
    const float rstd = of[array::rstd][channel];
    const auto of_gain = static_cast<float>(products * double{rstd});
    gain.put_one(channel, of_gain);
    bias.put_one(channel, static_cast<float>(sum));
    of[array::on_mean][channel] = static_cast<float>(sum) * share;
    of[array::on_deviation][channel] = of_gain * rstd * share;
    if (momentum == 0) return;
    const auto propose = [&](array running, array sample) {
      of[running][channel] = moving_average(of[running][channel], of[sample][channel], momentum);
    };
    propose(array::proposed_mean, array::mean);
    propose(array::proposed_variance, array::batch_variance);
  }
};

// Writes y, or dx if it is given `dy`. An item is as many rows as make a chunk.
template <class T, bool Backward>
struct batch_norm_kernel {
  using array = channel_arrays::name;

  const T* x;
  const T* dy;
  channel_arrays of;
  const float* bias;
  index_t rows;
  nn::gradient_target<T> target;

  LOWPREC_HOST_DEVICE index_t rows_per_item() const { return ceil_div(chunk_size, of.channels); }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const index_t first = item * rows_per_item();
    team.each_in_rows(
        smaller(rows - first, rows_per_item()), of.channels, [&](index_t i) LOWPREC_INLINE {
          return [offset = (first + i) * of.channels,
                  this](const typename Team::cursor& at) LOWPREC_INLINE {
            const auto centred = at.load(x + offset) - at.load(of[array::mean]);
            if constexpr (Backward) {
              const auto own = at.load(dy + offset) - at.load(of[array::on_mean]) -
                               centred * at.load(of[array::on_deviation]);
              target.from(offset).put(at, own * at.load(of[array::gain_rstd]));
            } else {
              at.store(target.data + offset,
                       lane::mul_add(centred, at.load(of[array::gain_rstd]), at.load(bias)));
            }
          };
        });
  }
};

}  // namespace detail

namespace nn {

struct batch_norm_settings {
  float eps = 1e-5F;
  float momentum = 0.1F;  ///< A batch's weight in the running statistics.
};

/// Gives each channel, along the last axis, a mean of 0 and a variance of 1 over all other axes,
/// and then a gain and a bias. Outside training it takes the running statistics for the batch's.
template <class P, class Exec = parallel>
class batch_norm : public detail::norm_layer<batch_norm<P, Exec>, P, Exec> {
  using base = detail::norm_layer<batch_norm, P, Exec>;
  using array = detail::channel_arrays::name;
  friend layer<batch_norm, P, Exec>;

 public:
  using typename base::activation;

  batch_norm(const std::string& name, extent channels, const batch_norm_settings& settings = {},
             const Exec& exec = {})
      : base(name, channels, settings.eps, true, exec),
        momentum_(settings.momentum),
        arrays_(exec) {
    detail::check_range(name, "momentum", momentum_, momentum_ >= 0 && momentum_ <= 1,
                        "from 0 to 1");
    of_ = {arrays_.for_writing({array::count, channels}).data(), channels};
    fill(exec, whole(array::running_variance), 1);
    fill(exec, whole(array::proposed_variance), 1);
    for (auto* parameter : {&this->weight(), &this->bias()})
      parameter->record().statistics = {statistic(0), statistic(1)};
  }

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x,
                                             phase now = phase::training) {
    const index_t rows = this->checked_rows(x).rows;
    if (now == phase::training && rows == 1) {
      detail::fail(this->name(),
                   "training needs more than one value in each channel, but x has shape ",
                   detail::shape_text(x));
    }
    const auto y = this->begin_forward(x, x.shape(), now);
    const float* const gain = this->save_weights(this->weight()).data();
    x_ = this->save_input(x).data();
    measured_rows_ = now == phase::training ? rows : 0;
    const bool counts = measured_rows_ > 0 && !detail::is_recomputing;
    this->sum_columns(
        measured_rows_, of_.channels,
        detail::batch_statistics_sums<activation>{x_, of_, gain, measured_rows_, this->eps(),
                                                  counts ? momentum_ : 0, has_pending_});
    has_pending_ = has_pending_ || counts;
    normalize<false>(rows, nullptr, {y.data(), false});
    return this->end_forward(y);
  }

  /// Also registers the running statistics, which then change when that optimizer applies a step.
  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    for_each_statistic([&](const std::string& name, const detail::running_statistic& each) {
      optimizer.add_statistics(name, view(each.committed, each.size),
                               view(each.proposed, each.size));
    });
    base::add_to(optimizer, group...);
  }

  /// Makes all training passes so far count now, the latest ones that had no backward included.
  void keep_statistics() {
    for (const int i : {0, 1}) {
      float* const proposed = statistic(i).proposed.data();
      const float* const latest =
          has_pending_ ? of_[array::pending_mean] + i * of_.channels : proposed;
      launch(this->executor(), 1, of_.channels,
             detail::keep_kernel{{statistic(i).committed.data(), proposed, of_.channels}, latest});
    }
    has_pending_ = false;
  }

  array_view<const float, 1> running_mean() const { return whole(array::running_mean); }
  array_view<const float, 1> running_variance() const { return whole(array::running_variance); }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    base::list_state(state);
    for_each_statistic([&](const std::string& name, const detail::running_statistic& each) {
      each.list_state(state.table(), this->executor(), name);
    });
    state.table().after_loading.emplace_back([this] { has_pending_ = false; });
  }

 private:
  array_view<float, 1> whole(array which) const { return view(of_[which], of_.channels); }

  // The mean and then the variance, under PyTorch's names.
  detail::attached_statistic statistic(int i) const {
    if (i == 0) return {".running_mean", whole(array::running_mean), whole(array::proposed_mean)};
    return {".running_var", whole(array::running_variance), whole(array::proposed_variance)};
  }

  template <class F>
  void for_each_statistic(const F& f) const {
    for (const auto& [suffix, committed, proposed] : {statistic(0), statistic(1)})
      f(this->name() + suffix, {committed.data(), proposed.data(), of_.channels});
  }

  template <bool Backward>
  void normalize(index_t rows, const activation* dy, gradient_target<activation> target) const {
    const detail::batch_norm_kernel<activation, Backward> kernel{
        x_, dy, of_, this->bias().values().data(), rows, target};
    launch(this->executor(), detail::ceil_div(rows, kernel.rows_per_item()), detail::chunk_size,
           kernel);
  }

  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    const index_t rows = detail::row_shape::of(dy).rows;
    const float share = measured_rows_ > 0 ? 1 / static_cast<float>(measured_rows_) : 0;
    const bool proposes = measured_rows_ > 0 && this->is_first_backward();
    this->sum_columns(
        rows, of_.channels,
        detail::batch_gradient_sums<activation>{x_, dy.data(), of_, share, proposes ? momentum_ : 0,
                                                this->weight().target(options.weight),
                                                this->bias().target(options.bias)});
    if (proposes) has_pending_ = false;
    // With no optimizer of ours, no step will commit them.
    if (proposes && arrays_.record()->optimizers == 0) keep_statistics();
    if (options.input == write::skip) return;
    normalize<true>(rows, dy.data(), {dx.data(), options.input == write::add});
  }

  float momentum_;
  detail::tracked_buffer<float, Exec> arrays_;
  detail::channel_arrays of_{};
  const activation* x_ = nullptr;
  index_t measured_rows_ = 0;
  bool has_pending_ = false;
};

}  // namespace nn
}  // namespace lowprec
