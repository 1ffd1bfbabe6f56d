// Max and average pooling of images, which are contiguous and {images, height, width, channels}.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "lowprec/core/divisor.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"
#include "lowprec/ops/machinery/window.hpp"

namespace lowprec {

struct pool2d_options {
  extent2d window;
  extent2d stride = {0, 0};   ///< 0 for the window's own size.
  extent2d padding = {0, 0};  ///< At most half of the window.
};

namespace detail {

struct pool_axis : window_axis {
  // Neighbouring coordinates or positions, and the first one's offset within the window.
  struct span {
    index_t first;
    index_t count;
    index_t tap;
  };
  detail::divisor by_stride;

  LOWPREC_HOST_DEVICE index_t length(bool of_input) const { return of_input ? source : positions; }

  LOWPREC_HOST_DEVICE span covered_by(index_t position) const {
    const index_t start = position * stride - padding;
    const index_t first = larger(start, 0);
    return {first, smaller(start + taps, source) - first, first - start};
  }

  LOWPREC_HOST_DEVICE span positions_over(index_t coordinate) const {
    const index_t padded = coordinate + padding;
    const index_t first = by_stride.quotient(larger(padded - taps + stride, 0));
    return {first, smaller(by_stride.quotient(padded) + 1, positions) - first,
            padded - first * stride};
  }
};

struct pool_geometry {
  pool_axis down;
  pool_axis across;
  index_t channels;
  index_t pooled[4];  // the output's shape

  // The number that records which element of a window won.
  LOWPREC_HOST_DEVICE std::uint32_t tap(index_t row, index_t column) const {
    return static_cast<std::uint32_t>(row * across.taps + column);
  }
};

inline pool_geometry checked_pool(std::string_view name, const index_t (&x)[4],
                                  const pool2d_options& options, bool is_max = false) {
  const auto along = [&](std::string_view axis, index_t source, extent extent2d::*side) {
    const index_t taps = options.window.*side;
    const index_t stride = options.stride.*side == 0 ? options.window.*side : options.stride.*side;
    const index_t padding = options.padding.*side;
    const window_axis window = checked_window(name, axis, source, taps, stride, padding, 1);
    if (source == 0) fail(name, "the ", axis, " of the input must not be 0");
    if (2 * padding > taps)
      fail(name, "along the ", axis, ", the padding ", padding,
           " must be at most half of the window ", taps);
    return pool_axis{window, divisor(stride)};
  };
  const pool_axis down = along("height", x[1], &extent2d::height);
  const pool_axis across = along("width", x[2], &extent2d::width);
  if (is_max && down.taps * across.taps > 65536)  // a winner's number has 16 bits
    fail(name, "a window has at most 65536 elements, not ", extent_text(options.window));
  return {down, across, x[3], {x[0], down.positions, across.positions, x[3]}};
}

// The pixel that is being written, and the rectangle of pixels that it is made from.
struct pool_patch {
  index_t pixel;
  pool_axis::span rows;
  pool_axis::span columns;
  index_t corner;
  index_t row_size;
};

// An item is a row of what is written. A forward gathers from each pixel's window, and a backward
// from the windows that lie over the pixel, so that overlapping windows need no atomics.
template <bool IsBackward, class Job>
struct pool_kernel {
  pool_geometry pool;
  Job job;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const auto under = [](const pool_axis& axis, index_t place) LOWPREC_INLINE {
      return IsBackward ? axis.positions_over(place) : axis.covered_by(place);
    };
    const index_t height = pool.down.length(IsBackward);
    const index_t width = pool.across.length(IsBackward);
    const index_t row_size = pool.across.length(!IsBackward) * pool.channels;
    const auto rows = under(pool.down, row % height);
    const index_t top = (row / height * pool.down.length(!IsBackward) + rows.first) * row_size;
    team.each_in_rows(width, pool.channels, [&](index_t column) LOWPREC_INLINE {
      const auto columns = under(pool.across, column);
      const pool_patch patch{(row * width + column) * pool.channels, rows, columns,
                             top + columns.first * pool.channels, row_size};
      return [=, this](const auto& at) LOWPREC_INLINE { job(at, pool, patch); };
    });
  }
};

template <bool IsBackward, class Exec, class Job>
void run_pool(const Exec& exec, const pool_geometry& pool, const Job& job) {
  const index_t reads = IsBackward ? 1 : pool.down.taps * pool.across.taps;
  launch(exec, pool.pooled[0] * pool.down.length(IsBackward),
         pool.across.length(IsBackward) * pool.channels * reads,
         pool_kernel<IsBackward, Job>{pool, job});
}

template <class T>
struct max_pool_job {
  const T* x;
  T* y;
  std::uint16_t* winners;  // or null

  template <class Cursor>
  LOWPREC_LANEWISE void operator()(const Cursor& at, const pool_geometry& pool,
                                   const pool_patch& patch) const {
    const auto& [pixel, rows, columns, corner, row_size] = patch;
    typename Cursor::lanes best = lane::from_bits(0xff800000U);
    typename Cursor::bits winner = pool.tap(rows.tap, columns.tap);
    for (index_t i = 0; i < rows.count; ++i) {
      const T* from = x + corner + i * row_size;
      std::uint32_t tap = pool.tap(rows.tap + i, columns.tap);
      for (index_t j = 0; j < columns.count; ++j, ++tap, from += pool.channels) {
        at.prefetch(from, pool.down.stride * row_size);
        const auto value = at.load(from);
        const auto wins = value > best || lane::is_nan(value);
        best = lane::select(wins, value, best);
        winner = lane::select(wins, typename Cursor::bits(tap), winner);
      }
    }
    at.store(y + pixel, best, exact{});
    if (winners != nullptr) at.store_words(winners + pixel, winner);
  }
};

template <class T>
struct max_pool_backward_job {
  const std::uint16_t* winners;
  const T* dy;
  gradient_target<T> dx;

