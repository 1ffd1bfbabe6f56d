#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "support/products.hpp"

namespace {

using e4m3 = lp::float8_e4m3fn;
using e5m2 = lp::float8_e5m2;

// By its definition: the least power of two that brings `amax` into the range of T.
template <class T>
float min_scale(float amax) {
  float scale = 0x1p-126F;
  while (amax / scale > float{std::numeric_limits<T>::max()}) scale *= 2;
  return scale;
}

template <class T>
float quantized(float x, float scale) {
  return test::reference<T>::template nearest<lp::saturate_keep_inf>(double{x} / double{scale});
}

}  // namespace

TEST_CASE_TEMPLATE("quantize fits each scale and rounds once, in any layout", T, e4m3, e5m2) {
  test::random draw(71);
  for (int trial = 0; trial < 24; ++trial) {
    const lp::index_t rows = draw.between(2, 6);
    const lp::index_t columns = trial == 0 ? 9001 : draw.between(1, 90);
    const bool per_row = trial % 2 == 0;
    const test::scattered<float, 2> source(draw, {rows, columns}, trial < 8);
    const test::scattered<T, 2> values(draw, {rows, columns}, trial < 8);
    const test::scattered<float, 2> restored(draw, {rows, columns}, trial < 8);
    const auto& x = source.view();
    auto scales = test::filled<float>(per_row ? rows : 1, test::nan);
    auto amax = scales;
    const auto place = [&](lp::index_t row) { return static_cast<std::size_t>(per_row ? row : 0); };

    std::vector<float> largest(scales.size());
    for (lp::index_t i = 0; i < rows; ++i) {
      const float size = std::ldexp(1.0F, static_cast<int>(draw.between(-12, 12)));
      for (lp::index_t j = 0; j < columns; ++j) {
        largest[place(i)] = std::max(largest[place(i)], std::abs(x(i, j) *= size));
      }
    }
    const auto target = lp::scaled(values.view(), lp::view(scales));
    lp::quantize(test::exec(), x, target, {.amax = amax.data()});
    lp::dequantize(test::exec(), target, restored.view());

    CHECK(test::same_numbers(amax, largest));
    lp::index_t wrong = 0;
    for (lp::index_t i = 0; i < rows; ++i) {
      const float scale = min_scale<T>(largest[place(i)]);
      CHECK(scales[place(i)] == scale);
      for (lp::index_t j = 0; j < columns; ++j) {
        const float expected = quantized<T>(x(i, j), scale);
        wrong +=
            values.view()(i, j) == expected && restored.view()(i, j) == expected * scale ? 0 : 1;
      }
    }
    CHECK(wrong == 0);
    CHECK((values.is_intact() && restored.is_intact()));
  }
}

TEST_CASE_TEMPLATE("a given scale clamps and counts finite values, and hides no other", T, e4m3,
                   e5m2) {
  const auto hard = test::reference<T>::hard_floats(500);
  const float largest = std::numeric_limits<T>::max();
  // With and without values that call for the careful pass.
  for (const float bound : {largest, test::infinity}) {
    test::vector<float> source;
    std::vector<float> expected;
    std::int64_t outgrown = 0;
    for (const float x : hard) {
      if (std::isfinite(bound) && !(std::abs(x) <= bound)) continue;
      source.push_back(x / 4);
      expected.push_back(quantized<T>(x / 4, 0.25F));
      outgrown += std::isfinite(x) && std::abs(x) > largest ? 1 : 0;
    }
    test::vector<T> values(source.size());
    const test::vector<float> scale = {0.25F};
    test::vector<std::int64_t> clamped = {5};
    lp::quantize(test::exec(), lp::view(source), lp::scaled(lp::view(values), scale.data()),
                 {.scales = lp::scaling::given, .clamped = clamped.data()});
    CHECK(test::same_numbers(std::vector<float>(values.begin(), values.end()), expected));
    CHECK(clamped[0] == 5 + outgrown);
  }
}

