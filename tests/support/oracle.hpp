// Exact results and their roundings, by MPFR. Shares no code with the library.
#pragma once

#include <mpfr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>

#include "support/formats.hpp"

namespace test {

// So precise that sums and products of doubles near a format's range are exact.
class real {
 public:
  static constexpr int bits = 640;

  explicit real(double x = 0) {
    mpfr_custom_init_set(value_, MPFR_ZERO_KIND, 0, bits, limbs_.data());
    mpfr_set_d(value_, x, MPFR_RNDN);
  }
  real(const real&) = delete;
  real& operator=(const real&) = delete;

  operator mpfr_ptr() { return value_; }
  operator mpfr_srcptr() const { return value_; }

 private:
  std::array<mp_limb_t, bits / GMP_NUMB_BITS> limbs_{};
  mpfr_t value_;
};

enum rounding_name { nearest_even, nearest_away, toward_zero, upward, downward, to_odd };
enum class on_overflow { no_saturate, saturate, keep_inf };

// A format, from the tables of its standard.
struct format_facts {
  int digits;
  int min_exponent;  // of the smallest normal value
  double largest;
  bool has_infinity = true;
  bool has_nan = true;
  bool has_negative_zero = true;
  bool is_scale = false;
  bool has_subnormals = true;

  // The distance between the values around `x`.
  double gap(double x) const {
    if (!has_subnormals && std::abs(x) < std::ldexp(1.0, min_exponent))
      return std::ldexp(1.0, min_exponent);
    return std::ldexp(1.0,
                      std::max(x == 0 ? min_exponent : std::ilogb(x), min_exponent) - digits + 1);
  }

  double round(mpfr_srcptr x, rounding_name rounding,
               on_overflow policy = on_overflow::no_saturate) const {
    const double truncated = mpfr_get_d(x, MPFR_RNDZ);
    if (std::isnan(truncated) || (is_scale && mpfr_sgn(x) <= 0))
      return has_nan ? std::nan("") : largest;
    if (is_scale && truncated < 0x1p-127) return 0x1p-127;
    const double result =
        std::isinf(truncated) ? truncated : round_unbounded(x, gap(truncated), rounding);
    if (result == 0 && !has_negative_zero) return 0;
    if (std::abs(result) <= largest) return result;

    const bool inward = rounding == toward_zero || rounding == to_odd ||
                        rounding == (result > 0 ? downward : upward);
    const bool clamps = !has_nan || policy == on_overflow::saturate ||
                        (!std::isinf(truncated) && (inward || policy == on_overflow::keep_inf));
    if (clamps) return std::copysign(largest, result);
    return has_infinity ? std::copysign(HUGE_VAL, result) : std::nan("");
  }

 private:
  static double round_unbounded(mpfr_srcptr x, double step, rounding_name rounding) {
    real steps;
    mpfr_mul_2si(steps, x, -std::ilogb(step), MPFR_RNDN);
    constexpr mpfr_rnd_t modes[] = {MPFR_RNDN, MPFR_RNDN, MPFR_RNDZ,
                                    MPFR_RNDU, MPFR_RNDD, MPFR_RNDZ};
    const int inexact = rounding == nearest_away ? mpfr_round(steps, steps)
                                                 : mpfr_rint(steps, steps, modes[rounding]);
    double whole = mpfr_get_d(steps, MPFR_RNDN);
    if (rounding == to_odd && inexact != 0 && std::fmod(whole, 2) == 0)
      whole += std::copysign(1, whole);
    return whole * step;
  }
};

template <class T>
constexpr format_facts facts_of() {
  if (std::is_same_v<T, lp::half>) return {11, -14, 65504};
  if (std::is_same_v<T, lp::bfloat16>) return {8, -126, 0x1.fep127};
  if (std::is_same_v<T, lp::tfloat32>) return {11, -126, 0x1.ffcp127};
  if (std::is_same_v<T, lp::float8_e4m3fn>) return {4, -6, 448, false};
  if (std::is_same_v<T, lp::float8_e5m2>) return {3, -14, 57344};
  if (std::is_same_v<T, lp::float8_e4m3fnuz>) return {4, -7, 240, false, true, false};
  if (std::is_same_v<T, lp::float8_e5m2fnuz>) return {3, -15, 57344, false, true, false};
  if (std::is_same_v<T, lp::float6_e2m3fn>) return {4, 0, 7.5, false, false};
  if (std::is_same_v<T, lp::float6_e3m2fn>) return {3, -2, 28, false, false};
  if (std::is_same_v<T, lp::float4_e2m1fn>) return {2, 0, 6, false, false};
  if (std::is_same_v<T, lp::float8_e8m0fnu>) return {1, -127, 0x1p127, false, true, false, true};
  if (std::is_same_v<T, e3m4>) return {5, -2, 15.5};
  if (std::is_same_v<T, e6m17>) return {18, -39, 0x1p24 - 128, false};
  return {24, -126, std::numeric_limits<float>::max()};
}

// Counts results that differ from the oracle's, and shows the first.
class verdicts {
 public:
  explicit verdicts(const format_facts& facts) : facts_(facts) {}
  verdicts(const verdicts&) = delete;
  ~verdicts() {  // NOLINT(bugprone-exception-escape): a failed CHECK does not throw
    CHECK(judged_ > 0);
    CHECK(wrong_ == 0);
  }

  void about(const char* operation, double a, double b = 0) {
    operation_ = operation;
    operands_ = {a, b};
  }

  void expect(double result, double expected, int rounding = nearest_even) {
    ++judged_;
    if (same(result, expected) || wrong_++ > 0) return;
    FAIL_CHECK(std::string(operation_), " of ", hex(operands_[0]), " and ", hex(operands_[1]),
               " in rounding ", rounding, " is ", hex(result), ", not ", hex(expected));
  }

  void judge(double result, mpfr_srcptr exact, rounding_name rounding,
             on_overflow policy = on_overflow::no_saturate) {
    expect(result, facts_.round(exact, rounding, policy), rounding);
  }

  // Either neighbour will do. One past the largest value follows the overflow policy.
  void judge_stochastic(double result, mpfr_srcptr exact,
                        on_overflow policy = on_overflow::no_saturate) {
    const double below = facts_.round(exact, downward, policy);
    expect(result, same(result, below) ? below : facts_.round(exact, upward, policy), -1);
  }

 private:
  static bool same(double a, double b) {
    return (std::isnan(a) && std::isnan(b)) || (a == b && std::signbit(a) == std::signbit(b));
  }

  static std::string hex(double x) {
    std::array<char, 40> text{};
    return {text.data(), std::to_chars(text.begin(), text.end(), x, std::chars_format::hex).ptr};
  }

  format_facts facts_;
  const char* operation_ = "";
  std::array<double, 2> operands_{};
  std::int64_t judged_ = 0;
  std::int64_t wrong_ = 0;
};

// f(policy, name) for the six roundings that draw no noise.
template <class F>
void for_each_fixed_rounding(const F& f) {
  f(lp::nearest_even{}, nearest_even);
  f(lp::nearest_away{}, nearest_away);
  f(lp::toward_zero{}, toward_zero);
  f(lp::upward{}, upward);
  f(lp::downward{}, downward);
  f(lp::to_odd{}, to_odd);
}

}  // namespace test
