// The rarer formats and roundings in arrays, which must give the bits of the scalar code.
#include <random>

#include "support/formats.hpp"
#include "support/products.hpp"

namespace {

template <class T, class Rounding, class Overflow = lp::no_saturate>
void check_lanes_equal_scalars(Rounding rounding, Overflow overflow = {}) {
  test::vector<float> source = {test::infinity, -test::infinity, test::nan, 0x1p-149F, -0.0F};
  for (const T x : test::values_to_try<T>(256)) {
    const float tie = x / 2 + nextafter(x, 2 * x + 0x1p-140F) / 2;
    for (const float each : {float{x}, tie, x * 1.9F}) {
      source.insert(source.end(), {std::nextafter(each, -test::infinity), each,
                                   std::nextafter(each, test::infinity)});
    }
  }
  test::vector<T> narrow(source.size());
  test::vector<float> wide(source.size());
  // The contiguous kernel alone, which halves the time that this file takes to compile.
  const auto convert = [&](const auto* from, auto* to, const auto&... policies) {
    lp::detail::transform_arrays(test::exec(), std::ssize(source), lp::detail::identity{},
                                 policies..., to, from);
  };
  convert(source.data(), narrow.data(), rounding, overflow);
  convert(narrow.data(), wide.data(), lp::nearest_even{}, lp::no_saturate{});

  std::vector<float> expected;
  for (const float x : source) {
    expected.push_back(lp::cast<T>(x, rounding, overflow));
    if constexpr (std::is_same_v<Rounding, lp::stochastic>) ++rounding.index;
  }
  CHECK(test::same_numbers(wide, expected));
}

}  // namespace

#if defined(TEST_EVERY_COMBINATION)
TEST_CASE_TEMPLATE("arrays round as scalars do, in every rounding", T, ALL_TYPES) {
  check_lanes_equal_scalars<T>(lp::nearest_even{});
  check_lanes_equal_scalars<T>(lp::nearest_away{});
  check_lanes_equal_scalars<T>(lp::toward_zero{});
  check_lanes_equal_scalars<T>(lp::upward{});
  check_lanes_equal_scalars<T>(lp::downward{});
  check_lanes_equal_scalars<T>(lp::to_odd{});
  check_lanes_equal_scalars<T>(lp::stochastic{.seed = 1, .step = 0});
}

TEST_CASE_TEMPLATE("gemm takes and gives any signed format", T, lp::tfloat32, lp::float8_e5m2fnuz,
                   test::e6m17) {
  test::try_gemms<T, T, T>(test::exec(), 7, 20);
}
#endif

TEST_CASE("arrays round as scalars do, in each kind of format and each rounding") {
  check_lanes_equal_scalars<lp::tfloat32>(lp::downward{});
  check_lanes_equal_scalars<lp::float8_e4m3fnuz>(lp::upward{});
  check_lanes_equal_scalars<lp::float8_e5m2fnuz>(lp::stochastic{.seed = 1, .step = 0},
                                                 lp::saturate_keep_inf{});
  check_lanes_equal_scalars<lp::float6_e2m3fn>(lp::to_odd{});
  check_lanes_equal_scalars<lp::float4_e2m1fn>(lp::nearest_away{});
  check_lanes_equal_scalars<lp::float8_e8m0fnu>(lp::nearest_even{}, lp::saturate{});
  check_lanes_equal_scalars<test::e6m17>(lp::toward_zero{});
}

TEST_CASE("a user's format multiplies") {
  test::try_gemms<test::e3m4, test::e3m4, float>(test::exec(), 6, 10);
}
