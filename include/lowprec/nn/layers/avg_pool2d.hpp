// Average pooling.
#pragma once

#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/machinery/pool_window.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec {
namespace detail {

// Each pixel of the target is a sum over a rectangle of the source: forwards its window, and
// backwards the windows that lie over it. An item is a row of the target.
template <class T>
struct average_pool_kernel {
  pool_geometry pool;
  bool is_backward;
  const T* source;
  nn::gradient_target<T> target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t channels = pool.channels;
    const index_t row_size = read(pool.across) * channels;
    const auto rows = under(pool.down, row % written(pool.down));
    const T* const top =
        source + (row / written(pool.down) * read(pool.down) + rows.first) * row_size;
    const auto taps = static_cast<float>(pool.down.taps * pool.across.taps);

    team.each_in_rows(written(pool.across), channels, [&](index_t column) LOWPREC_INLINE {
      const auto columns = under(pool.across, column);
      const auto pixel = target.from((row * written(pool.across) + column) * channels);
      return [=](const typename Team::cursor& at) LOWPREC_INLINE {
        typename Team::lanes sum = 0.0F;
        for (index_t i = 0; i < rows.count; ++i) {
          for (index_t j = 0; j < columns.count; ++j) {
            sum = sum + at.load(top + i * row_size + (columns.first + j) * channels);
          }
        }
        pixel.put(at, sum / taps);
      };
    });
  }

  LOWPREC_HOST_DEVICE index_t read(const pool_axis& axis) const {
    return is_backward ? axis.positions : axis.source;
  }
  LOWPREC_HOST_DEVICE index_t written(const pool_axis& axis) const {
    return is_backward ? axis.source : axis.positions;
  }
  LOWPREC_HOST_DEVICE pool_axis::span under(const pool_axis& axis, index_t place) const {
    return is_backward ? axis.positions_over(place) : axis.covered_by(place);
  }
};

}  // namespace detail

namespace nn {

/// The mean of each window, for `x` of shape {images, height, width, channels}. Padding counts as
/// zeros.
template <class P, class Exec = parallel>
class avg_pool2d : public layer<avg_pool2d<P, Exec>, P, Exec> {
  using base = layer<avg_pool2d, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  avg_pool2d(const std::string& name, extent2d window, const pool2d_settings& settings = {},
             const Exec& exec = {})
      : base(name, exec), window_(name, window, settings) {}

  /// The result is valid until the next forward.
  template <class X>
  array_view<const activation, 4> forward(const array_view<X, 4>& x) {
    const auto pool = window_.over(this->name(), x.extent(1), x.extent(2), x.extent(3));
    const auto y = this->begin_forward(
        x, {x.extent(0), pool.down.positions, pool.across.positions, pool.channels});
    pool_ = pool;
    average(x, y, false, false);
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    window_.list_state(state.table(), this->name(), "mean");
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input != write::skip) average(dy, dx, true, options.input == write::add);
  }

  void average(const array_view<const activation, 4>& source,
               const array_view<activation, 4>& target, bool is_backward, bool adds) const {
    const index_t rows = target.extent(0) * target.extent(1);
    launch(this->executor(), rows,
           detail::larger(source.size(), target.size()) / detail::larger(rows, 1),
           detail::average_pool_kernel<activation>{
               pool_, is_backward, source.data(), {target.data(), adds}});
  }

  detail::pool_window window_;
  detail::pool_geometry pool_{};
};

}  // namespace nn
}  // namespace lowprec