TEST_CASE("a fitted scale is finite whatever the amax") {
  test::vector<float> source = {0, 0, 1e-37F, 0, 3e38F, 1, test::infinity, 448, test::nan, 449};
  test::vector<e4m3> values(source.size());
  auto scales = test::filled<float>(5, 0);
  auto amax = scales;
  const auto target = lp::scaled(lp::view(values, 5, 2), lp::view(scales));
  lp::quantize(test::exec(), lp::view(source, 5, 2), target, {.amax = amax.data()});
  CHECK(scales == test::vector<float>{1, 0x1p-126F, 0x1p120F, 1, 2});
  CHECK(test::same_numbers(amax, std::vector{0.0F, 1e-37F, 3e38F, test::infinity, test::nan}));
  CHECK(values[2] == quantized<e4m3>(1e-37F, 0x1p-126F));
  CHECK((std::isnan(float{values[6]}) && std::isnan(float{values[8]})));

  lp::quantize(test::exec(), lp::view(source, 5, 2), target, {.margin = 7});
  CHECK(scales == test::vector<float>{1, 0x1p-124F, 0x1p126F, 128, 256});
}

TEST_CASE("stochastic quantising has the bits of the scalar cast") {
  test::random draw(72);
  const auto source = draw.values<float>(3000, 400.0F / 64);
  test::vector<e4m3> values(source.size());
  auto scale = test::filled<float>(1, 0);
  lp::quantize(test::exec(), lp::view(source), lp::scaled(lp::view(values), scale.data()), {},
               lp::stochastic{.seed = 3, .step = 0});
  std::vector<e4m3> expected;
  for (const float x : source) {
    expected.push_back(lp::cast<e4m3>(x * 64, lp::stochastic{.seed = 3, .index = expected.size()}));
  }
  CHECK(scale[0] == 1.0F / 64);
  CHECK(test::same_numbers(values, expected));
}

TEST_CASE("quantize names what is wrong, and takes what is empty") {
  auto source = test::filled<float>(6, 1);
  test::vector<e4m3> values(6);
  auto scales = test::filled<float>(2, 0);
  const auto x = lp::view(source, 2, 3);
  const auto target = lp::scaled(lp::view(values, 2, 3), lp::view(scales));
  const auto exec = test::exec();
  CHECK_REFUSED("need 1 scale or 3, not 2", lp::scaled(lp::view(values, 3, 2), lp::view(scales)));
  CHECK_REFUSED("has shape", lp::quantize(exec, lp::view(source, 3, 2), target));
  CHECK_REFUSED("margin must be", lp::quantize(exec, x, target, {.margin = 65}));
  CHECK_REFUSED("overlap", lp::quantize(exec, x, target, {.amax = scales.data()}));
  CHECK_REFUSED("overlap", lp::quantize(exec, x, lp::scaled(target.values, source.data())));
  CHECK_REFUSED("are const",
                lp::quantize(exec, x, lp::scaled(target.values, std::as_const(scales).data())));
  CHECK(scales == test::filled<float>(2, 0));

  lp::quantize(exec, lp::view(source.data(), 2, 0),
               lp::scaled(lp::view(values.data(), 2, 0), lp::view(scales)));
  CHECK(scales == test::filled<float>(2, 1));
}

TEST_CASE("in a format without NaN, infinity and NaN make their fitted scale NaN") {
  test::vector<float> values = {1, -3, 2, test::infinity, test::nan, 1};
  test::vector<std::uint8_t> bytes(3);
  auto scales = test::filled<float>(3, 0);
  const auto rows =
      lp::scaled(lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 3, 2), lp::view(scales));
  lp::quantize(test::exec(), lp::view(values, 3, 2), rows);
  lp::dequantize(test::exec(), rows, lp::view(values, 3, 2));
  CHECK(test::same_numbers(values,
                           std::vector{1.0F, -3.0F, test::nan, test::nan, test::nan, test::nan}));
}
