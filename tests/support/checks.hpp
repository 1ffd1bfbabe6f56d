// Assertions that many tests share.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>

#include "lowprec/core/error.hpp"
#include "lowprec/numbers.hpp"

namespace lp = lowprec;

namespace test {

inline constexpr float infinity = std::bit_cast<float>(0x7f800000U);
inline constexpr float nan = std::bit_cast<float>(0x7fc00000U);

// The message of the lp::error that `f` throws.
template <class F>
std::string error_of(const F& f) {
  try {
    f();
  } catch (const lp::error& failure) {
    return failure.what();
  }
  return "nothing was thrown";
}

// Any NaN is as good as another.
template <class T>
bool same_number(T a, T b) {
  return (lp::lane::is_nan(float{a}) && lp::lane::is_nan(float{b})) ||
         lp::lane::to_bits(float{a}) == lp::lane::to_bits(float{b});
}

template <class A, class B>
bool same_numbers(const A& a, const B& b) {
  if (a.size() != b.size()) return false;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (!same_number(a[i], b[i])) return false;
  }
  return true;
}

// Infinite if the sizes differ or a value is NaN.
template <class A, class B>
double largest_difference(const A& a, const B& b) {
  constexpr double endless = std::numeric_limits<double>::infinity();
  double largest = a.size() == b.size() ? 0 : endless;
  for (std::size_t i = 0; i < a.size() && i < b.size(); ++i) {
    const double difference = std::abs(static_cast<double>(a[i]) - static_cast<double>(b[i]));
    if (std::isnan(difference)) return endless;
    largest = std::max(largest, difference);
  }
  return largest;
}

}  // namespace test

#define CHECK_REFUSED(words, ...)                                  \
  {                                                                \
    const std::string said = test::error_of([&] { __VA_ARGS__; }); \
    CHECK_MESSAGE(said.find(words) != std::string::npos, said);    \
  }

TYPE_TO_STRING(lp::half);
TYPE_TO_STRING(lp::bfloat16);
TYPE_TO_STRING(lp::float8_e4m3fn);
TYPE_TO_STRING(lp::float8_e5m2);

#define NARROW_TYPES lp::half, lp::bfloat16, lp::float8_e4m3fn, lp::float8_e5m2
