// The softmax along the last axis of an array.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/ops/machinery/one_shape.hpp"
#include "lowprec/ops/machinery/softmax_rows.hpp"

namespace lowprec {
namespace detail {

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
    const float factor = 1 / sum_of_exponentials(team, source, columns, largest);
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(y + row * columns, exp_of_nonpositive(at.load(source) - largest) * factor);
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

}  // namespace detail

/// `y = exp(x) / sum(exp(x))` along the last axis. The arrays are contiguous, and `y` may be `x`.
template <class Exec, class T, std::size_t Rank>
void softmax(const Exec& exec, const detail::input<T, Rank>& x, const array_view<T, Rank>& y) {
  detail::check_one_shape("softmax", exec, "y", y, {"x"}, x);
  const auto [rows, columns] = detail::row_shape::of(x);
  launch(exec, rows, columns, detail::softmax_kernel<T>{x.data(), y.data(), columns});
}

/// It reads the forward's output, not its input. `dx` may be `y` or `dy`.
template <class Exec, class Y, std::size_t Rank, class T = std::remove_const_t<Y>>
void softmax_backward(const Exec& exec, const array_view<Y, Rank>& y,
                      const detail::input<T, Rank>& dy, const detail::gradient_of<T, Rank>& dx) {
  if (!detail::check_one_shape("softmax_backward", exec, "dx", dx, {"y", "dy"}, y, dy)) return;
  const auto [rows, columns] = detail::row_shape::of(y);
  launch(exec, rows, columns,
         detail::softmax_backward_kernel<T>{y.data(), dy.data(), dx.target(), columns});
}

}  // namespace lowprec
