// The four operations of `rounded`, each in the cheapest way whose result rounds as the exact one
// does.
#pragma once

#include <concepts>

#include "lowprec/number/basic_float.hpp"
#include "lowprec/number/exact.hpp"

namespace lowprec::detail {

enum class arithmetic_operator { plus, minus, times, divided_by };

template <arithmetic_operator Op, class Wide>
LOWPREC_DETAIL_SCALAR constexpr Wide in_hardware(Wide a, Wide b) {
  if constexpr (Op == arithmetic_operator::plus) return a + b;
  if constexpr (Op == arithmetic_operator::minus) return a - b;
  if constexpr (Op == arithmetic_operator::times) return a * b;
  if constexpr (Op == arithmetic_operator::divided_by) return sticky::divided(a, b);
}

// A sum that cancels exactly is -0 when rounding downward, and otherwise +0.
template <class Rounding, bool IsExact = false>
LOWPREC_DETAIL_SCALAR constexpr double sum_for(double a, double b) {
  if constexpr (std::same_as<Rounding, downward>) {
    return sticky::negated(sum_for<upward, IsExact>(sticky::negated(a), sticky::negated(b)));
  } else {
    return IsExact ? a + b : sticky::sum(a, b);
  }
}

// One operand is a `T`, and the other is a `T`, a float or a tamed double.
template <arithmetic_operator Op, class T, class Rounding, class Overflow, class A, class B>
LOWPREC_DETAIL_SCALAR constexpr auto unrounded(A a, B b) {
  using format = format_of<T>;
  constexpr bool is_noisy = std::same_as<Rounding, stochastic>;
  constexpr bool are_own = std::same_as<A, T> && std::same_as<B, T>;
  constexpr bool are_short = !std::same_as<A, double> && !std::same_as<B, double>;
  // Noise forgives a first rounding that leaves it 16 bits of fraction. Rounding to nearest
  // forgives one to twice its bits, if both operands have its own format.
  constexpr bool forgives_double = is_noisy || (are_own && std::same_as<Rounding, nearest_even>);
  // A float's own overflow would pass for an infinity that has to be kept.
  constexpr bool forgives_float =
      forgives_double && are_own && std::same_as<wide_enough<format>, float> &&
      !(is_noisy && format::mantissa_bits > 7) && !std::same_as<Overflow, saturate_keep_inf>;
  constexpr bool is_sum = Op == arithmetic_operator::plus || Op == arithmetic_operator::minus;
  constexpr bool sums_are_exact =
      are_own && codes<format>::max_exponent - codes<format>::step_exponent < 52;

  if constexpr (forgives_float) {
    return in_hardware<Op>(float{a}, float{b});
  } else if constexpr (forgives_double || (are_short && !is_sum)) {
    return in_hardware<Op>(double{a}, double{b});
  } else if constexpr (is_sum) {
    const double addend = Op == arithmetic_operator::plus ? double{b} : sticky::negated(double{b});
    return sum_for<Rounding, sums_are_exact>(double{a}, addend);
  } else if constexpr (Op == arithmetic_operator::divided_by) {
    return sticky::quotient(double{a}, double{b});
  } else if constexpr (std::same_as<A, double>) {
    return sticky::product_with_short(double{b}, a);
  } else {
    return sticky::product_with_short(double{a}, b);
  }
}

template <class T, class Operand>
LOWPREC_DETAIL_SCALAR constexpr T as_own(Operand x) {
  if constexpr (std::same_as<Operand, T>) {
    return x;
  } else {
    return round_one<T, no_saturate>(x, nearest_even{});
  }
}

// Whether the optimiser knows that `as_own` keeps this operand, as it does the 4 in `4 * x`.
template <class T, class Operand>
LOWPREC_DETAIL_SCALAR constexpr bool is_known_to_hold([[maybe_unused]] Operand x) {
#if defined(__CUDACC__)
  return std::same_as<Operand, T>;
#else
  const bool is_held = std::same_as<Operand, T> ||
                       sticky::bits_of(double{as_own<T>(x)}) == sticky::bits_of(double{x});
  return __builtin_constant_p(is_held) && is_held;
#endif
}

}  // namespace lowprec::detail
