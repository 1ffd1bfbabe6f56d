// Keeps what an optimizer stores finite. All of it works on bits, so -ffast-math cannot remove it.
#pragma once

#include <cstdint>

#include "lowprec/number/limits.hpp"
#include "lowprec/ops/machinery/cursor.hpp"

namespace lowprec::detail {

// Clamps to the magnitude that has the bits `largest`. NaN becomes that magnitude too.
template <class Lane>
LOWPREC_LANEWISE Lane clamp_bits(const Lane& x, std::uint32_t largest) {
  const auto bits = lane::to_bits(x);
  return lane::from_bits(lane::min(bits & 0x7fffffffU, largest) | (bits & 0x80000000U));
}

// The same for a result of arithmetic, which is no signalling NaN, and which may be flushed.
template <class Lane>
LOWPREC_LANEWISE Lane clamp_result(const Lane& x, std::uint32_t largest) {
  if constexpr (requires { &Lane::min_magnitude; }) {
    return Lane::min_magnitude(x, lane::from_bits(largest));
  } else {
    return clamp_bits(x, largest);
  }
}

template <class T, class Lane>
LOWPREC_LANEWISE Lane clamp_to_finite(const Lane& x) {
  constexpr auto largest = lane::to_bits(decode<format_of<T>>(codes<format_of<T>>::largest));
  return clamp_result(x, largest);
}

// Stores any results as finite values.
template <class Cursor, class T, class Rounding = nearest_even>
LOWPREC_LANEWISE void store_finite(const Cursor& at, T* array, const typename Cursor::lanes& values,
                                   const Rounding& rounding = {}) {
  at.store(array, clamp_to_finite<T>(values), rounding, within_range{});
}

template <class Lane>
LOWPREC_LANEWISE auto same_bits(const Lane& a, const Lane& b) {
  return lane::to_bits(a) == lane::to_bits(b);
}

template <class Lane>
LOWPREC_LANEWISE Lane finite_or_zero(const Lane& x) {
  return lane::select(lane::is_finite(x), x, 0.0F);
}

template <class Lane>
LOWPREC_LANEWISE auto magnitude_bits(const Lane& x) {
  return lane::to_bits(x) & 0x7fffffffU;
}

inline constexpr std::uint32_t largest_float = 0x7f7fffffU;
inline constexpr std::uint32_t largest_master = 0x7f7f7fffU;  // that rounds to a finite bfloat16

}  // namespace lowprec::detail
