// Every format in every rounding, against MPFR.
#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <set>
#include <vector>

#include "support/oracle.hpp"

namespace {

template <class T, class From>
void judge_cast(test::verdicts& verdicts, From x, mpfr_srcptr exact) {
  using test::on_overflow;
  verdicts.about("cast", static_cast<double>(x));
  test::for_each_fixed_rounding([&](auto rounding, test::rounding_name name) {
    verdicts.judge(lp::cast<T>(x, rounding), exact, name);
    if constexpr (std::is_same_v<From, float>) {
      verdicts.judge(lp::cast<T>(x, rounding, lp::saturate{}), exact, name, on_overflow::saturate);
      verdicts.judge(lp::cast<T>(x, rounding, lp::saturate_keep_inf{}), exact, name,
                     on_overflow::keep_inf);
    }
  });
  const lp::stochastic counters{.seed = std::hash<From>{}(x), .step = 0};
  verdicts.judge_stochastic(lp::cast<T>(x, counters, lp::saturate{}), exact, on_overflow::saturate);
}

// Values and the ties above them.
template <class T>
std::vector<double> boundaries(unsigned most) {
  std::vector<double> found = {0,        -0.0,     1e-300,    -1e300,      0x1p-149,
                               0x1p-128, HUGE_VAL, -HUGE_VAL, std::nan("")};
  for (const double x : test::values_to_try<T>(most)) {
    if (!std::isfinite(x)) continue;
    const double gap = std::copysign(test::facts_of<T>().gap(x), x);
    found.insert(found.end(), {x, x + gap / 2, x + gap});
  }
  return found;
}

template <class T>
void check_conversions(unsigned most) {
  test::verdicts verdicts(test::facts_of<T>());
  for (const double x : boundaries<T>(most)) {
    for (const float way : {-test::infinity, static_cast<float>(x), test::infinity}) {
      const float near = std::nextafter(static_cast<float>(x), way);
      const double nearer = std::isinf(way) ? std::nextafter(x, double{way}) : x;
      judge_cast<T>(verdicts, near, test::real(near));
      judge_cast<T>(verdicts, nearer, test::real(nearer));
      if (std::abs(x) < 0x1p63) {
        const auto whole = static_cast<long>(x) + (way > x ? 1 : 0) - (way < x ? 1 : 0);
        test::real exact;
        mpfr_set_si(exact, whole, MPFR_RNDN);
        judge_cast<T>(verdicts, whole, exact);
      }
    }
  }
}

}  // namespace

TEST_CASE_TEMPLATE("floats, doubles and integers round once in every way", T, ALL_TYPES) {
  check_conversions<T>(1024);
}

TEST_CASE_TEMPLATE("all boundaries round once in every way" * doctest::test_suite("long"), T,
                   ALL_TYPES) {
  check_conversions<T>(65536);
}

TEST_CASE_TEMPLATE("codes count up through the values of the format, which convert to others", T,
                   ALL_TYPES) {
  constexpr test::format_facts facts = test::facts_of<T>();
  test::verdicts verdicts(facts);
  double x = facts.is_scale ? 0x1p-127 : 0;
  for (unsigned code = 0; x <= facts.largest; ++code, x += facts.gap(x)) {
    verdicts.expect(test::numbered<T>(code), x);
    if (!facts.is_scale && x > 0)
      verdicts.expect(test::numbered<T>(code + (1U << (test::bit_count<T> - 1))), -x);
  }
  for (const T each : test::values_to_try<T>(1024)) {
    verdicts.expect(lp::float8_e5m2fnuz(each), test::facts_of<lp::float8_e5m2fnuz>().round(
                                                   test::real(each), test::nearest_even));
    verdicts.expect(lp::cast<lp::half>(each, lp::upward{}),
                    test::facts_of<lp::half>().round(test::real(each), test::upward));
  }
}

