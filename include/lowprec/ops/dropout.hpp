// Dropout. No mask is stored: it is a function of counters, so the backward draws it again.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"
#include "lowprec/ops/machinery/dropout_mask.hpp"

namespace lowprec {
namespace detail {

template <class T>
struct dropout_body {
  const T* source;
  gradient_target<T> target;
  float rate;
  stochastic counters;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const dropout_mask mask(rate, counters);
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      target.put(at, at.load(source) * mask.factors(at));
    });
  }
};

// The backward is the same as the forward.
template <class Exec, class T>
void run_dropout(const Exec& exec, index_t size, const T* source, gradient_target<T> target,
                 float rate, const stochastic& mask) {
  launch_ranges(exec, size, dropout_body<T>{source, target, rate, mask});
}

}  // namespace detail

/// Zeroes each element with probability `rate`, and divides the rest by `1 - rate`. The arrays are
/// contiguous, and `y` may be `x`. Returns the counters of the mask that it drew, for the backward.
/// If the step is a pointer, a CPU returns its value. A GPU cannot read it without waiting, so it
/// returns the pointer, and that step must stay the same until the backward.
template <class Exec, class T, std::size_t Rank>
stochastic dropout(const Exec& exec, const detail::input<T, Rank>& x, const array_view<T, Rank>& y,
                   float rate, const stochastic& noise) {
  detail::check_fraction("dropout", "the rate", rate);
  detail::check_one_shape("dropout", exec, "y", y, {"x"}, x);
  // An evaluation at a rate of 0 uses up no fresh noise, so it does not change the training masks.
  stochastic mask = rate > 0 ? detail::checked_rounding("dropout", exec, noise) : noise;
  if (detail::backend<Exec>::is_host_memory && mask.step.is_given()) mask.step = mask.step.value();
  detail::run_dropout(exec, x.size(), x.data(), {y.data(), false}, rate, mask);
  return mask;
}

/// `rate` is the forward's, and `mask` is what the forward returned. `dx` may be `dy`.
template <class Exec, class Dy, std::size_t Rank, class T = std::remove_const_t<Dy>>
void dropout_backward(const Exec& exec, const array_view<Dy, Rank>& dy,
                      const detail::gradient_of<T, Rank>& dx, float rate, const stochastic& mask) {
  constexpr const char* name = "dropout_backward";
  detail::check_fraction(name, "the rate", rate);
  if (rate > 0 && detail::wants_fresh_noise(mask))
    detail::fail(name, "these counters would draw a new mask; pass those that dropout returned");
  detail::check_reach(name, exec, "the mask's step", mask.step.source());
  if (!detail::check_one_shape(name, exec, "dx", dx, {"dy"}, dy)) return;
  detail::run_dropout(exec, dy.size(), dy.data(), dx.target(), rate, mask);
}

}  // namespace lowprec
