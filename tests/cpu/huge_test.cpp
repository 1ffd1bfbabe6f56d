#include "support/arrays.hpp"

TEST_CASE("an array of more than 2^31 elements is reached to its end" *
          doctest::test_suite("long")) {
  using fp8 = lp::float8_e4m3fn;
  constexpr lp::index_t columns = 4096;
  constexpr lp::index_t rows = (lp::index_t{1} << 19) + 3;
  std::vector<fp8> huge(rows * columns);
  const auto a = lp::view(huge, rows, columns);
  a(rows - 1, columns - 1) = fp8(3);
  lp::transform(
      test::exec(), [](float x) { return x + 1; }, a, a);
  CHECK(huge.back() == 4.0F);

  const auto ones = test::filled<fp8>(columns * 5, 1);
  for (const lp::index_t width : {1, 5}) {  // which take different kernels
    auto sums = test::filled<float>(rows * width, 0);
    lp::gemm(test::exec(), a, lp::view(ones.data(), columns, width), lp::view(sums, rows, width));
    CHECK(std::ranges::count(sums, float{columns}) == (rows - 1) * width);
    CHECK(sums.back() == float{columns + 3});
  }
}