TEST_CASE_TEMPLATE("stochastic rounding has no bias in any binade", T, ALL_TYPES) {
  constexpr test::format_facts facts = test::facts_of<T>();
  for (const double below : {double{test::numbered<T>(0)}, double{test::numbered<T>(1)}, 2.0}) {
    const double x = below + 0.25 * facts.gap(below);
    int up = 0;
    for (int i = 0; i < 4000; ++i) {
      up += lp::cast<T>(x, lp::stochastic{.seed = 1, .index = i}) > x ? 1 : 0;
      up += lp::cast<T>(static_cast<float>(x), lp::stochastic{.seed = 2, .index = i}) > x ? 1 : 0;
    }
    CHECK(std::abs(up - 2000) < 160);
  }
}

TEST_CASE_TEMPLATE("limits agree with the format's standard", T, ALL_TYPES) {
  using limits = std::numeric_limits<T>;
  constexpr test::format_facts facts = test::facts_of<T>();
  const double min_normal = std::ldexp(1.0, facts.min_exponent);
  CHECK(limits::digits == facts.digits);
  CHECK(limits::max() == facts.largest);
  CHECK(limits::lowest() == (facts.is_scale ? min_normal : -facts.largest));
  CHECK(limits::min() == min_normal);
  CHECK(limits::denorm_min() == facts.gap(0));
  CHECK(limits::epsilon() == facts.gap(1));
  CHECK(limits::min_exponent == facts.min_exponent + 1);
  CHECK(limits::max_exponent == std::ilogb(facts.largest) + 1);
  CHECK(limits::min_exponent10 == std::ceil(std::log10(min_normal)));
  CHECK(limits::max_exponent10 == std::floor(std::log10(facts.largest)));
  CHECK(limits::is_signed == !facts.is_scale);
  CHECK(limits::has_infinity == facts.has_infinity);
  CHECK(isinf(limits::infinity()) == facts.has_infinity);
  CHECK(limits::has_quiet_NaN == facts.has_nan);
  CHECK(isnan(limits::quiet_NaN()) == facts.has_nan);
  CHECK(isnan(limits::signaling_NaN()) == facts.has_nan);
}

TEST_CASE_TEMPLATE("equal values hash alike, and others do not", T, ALL_TYPES) {
  std::set<float> values;
  std::set<std::size_t> hashes;
  for (const T x : test::values_to_try<T>(1024)) {
    if (isnan(x)) continue;
    values.insert(x);
    hashes.insert(std::hash<T>{}(x));
  }
  CHECK(hashes.size() == values.size());
}

TEST_CASE("the small formats' traps") {
  CHECK(lp::float8_e4m3fnuz(-1e-7).bits() == 0);
  CHECK((-lp::float8_e4m3fnuz(0)).bits() == 0);
  CHECK(isnan(-lp::float8_e4m3fnuz(test::nan)));
  CHECK(lp::float8_e8m0fnu(0x1p-130).bits() == 0);
  CHECK(lp::float8_e8m0fnu(0x1p-130F).bits() == 0);
  CHECK(lp::float8_e8m0fnu::from_bits(0) == 0x1p-127F);
  CHECK(isnan(lp::float8_e8m0fnu::from_bits(0xff)));
  CHECK(std::numeric_limits<lp::float6_e2m3fn>::lowest() == -7.5F);
  CHECK(lp::float4_e2m1fn::from_bits(0xf2) == 1.0F);
  CHECK(lp::tfloat32(1.5F).bits() == lp::lane::to_bits(1.5F));
  CHECK(lp::cast<lp::half>(1e4000L, lp::toward_zero{}) == 65504.0F);
  CHECK(lp::cast<lp::half>(-1e-4000L, lp::downward{}) == -0x1p-24F);
}

TEST_CASE("literals") {
  using namespace lp::literals;
  static_assert(std::is_same_v<decltype(0.1_h), lp::half> && (0.1_h).bits() == 0x2e66);
  CHECK(-3_bf16 * 0.5_bf16 == -1.5F);
  CHECK(464_e4m3fn == 448.0F);
  CHECK(5_e2m1fn == 4.0F);
}
