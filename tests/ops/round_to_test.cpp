// round_to against the types of the same formats. number/runtime_format_test.cpp has MPFR.
#include <cmath>

#include "support/doubles.hpp"

namespace {

template <class T, class Wide, class Rounding, class Overflow>
void check_like_type(const test::vector<Wide>& source, const Rounding& rounding,
                     Overflow overflow) {
  test::vector<Wide> rounded(source.size());
  lp::round_to(test::exec(), lp::view(source), lp::view(rounded), lp::runtime_format::of<T>(),
               rounding, overflow);
  CHECK(test::same_doubles(rounded, test::cast_each<T>(source, rounding, overflow)));
}

template <class Wide, class... T>
void check_like_types() {
  const auto source = test::near_misses<Wide>(3001);
  (check_like_type<T>(source, lp::nearest_even{}, lp::no_saturate{}), ...);
  (check_like_type<T>(source, lp::downward{}, lp::no_saturate{}), ...);
  (check_like_type<T>(source, lp::downward{}, lp::saturate{}), ...);
  (check_like_type<T>(source, test::some_noise, lp::saturate_keep_inf{}), ...);
}

}  // namespace

TEST_CASE_TEMPLATE("round_to has the bits of our own types, under noise too", Wide, float, double) {
  check_like_types<Wide, lp::half, lp::bfloat16, lp::float8_e4m3fn, lp::float8_e5m2fnuz,
                   lp::float4_e2m1fn, float>();
}

TEST_CASE("round_to works in place, on strided arrays and on normal values alone") {
  test::random draw(4);
  const test::scattered<double, 2> array(draw, {37, 41});
  std::vector<double> before;
  for (lp::index_t i = 0; i < array.view().size(); ++i)
    before.push_back(test::element_at(array.view(), i) += 0x1.00001p2);
  const auto columns = lp::transposed(lp::transposed(array.view()));
  lp::round_to(test::exec(), columns, columns, {.exponent_bits = 5, .mantissa_bits = 10},
               test::some_noise);
  std::vector<double> after;
  for (lp::index_t i = 0; i < columns.size(); ++i) after.push_back(test::element_at(columns, i));
  CHECK(test::same_doubles(after, test::cast_each<lp::half>(before, test::some_noise)));
}

TEST_CASE("round_to refuses a format that cannot exist, or that the array cannot hold") {
  test::vector<float> floats(4);
  test::vector<double> doubles(4);
  const auto round = [&](auto& values, const lp::runtime_format& format) {
    lp::round_to(test::exec(), lp::view(values), lp::view(values), format);
  };
  CHECK_REFUSED("round_to: exponent_bits must be from 2 to 11 for an array of doubles, not 0",
                round(doubles, {.mantissa_bits = 10}));
  CHECK_REFUSED("mantissa_bits must be from 1 to 52", round(doubles, {5, 53}));
  CHECK_REFUSED("from 1 to 23 for an array of floats, not 24", round(floats, {5, 24}));
  CHECK_REFUSED("exponents go from -126 to 128, but those of floats only from -126 to 127",
                round(floats, {8, 7, true, lp::special_values::none}));
  CHECK_REFUSED("exponents go from -1999",
                round(doubles, {.exponent_bits = 5, .mantissa_bits = 2, .bias = 2000}));
  CHECK_REFUSED("an input has shape [4] but must have [3]",
                lp::round_to(test::exec(), lp::view(floats), lp::view(floats.data(), 3), {5, 10}));
}
