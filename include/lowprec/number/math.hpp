// The functions of <cmath> that compute: in a wider type, and then rounded as the type rounds.
#pragma once

#include <cmath>
#include <complex>
#include <type_traits>

#include "lowprec/number/classify.hpp"
#include "lowprec/number/exact.hpp"
#include "lowprec/number/rounded.hpp"

namespace lowprec {
namespace detail {

// A function of several numbers gives the type of their sum.
template <class... Numbers>
using result_of = decltype((... + Numbers{}));

template <class... Numbers>
concept any_own = (own_number<Numbers> || ...) && (number<Numbers> && ...);

// What a result is computed in. Only rounding to nearest forgives a float's own rounding.
template <class Result>
struct work : std::common_type<Result, double> {};
template <>
struct work<float> : std::type_identity<float> {};
template <class Format>
struct work<basic_float<Format>> : std::type_identity<wide_enough<Format>> {};
template <class T, class Rounding, class Overflow>
struct work<rounded<T, Rounding, Overflow>> : std::type_identity<double> {};

template <class Result, class Number>
LOWPREC_HOST_DEVICE constexpr auto argument(Number x) {
  return static_cast<typename work<Result>::type>(x);
}

}  // namespace detail

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define LOWPREC_DETAIL_OF_ONE(name, result)                        \
  template <detail::own_number T>                                  \
  LOWPREC_HOST_DEVICE result name(T x) {                           \
    return static_cast<result>(std::name(detail::argument<T>(x))); \
  }

#define LOWPREC_DETAIL_OF_TWO(name, result)                                                \
  template <class A, class B>                                                              \
  requires detail::any_own<A, B> LOWPREC_HOST_DEVICE auto name(A a, B b) {                 \
    using T = detail::result_of<A, B>;                                                     \
    return static_cast<result>(std::name(detail::argument<T>(a), detail::argument<T>(b))); \
  }
// NOLINTEND(bugprone-macro-parentheses)

LOWPREC_DETAIL_OF_ONE(sqrt, T)
LOWPREC_DETAIL_OF_ONE(cbrt, T)
LOWPREC_DETAIL_OF_ONE(exp, T)
LOWPREC_DETAIL_OF_ONE(exp2, T)
LOWPREC_DETAIL_OF_ONE(expm1, T)
LOWPREC_DETAIL_OF_ONE(log, T)
LOWPREC_DETAIL_OF_ONE(log2, T)
LOWPREC_DETAIL_OF_ONE(log10, T)
LOWPREC_DETAIL_OF_ONE(log1p, T)
LOWPREC_DETAIL_OF_ONE(sin, T)
LOWPREC_DETAIL_OF_ONE(cos, T)
LOWPREC_DETAIL_OF_ONE(tan, T)
LOWPREC_DETAIL_OF_ONE(asin, T)
LOWPREC_DETAIL_OF_ONE(acos, T)
LOWPREC_DETAIL_OF_ONE(atan, T)
LOWPREC_DETAIL_OF_ONE(sinh, T)
LOWPREC_DETAIL_OF_ONE(cosh, T)
LOWPREC_DETAIL_OF_ONE(tanh, T)
LOWPREC_DETAIL_OF_ONE(asinh, T)
LOWPREC_DETAIL_OF_ONE(acosh, T)
LOWPREC_DETAIL_OF_ONE(atanh, T)
LOWPREC_DETAIL_OF_ONE(erf, T)
LOWPREC_DETAIL_OF_ONE(erfc, T)
LOWPREC_DETAIL_OF_ONE(tgamma, T)
LOWPREC_DETAIL_OF_ONE(lgamma, T)  // NOLINT(concurrency-mt-unsafe): it sets signgam, as for a float
LOWPREC_DETAIL_OF_ONE(ceil, T)
LOWPREC_DETAIL_OF_ONE(floor, T)
LOWPREC_DETAIL_OF_ONE(trunc, T)
LOWPREC_DETAIL_OF_ONE(round, T)
LOWPREC_DETAIL_OF_ONE(rint, T)
LOWPREC_DETAIL_OF_ONE(nearbyint, T)
LOWPREC_DETAIL_OF_ONE(logb, T)
LOWPREC_DETAIL_OF_ONE(ilogb, int)
LOWPREC_DETAIL_OF_ONE(lround, long)
LOWPREC_DETAIL_OF_ONE(lrint, long)
LOWPREC_DETAIL_OF_ONE(llround, long long)
LOWPREC_DETAIL_OF_ONE(llrint, long long)

LOWPREC_DETAIL_OF_TWO(pow, T)
LOWPREC_DETAIL_OF_TWO(hypot, T)
LOWPREC_DETAIL_OF_TWO(atan2, T)
LOWPREC_DETAIL_OF_TWO(fmod, T)
LOWPREC_DETAIL_OF_TWO(remainder, T)
LOWPREC_DETAIL_OF_TWO(fdim, T)
LOWPREC_DETAIL_OF_TWO(fmin, T)
LOWPREC_DETAIL_OF_TWO(fmax, T)
LOWPREC_DETAIL_OF_TWO(isless, bool)
LOWPREC_DETAIL_OF_TWO(islessequal, bool)
LOWPREC_DETAIL_OF_TWO(isgreater, bool)
LOWPREC_DETAIL_OF_TWO(isgreaterequal, bool)
LOWPREC_DETAIL_OF_TWO(islessgreater, bool)
LOWPREC_DETAIL_OF_TWO(isunordered, bool)

#undef LOWPREC_DETAIL_OF_ONE
#undef LOWPREC_DETAIL_OF_TWO

/// `a * b + c`, rounded once if the three are of our types, floats or small integers.
template <class A, class B, class C>
requires detail::any_own<A, B, C> LOWPREC_HOST_DEVICE constexpr auto fma(A a, B b, C c) {
  using T = detail::result_of<A, B, C>;
  if constexpr (std::is_floating_point_v<T>) {
    return std::fma(static_cast<T>(a), static_cast<T>(b), static_cast<T>(c));
  } else {
    const double product = detail::sticky::product(static_cast<double>(a), static_cast<double>(b));
    if constexpr (detail::wrapped_number<T>) {
      return T(detail::sum_for<typename T::rounding>(product, static_cast<double>(c)));
    } else {
      return T(detail::sticky::sum(product, static_cast<double>(c)));
    }
  }
}

template <class A, class B, class C>
requires detail::any_own<A, B, C> LOWPREC_HOST_DEVICE auto hypot(A a, B b, C c) {
  using T = detail::result_of<A, B, C>;
  const auto of_two = std::hypot(detail::argument<T>(a), detail::argument<T>(b));
  return static_cast<T>(std::hypot(of_two, detail::argument<T>(c)));
}

template <class A, class B, class C>
requires detail::any_own<A, B, C>
constexpr auto lerp(A a, B b, C t) {
  return static_cast<detail::result_of<A, B, C>>(
      std::lerp(static_cast<double>(a), static_cast<double>(b), static_cast<double>(t)));
}

template <class A, class B>
requires detail::any_own<A, B> LOWPREC_HOST_DEVICE auto remquo(A a, B b, int* quotient) {
  using T = detail::result_of<A, B>;
  return static_cast<T>(std::remquo(detail::argument<T>(a), detail::argument<T>(b), quotient));
}

template <detail::builtin_number Size, detail::own_number Sign>
LOWPREC_HOST_DEVICE auto copysign(Size size, Sign sign) {
  using T = detail::result_of<Size, Sign>;
  return static_cast<T>(std::copysign(detail::argument<T>(size), detail::argument<T>(sign)));
}

template <detail::own_number T>
LOWPREC_HOST_DEVICE T modf(T x, T* whole) {
  float exact_whole = 0;
  const float fraction = std::modf(float{x}, &exact_whole);
  *whole = T(exact_whole);
  return T(fraction);
}

template <detail::own_number T>
LOWPREC_HOST_DEVICE T frexp(T x, int* exponent) {
  return T(std::frexp(float{x}, exponent));
}

template <detail::own_number T>
LOWPREC_HOST_DEVICE T scalbln(T x, long exponent) {
  constexpr long enough = 400;  // to leave any format's range, and stay in a double's
  const auto within = static_cast<int>(lane::min(lane::max(exponent, -enough), enough));
  return T(std::ldexp(static_cast<double>(x), within));
}

template <detail::own_number T>
LOWPREC_HOST_DEVICE T scalbn(T x, int exponent) {
  return scalbln(x, exponent);
}

template <detail::own_number T>
LOWPREC_HOST_DEVICE T ldexp(T x, int exponent) {
  return scalbln(x, exponent);
}

/// Being constrained, these are preferred to the standard library's. complex.hpp has the reason.
template <detail::own_number T>
std::complex<T> operator*(const std::complex<T>& a, const std::complex<T>& b) {
  std::complex<T> result = a;
  return result *= b;
}

template <detail::own_number T>
std::complex<T> operator/(const std::complex<T>& a, const std::complex<T>& b) {
  std::complex<T> result = a;
  return result /= b;
}

}  // namespace lowprec
