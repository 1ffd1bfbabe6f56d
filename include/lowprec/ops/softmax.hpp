// The softmax along the last axis of an array.
#pragma once

#include <cfloat>
#include <cstddef>
#include <type_traits>

#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec {
namespace detail {

template <class Team, class T>
LOWPREC_LANEWISE float largest_in(const Team& team, const T* x, index_t size) {
  typename Team::lanes largest = -FLT_MAX;
  each_in_row(team, size, are_aligned(x), [&](const auto& at) LOWPREC_INLINE {
    largest = lane::select(at.active(), lane::max(at.load(x), largest), largest);
  });
  return team_max(team, largest);
}

// The sum of e^(x - largest).
template <class Team, class T>
LOWPREC_LANEWISE float sum_of_exponentials(const Team& team, const T* x, index_t size,
                                           float largest) {
  typename Team::lanes sums = 0.0F;
  each_in_row(team, size, are_aligned(x), [&](const auto& at) LOWPREC_INLINE {
    sums = sums + lane::select(at.active(), exp_of_nonpositive(at.load(x) - largest), 0.0F);
  });
  return team_sum(team, sums);
}

// An item is a row.
template <class T>
struct softmax_kernel {
  const T* x;
  T* y;
  index_t columns;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const T* const source = x + row * columns;
    const float largest = largest_in(team, source, columns);
    if constexpr (!has_whole_form<Team>) {
      if (columns <= max_kept) return keep_exponentials(team, source, largest, y + row * columns);
    }
    const float factor = 1 / sum_of_exponentials(team, source, columns, largest);
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(y + row * columns, exp_of_nonpositive(at.load(source) - largest) * factor);
    });
  }

 private:
  // A CPU is short of arithmetic, so it keeps the exponentials of a row that fits L1.
  static constexpr index_t max_kept = 4096;

  template <class Team>
  LOWPREC_LANEWISE void keep_exponentials(const Team& team, const T* source, float largest,
                                          T* target) const {
    using lanes = typename Team::lanes;
    constexpr int width = Team::isa::width;
    lanes kept[max_kept / width];
    lanes sums = 0.0F;
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.prefetch(source, columns), at.prefetch(target, 0);
      const lanes value = exp_of_nonpositive_for<T>(at.load(source) - largest);
      kept[at.index / width] = value;
      sums = sums + lane::select(at.active(), value, 0.0F);
    });
    const float factor = 1 / team_sum(team, sums);
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(target, kept[at.index / width] * factor);
    });
  }
};

template <class T>
struct softmax_backward_kernel {
  const T* y;
  const T* dy;
  gradient_target<T> dx;
  index_t columns;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t first = row * columns;
    typename Team::lanes products = 0.0F;
    team.each(first, first + columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      products = lane::mul_add(at.load(y), at.load(dy), products);
    });
    const float mean = team_sum(team, products);
    team.each(first, first + columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      dx.put(at, at.load(y) * (at.load(dy) - mean));
    });
  }
};

template <class Exec, class T>
void run_softmax(const Exec& exec, row_shape shape, const T* x, T* y) {
  launch(exec, shape.rows, shape.columns, softmax_kernel<T>{x, y, shape.columns});
}

template <class Exec, class T>
void run_softmax_backward(const Exec& exec, row_shape shape, const T* y, const T* dy,
                          gradient_target<T> dx) {
  launch(exec, shape.rows, shape.columns, softmax_backward_kernel<T>{y, dy, dx, shape.columns});
}

}  // namespace detail

/// `y = exp(x) / sum(exp(x))` along the last axis. The arrays are contiguous, and `y` may be `x`.
template <class Exec, class T, std::size_t Rank>
void softmax(const Exec& exec, const detail::input<T, Rank>& x, const array_view<T, Rank>& y) {
  detail::check_one_shape("softmax", exec, "y", y, {"x"}, x);
  detail::run_softmax(exec, detail::row_shape::of(x), x.data(), y.data());
}

/// It reads the forward's output, not its input. `dx` may be `y` or `dy`.
template <class Exec, class Y, std::size_t Rank, class T = std::remove_const_t<Y>>
void softmax_backward(const Exec& exec, const array_view<Y, Rank>& y,
                      const detail::input<T, Rank>& dy, const detail::gradient_of<T, Rank>& dx) {
  if (!detail::check_one_shape("softmax_backward", exec, "dx", dx, {"y", "dy"}, y, dy)) return;
  detail::run_softmax_backward(exec, detail::row_shape::of(y), y.data(), dy.data(), dx.target());
}

}  // namespace lowprec
