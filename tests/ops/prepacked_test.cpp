#include "support/checks.hpp"
#include "support/products.hpp"

TEST_CASE("products with prepacked weights agree with doubles") {
  using test::prepacking;
  test::try_gemms<lp::bfloat16, lp::bfloat16, float, prepacking>(test::exec(), 91, 60);
  test::try_large_gemms<lp::float8_e4m3fn, lp::float8_e5m2, lp::bfloat16, prepacking>(test::exec(),
                                                                                      92);
  test::try_gemms<float, float, float, prepacking>(test::exec(), 96, 40);
  test::try_gemms<lp::half, lp::half, lp::half, prepacking>(test::exec(), 97, 40);
  test::try_large_gemms<float, float, float, prepacking>(test::exec(), 93);
  test::try_convs<lp::bfloat16, float, prepacking>(test::exec(), 94, 60);
  test::try_large_convs<lp::bfloat16, float, prepacking>(test::exec(), 95);
}

TEST_CASE("prepacked weights are a copy in their own type, and keep the checks") {
  auto w = test::filled<lp::bfloat16>(192 * 192, 2);
  const auto x = test::filled<lp::bfloat16>(8 * 192, 1);
  auto y = test::filled<float>(8 * 192, 0);
  const auto packed = lp::prepack<lp::bfloat16>(test::exec(), lp::view(w, 192, 192));
  CHECK(packed.bytes() == 2 * w.size());

  std::ranges::fill(w, lp::bfloat16(0));
  lp::gemm(test::exec(), lp::view(x, 8, 192), packed, lp::view(y, 8, 192));
  CHECK(y.back() == 384);

  CHECK_THROWS_AS(lp::gemm(test::exec(), lp::view(x, 16, 96), packed, lp::view(y, 8, 192)),
                  lp::error);
  CHECK_THROWS_AS(
      lp::prepack<lp::bfloat16>(test::exec(), lp::view(w, 192, 1, 1, 192), {.groups = 5}),
      lp::error);
  const auto filters = lp::prepack<lp::bfloat16>(test::exec(), lp::view(w, 192, 1, 2, 96));
  CHECK_THROWS_AS(lp::conv2d(test::exec(), lp::view(x, 4, 1, 2, 192), filters,
                             lp::view(y.data(), 4, 1, 1, 192), {.groups = 2}),
                  lp::error);
}
