// Results as "sticky" doubles, which every format rounds as it would the exact result. What a
// double cannot hold is kept as an odd last bit, which is enough to tell a tie from a near miss.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/core/config.hpp"
#include "lowprec/number/format.hpp"
#include "lowprec/number/lane.hpp"

namespace lowprec::detail::sticky {

LOWPREC_HOST_DEVICE constexpr std::uint64_t bits_of(double x) {
  return __builtin_bit_cast(std::uint64_t, x);
}

LOWPREC_HOST_DEVICE constexpr std::uint64_t magnitude_of(double x) {
  return bits_of(x) & codes<binary64>::magnitude;
}

LOWPREC_HOST_DEVICE constexpr bool is_finite(double x) {
  return magnitude_of(x) < codes<binary64>::overflow;
}

// Whether it has at most 25 significant bits, as every value and every tie of a format has.
LOWPREC_HOST_DEVICE constexpr bool is_short(double x) { return bits_of(x) << 36U == 0; }

// From the nearest double and anything with the sign of `exact - nearest`.
LOWPREC_DETAIL_SCALAR constexpr double of(double nearest, double residual) {
  const auto bit = [](bool is_set) { return static_cast<std::uint64_t>(is_set); };
  const std::uint64_t is_inexact = bit(is_finite(nearest)) & bit(magnitude_of(residual) != 0);
  const std::uint64_t overshot =
      (bits_of(nearest) ^ bits_of(residual)) >> 63U & is_inexact & bit(magnitude_of(nearest) != 0);
  return __builtin_bit_cast(double, (bits_of(nearest) - overshot) | is_inexact);
}

template <class T>
LOWPREC_HOST_DEVICE constexpr double of(T x) {
  if constexpr (std::integral<T> && sizeof(T) == 8) {
    const bool negative = std::is_signed_v<T> && static_cast<std::int64_t>(x) < 0;
    auto size = negative ? 0 - static_cast<std::uint64_t>(x) : static_cast<std::uint64_t>(x);
    constexpr std::uint64_t excess = (1U << 11U) - 1;
    if ((size >> 53U) != 0) size = (size | ((size & excess) + excess)) & ~excess;
    return negative ? -static_cast<double>(size) : static_cast<double>(size);
  } else if constexpr (sizeof(T) > sizeof(double)) {
    constexpr double huge = 0x1p1000;
    if (x > huge && x / 2 < x) return huge;
    if (x < -huge && x / 2 > x) return -huge;
    const auto nearest = static_cast<double>(x);
    return of(nearest, (x > nearest ? 1 : 0) - (x < nearest ? 1 : 0));
  } else {
    return static_cast<double>(x);
  }
}

// Brings an operand so near that no result leaves a double's range. Beside a float, it still
// overflows or vanishes as it would have.
LOWPREC_DETAIL_SCALAR constexpr double tamed(double x) {
  const std::uint64_t size = magnitude_of(x);
  const std::uint64_t near = lane::min(lane::max(size, bits_of(0x1p-400)), bits_of(0x1p400));
  const bool is_ordinary = size - 1 < codes<binary64>::overflow - 1;
  return __builtin_bit_cast(double, bits_of(x) + (is_ordinary ? near - size : 0));
}

// Keeps -ffast-math from cancelling a rounding error that is being measured.
template <class Wide>
LOWPREC_HOST_DEVICE constexpr Wide as_computed(Wide x) {
#if (defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)) && \
    !defined(__CUDA_ARCH__)
  if (!__builtin_is_constant_evaluated()) [&] { asm volatile("" : "+m"(x)); }();
#endif
  return x;
}

// By its bits, because -ffast-math ignores the sign of a zero.
LOWPREC_DETAIL_SCALAR constexpr double negated(double x) {
  return __builtin_bit_cast(double, bits_of(x) ^ codes<binary64>::sign);
}

// A true division, where fast math would multiply by a reciprocal.
template <class Wide>
LOWPREC_DETAIL_SCALAR constexpr Wide divided(Wide a, Wide b) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::same_as<Wide, float>) {
    if (!__builtin_is_constant_evaluated()) return __fdiv_rn(a, b);
  }
#endif
  return a / as_computed(b);
}

// Knuth's sum: its error is exactly a double.
LOWPREC_DETAIL_SCALAR constexpr double sum(double a, double b) {
  const double nearest = as_computed(a + b);
  if (__builtin_is_constant_evaluated() && !is_finite(nearest)) return nearest;
  const double of_b = as_computed(nearest - a);
  const double of_a = as_computed(nearest - of_b);
  return of(nearest, as_computed(a - of_a) + as_computed(b - of_b));
}

// Of short operands a product is exact, and a quotient or a root is short only if it is exact.

LOWPREC_HOST_DEVICE constexpr double product(double a, double b) {
  const double nearest = a * b;
  if ((is_short(a) && is_short(b)) || !is_finite(nearest)) return nearest;
  return of(nearest, __builtin_fma(a, b, -nearest));
}

// Dekker's product, for a `short_one` that is short. It needs no fused multiply-add, which may be a
// call.
LOWPREC_DETAIL_SCALAR constexpr double product_with_short(double short_one, double other) {
#if defined(__CUDA_ARCH__)
  return product(short_one, other);  // nvcc could fuse away the rounding that is measured
#else
  const double nearest = as_computed(short_one * other);
  if (__builtin_is_constant_evaluated() && !is_finite(nearest)) return nearest;
  const double high = __builtin_bit_cast(double, bits_of(other) >> 27U << 27U);
  return of(nearest, as_computed(as_computed(short_one * high) - nearest) +
                         as_computed(short_one * as_computed(other - high)));
#endif
}

LOWPREC_HOST_DEVICE constexpr double quotient(double a, double b) {
  const double nearest = divided(a, b);
  if ((is_short(a) && is_short(b)) || !is_finite(nearest) || !is_finite(b)) return nearest;
  return of(nearest, __builtin_fma(-nearest, b, a) * b);
}

}  // namespace lowprec::detail::sticky
