// Fills arrays with a constant or with noise.
#pragma once

#include <cstddef>
#include <string_view>

#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec {
namespace detail {

enum class distribution { constant, uniform, normal };

template <class T, distribution Kind>
struct fill_body {
  T* values;
  float size;
  stochastic counters;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    using bits = typename Team::bits;
    [[maybe_unused]] const noise first(counters);
    [[maybe_unused]] const noise second(
        {counters.seed, mix(counters.stream), counters.step, counters.index});
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      if constexpr (Kind == distribution::constant) {
        at.store(values, size);
      } else if constexpr (Kind == distribution::uniform) {
        at.store(values, (odd(first.at<bits>(at.index)) - 0x1p23F) * (size * 0x1p-23F));
      } else {
        at.store(values, normal(first.at<bits>(at.index), second.at<bits>(at.index)) * size);
      }
    });
  }

  // Odd integers of 24 bits are symmetric about 2^23, and exact in a float.
  template <class Bits>
  LOWPREC_LANEWISE static auto odd(const Bits& random) {
    return lane::to_float((random >> 8) | 1U);
  }

  // Box and Muller's transform, over the half turn in which the sine takes each value once.
  template <class Bits>
  LOWPREC_LANEWISE static auto normal(const Bits& for_radius, const Bits& for_angle) {
    const auto radius = lane::sqrt(log_of_normal(odd(for_radius) * 0x1p-24F) * -2.0F);
    const auto angle = (odd(for_angle) - 0x1p23F) * (1.57079633F * 0x1p-23F);
    return radius * angle *
           polynomial(angle * angle, -1.0F / 39916800.0F, 1.0F / 362880, -1.0F / 5040, 1.0F / 120,
                      -1.0F / 6, 1.0F);
  }
};

template <distribution Kind, class Exec, class T, std::size_t Rank>
void fill_from(std::string_view operation, const Exec& exec, const array_view<T, Rank>& array,
               float size, const stochastic& counters) {
  check_element_types<T>();
  if (Kind != distribution::constant)
    check_range(operation, "the size", size, size >= 0, "at least 0");
  check_contiguous(operation, "the array", array);
  check_reach(operation, exec, "the array", array);
  launch_ranges(
      exec, array.size(),
      fill_body<T, Kind>{array.data(), size, checked_rounding(operation, exec, counters)});
}

}  // namespace detail

/// These three take contiguous arrays.
template <class Exec, class T, std::size_t Rank>
void fill(const Exec& exec, const array_view<T, Rank>& array, float value) {
  detail::fill_from<detail::distribution::constant>("fill", exec, array, value, {.step = 0});
}

/// Within plus and minus `bound`, before it is rounded to `T`. The counters choose the draw, as
/// they do for a rounding.
template <class Exec, class T, std::size_t Rank>
void fill_uniform(const Exec& exec, const array_view<T, Rank>& array, float bound,
                  const stochastic& counters = {}) {
  detail::fill_from<detail::distribution::uniform>("fill_uniform", exec, array, bound, counters);
}

/// With mean 0, cut off at 5.7 standard deviations. Back ends agree within the rounding of a float.
template <class Exec, class T, std::size_t Rank>
void fill_normal(const Exec& exec, const array_view<T, Rank>& array, float deviation,
                 const stochastic& counters = {}) {
  detail::fill_from<detail::distribution::normal>("fill_normal", exec, array, deviation, counters);
}

}  // namespace lowprec
