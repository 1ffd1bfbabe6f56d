// Doubles that are hard to round, and ways to compare them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "support/arrays.hpp"

namespace test {

// Numbers of few bits, over the range of every narrow format and beyond it. Two in three are moved
// by a last bit of `Wide`, so a tie becomes a near miss that rounding twice would get wrong.
template <class Wide>
vector<Wide> near_misses(index_t count) {
  using limits = std::numeric_limits<Wide>;
  vector<Wide> values = {0,
                         -Wide{0},
                         limits::infinity(),
                         -limits::infinity(),
                         limits::quiet_NaN(),
                         limits::max(),
                         -limits::denorm_min()};
  random draw(77);
  while (std::ssize(values) < count) {
    const index_t digits = draw.between(1, 25);
    const index_t exponent = draw.one_in(4) ? draw.between(-155, 126) : draw.between(-28, 18);
    const auto few = static_cast<double>(draw.between(-(1 << digits), 1 << digits));
    const auto x = static_cast<Wide>(std::ldexp(few, static_cast<int>(exponent - digits)));
    values.push_back(std::nextafter(x, draw.one_in(3) ? x : (draw.one_in(2) ? 2 * x : 0)));
  }
  return values;
}

// Any NaN is as good as another.
template <class A, class B>
bool same_doubles(const A& a, const B& b) {
  return std::ranges::equal(a, b, [](double x, double y) {
    return (std::isnan(x) && std::isnan(y)) ||
           std::bit_cast<std::uint64_t>(x) == std::bit_cast<std::uint64_t>(y);
  });
}

// What `cast` makes of each value, with the noise that an array's element has.
template <class T, class Values, class Rounding, class Overflow = lp::no_saturate>
std::vector<T> cast_each(const Values& values, Rounding rounding, Overflow overflow = {}) {
  std::vector<T> results;
  for (const auto x : values) {
    results.push_back(lp::cast<T>(x, rounding, overflow));
    if constexpr (std::is_same_v<Rounding, lp::stochastic>) ++rounding.index;
  }
  return results;
}

// The index crosses 2^32 inside a register.
inline constexpr lp::stochastic some_noise{.seed = 1, .step = 3, .index = (1ULL << 32U) - 1003};

}  // namespace test