  template <class Cursor>
  LOWPREC_LANEWISE void operator()(const Cursor& at, const pool_geometry& pool,
                                   const pool_patch& patch) const {
    const auto share = [&](index_t from, std::uint32_t tap) LOWPREC_INLINE {
      return lane::select(at.load_words(winners + from) == tap, at.load(dy + from), 0.0F);
    };
    const auto& [pixel, rows, columns, corner, row_size] = patch;
    if (rows.count == 1 && columns.count == 1) [[likely]]
      return dx.from(pixel).put(at, share(corner, pool.tap(rows.tap, columns.tap)), exact{});
    typename Cursor::lanes sum = 0.0F;
    for (index_t i = 0; i < rows.count; ++i) {
      index_t from = corner + i * row_size;
      std::uint32_t tap = pool.tap(rows.tap - i * pool.down.stride, columns.tap);
      for (index_t j = 0; j < columns.count; ++j, from += pool.channels) {
        sum = sum + share(from, tap);
        tap -= static_cast<std::uint32_t>(pool.across.stride);
      }
    }
    dx.from(pixel).put(at, sum);
  }
};

// It serves both passes.
template <class T>
struct avg_pool_job {
  const T* source;
  gradient_target<T> target;

  template <class Cursor>
  LOWPREC_LANEWISE void operator()(const Cursor& at, const pool_geometry& pool,
                                   const pool_patch& patch) const {
    typename Cursor::lanes sum = 0.0F;
    for (index_t i = 0; i < patch.rows.count; ++i) {
      for (index_t j = 0; j < patch.columns.count; ++j)
        sum = sum + at.load(source + patch.corner + i * patch.row_size + j * pool.channels);
    }
    target.from(patch.pixel).put(at, sum / static_cast<float>(pool.down.taps * pool.across.taps));
  }
};

}  // namespace detail

/// The shape that either kind of pooling needs its output to have.
template <class X>
std::array<index_t, 4> pool2d_output_shape(const array_view<X, 4>& x,
                                           const pool2d_options& options) {
  return std::to_array(detail::checked_pool("pool2d", x.shape(), options).pooled);
}

/// The largest value in each window. NaN wins, and of equal values the first. `winners` has the
/// shape of `y`, and tells the backward where each value came from. Inference may pass `{}`.
template <class Exec, class T>
void max_pool2d(const Exec& exec, const detail::input<T, 4>& x, const array_view<T, 4>& y,
                const array_view<std::uint16_t, 4>& winners, const pool2d_options& options) {
  detail::check_element_types<T>();
  const auto pool = detail::checked_pool("max_pool2d", x.shape(), options, true);
  detail::dense_arguments call("max_pool2d", exec);
  call.reads("x", x);
  call.writes("y", y, pool.pooled);
  if (detail::is_given(winners)) call.writes("the array of winners", winners, pool.pooled);
  detail::run_pool<false>(exec, pool, detail::max_pool_job<T>{x.data(), y.data(), winners.data()});
}

template <class Exec, class Dy, class T = std::remove_const_t<Dy>>
void max_pool2d_backward(const Exec& exec, const array_view<const std::uint16_t, 4>& winners,
                         const array_view<Dy, 4>& dy, const detail::gradient_of<T, 4>& dx,
                         const pool2d_options& options) {
  detail::check_element_types<T>();
  if (dx.is_skipped()) return;
  const auto pool = detail::checked_pool("max_pool2d_backward", dx.values.shape(), options, true);
  detail::dense_arguments call("max_pool2d_backward", exec);
  call.reads("the array of winners", winners, pool.pooled);
  call.reads("dy", dy, pool.pooled);
  call.writes("dx", dx, dx.values.shape());
  detail::run_pool<true>(exec, pool,
                         detail::max_pool_backward_job<T>{winners.data(), dy.data(), dx.target()});
}

/// The mean of each window. Padding counts as zeros.
template <class Exec, class T>
void avg_pool2d(const Exec& exec, const detail::input<T, 4>& x, const array_view<T, 4>& y,
                const pool2d_options& options) {
  detail::check_element_types<T>();
  const auto pool = detail::checked_pool("avg_pool2d", x.shape(), options);
  detail::dense_arguments call("avg_pool2d", exec);
  call.reads("x", x);
  call.writes("y", y, pool.pooled);
  detail::run_pool<false>(exec, pool, detail::avg_pool_job<T>{x.data(), {y.data(), false}});
}

template <class Exec, class Dy, class T = std::remove_const_t<Dy>>
void avg_pool2d_backward(const Exec& exec, const array_view<Dy, 4>& dy,
                         const detail::gradient_of<T, 4>& dx, const pool2d_options& options) {
  detail::check_element_types<T>();
  if (dx.is_skipped()) return;
  const auto pool = detail::checked_pool("avg_pool2d_backward", dx.values.shape(), options);
  detail::dense_arguments call("avg_pool2d_backward", exec);
  call.reads("dy", dy, pool.pooled);
  call.writes("dx", dx, dx.values.shape());
  detail::run_pool<true>(exec, pool, detail::avg_pool_job<T>{dy.data(), dx.target()});
}

}  // namespace lowprec
