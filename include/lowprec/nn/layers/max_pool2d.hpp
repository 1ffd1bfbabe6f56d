// Max pooling.
#pragma once

#include <cstdint>
#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/machinery/pool_window.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec {
namespace detail {

// An item is a row of the output.
template <class T>
struct max_pool_kernel {
  pool_geometry pool;
  const T* x;
  T* y;
  std::uint16_t* winners;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t channels = pool.channels;
    const index_t row_size = pool.across.source * channels;
    const auto rows = pool.down.covered_by(row % pool.down.positions);
    const T* top = x + (row / pool.down.positions * pool.down.source + rows.first) * row_size;

    team.each_in_rows(pool.across.positions, channels, [&](index_t q) LOWPREC_INLINE {
      const auto columns = pool.across.covered_by(q);
      const T* corner = top + columns.first * channels;
      const index_t pixel = (row * pool.across.positions + q) * channels;
      return [=, this](const typename Team::cursor& at) LOWPREC_INLINE {
        typename Team::lanes best = lane::from_bits(0xff800000U);
        typename Team::bits winner = pool.tap(rows.tap, columns.tap);
        for (index_t i = 0; i < rows.count; ++i) {
          for (index_t j = 0; j < columns.count; ++j) {
            const T* const tap = corner + i * row_size + j * channels;
            at.prefetch(tap, pool.down.stride * row_size);
            const auto value = at.load(tap);
            const auto wins = value > best || lane::is_nan(value);
            best = lane::select(wins, value, best);
            winner = lane::select(
                wins, typename Team::bits(pool.tap(rows.tap + i, columns.tap + j)), winner);
          }
        }
        at.store(y + pixel, best, exact{});
        at.store_words(winners + pixel, winner);
      };
    });
  }
};

// An item is a row of the input. It gathers, so overlapping windows need no atomics.
template <class T>
struct max_pool_backward_kernel {
  pool_geometry pool;
  const T* dy;
  const std::uint16_t* winners;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t channels = pool.channels;
    const index_t row_size = pool.across.positions * channels;
    const auto rows = pool.down.positions_over(row % pool.down.source);
    const index_t top = (row / pool.down.source * pool.down.positions + rows.first) * row_size;

    team.each_in_rows(pool.across.source, channels, [&](index_t w) LOWPREC_INLINE {
      const auto columns = pool.across.positions_over(w);
      const index_t corner = top + columns.first * channels;
      const nn::gradient_target<T> target{dx.data + (row * pool.across.source + w) * channels,
                                          dx.adds};
      return [=, this](const typename Team::cursor& at) LOWPREC_INLINE {
        const auto share = [&](index_t i, index_t j) LOWPREC_INLINE {
          const index_t pixel = corner + i * row_size + j * channels;
          const auto tap =
              pool.tap(rows.tap - i * pool.down.stride, columns.tap - j * pool.across.stride);
          return lane::select(at.load_words(winners + pixel) == tap, at.load(dy + pixel), 0.0F);
        };
        if (rows.count == 1 && columns.count == 1) return target.put(at, share(0, 0), exact{});
        typename Team::lanes sum = 0.0F;
        for (index_t i = 0; i < rows.count; ++i) {
          for (index_t j = 0; j < columns.count; ++j) sum = sum + share(i, j);
        }
        target.put(at, sum);
      };
    });
  }
};

}  // namespace detail

namespace nn {

/// The largest value in each window, for `x` of shape {images, height, width, channels}. NaN wins,
/// and of equal values the first.
template <class P, class Exec = parallel>
class max_pool2d : public layer<max_pool2d<P, Exec>, P, Exec> {
  using base = layer<max_pool2d, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  max_pool2d(const std::string& name, extent2d window, const pool2d_settings& settings = {},
             const Exec& exec = {})
      : base(name, exec), window_(name, window, settings), winners_(exec) {
    if (window.height * window.width > max_taps) {
      detail::fail(name, "a window has at most ", max_taps, " elements, not ", window.height, " x ",
                   window.width);
    }
  }

  /// The result is valid until the next forward.
  template <class X>
  array_view<const activation, 4> forward(const array_view<X, 4>& x) {
    const auto pool = window_.over(this->name(), x.extent(1), x.extent(2), x.extent(3));
    const auto y = this->begin_forward(
        x, {x.extent(0), pool.down.positions, pool.across.positions, pool.channels});
    pool_ = pool;
    launch(this->executor(), y.extent(0) * y.extent(1),
           y.extent(2) * y.extent(3) * pool.down.taps * pool.across.taps,
           detail::max_pool_kernel<activation>{pool, x.data(), y.data(),
                                               winners_.shaped(y.shape()).data()});
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    window_.list_state(state.table(), this->name(), "max");
  }

 private:
  static constexpr index_t max_taps = 65536;

  void propagate(const array_view<const activation, 4>& dy, const array_view<activation, 4>& dx,
                 const backward_options& options) {
    if (options.input == write::skip) return;
    launch(
        this->executor(), dx.extent(0) * dx.extent(1), dx.extent(2) * dx.extent(3),
        detail::max_pool_backward_kernel<activation>{
            pool_, dy.data(), winners_.latest().data(), {dx.data(), options.input == write::add}});
  }

  detail::pool_window window_;
  detail::pool_geometry pool_{};
  detail::pass_buffer<std::uint16_t, Exec> winners_;
};

}  // namespace nn
}  // namespace lowprec
