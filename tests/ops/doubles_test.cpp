// Arrays of doubles in conversions and in products, and vectors in products.
#include <cfenv>
#include <cmath>
#include <limits>

#include "support/doubles.hpp"

namespace {

template <class T, class Rounding, class Overflow>
void check_narrowing(const test::vector<double>& source, const Rounding& rounding,
                     Overflow overflow) {
  test::vector<T> narrow(source.size());
  test::vector<double> back(source.size());
  lp::convert(test::exec(), lp::view(source), lp::view(narrow), rounding, overflow);
  lp::convert(test::exec(), lp::view(narrow), lp::view(back));
  CHECK(test::same_doubles(back, test::cast_each<T>(source, rounding, overflow)));
}

// Gives the elements all 53 bits.
void fill_digits(const lp::array_view<double, 2>& matrix) {
  for (lp::index_t i = 0; i < matrix.size(); ++i) test::element_at(matrix, i) /= 3;
}

// c = 0.1 * a * b - c, beside the same in long double.
template <class B>
void check_product_in_double(test::random& draw, lp::index_t m, lp::index_t n, lp::index_t k) {
  const test::scattered<double, 2> a(draw, {m, k});
  const test::scattered<B, 2> b(draw, {k, n});
  const test::scattered<double, 2> c(draw, {m, n});
  fill_digits(a.view());
  std::vector<std::array<long double, 2>> exact;
  for (lp::index_t i = 0; i < m * n; ++i) {
    long double sum = -test::element_at(c.view(), i);
    long double magnitudes = 1;
    for (lp::index_t p = 0; p < k; ++p) {
      const auto term = static_cast<long double>(b.view()(p, i % n)) * a.view()(i / n, p) * 0.1;
      sum += term;
      magnitudes += std::abs(term);
    }
    exact.push_back({sum, magnitudes * (std::sqrt(static_cast<long double>(k)) + 3) * 0x1p-53L});
  }
  lp::gemm(test::exec(), a.view(), b.view(), c.view(), lp::axpby{.alpha = 0.1, .beta = -1});
  lp::index_t wrong = 0;
  for (lp::index_t i = 0; i < m * n; ++i) {
    const auto [sum, bound] = exact.begin()[i];
    wrong += std::abs(test::element_at(c.view(), i) - sum) <= bound ? 0 : 1;
  }
  INFO(m, " x ", n, " x ", k);
  CHECK(wrong == 0);
}

struct plus_position {
  LOWPREC_HOST_DEVICE double operator()(double sum, lp::index_t row, lp::index_t column) const {
    return sum + static_cast<double>(100 * row + 10 * column);
  }
};

}  // namespace

TEST_CASE_TEMPLATE("doubles are rounded once, to the bits of cast, and widen exactly", T, lp::half,
                   lp::bfloat16, lp::float8_e4m3fn, lp::float8_e8m0fnu, float) {
  const auto source = test::near_misses<double>(9001);
  check_narrowing<T>(source, lp::nearest_even{}, lp::no_saturate{});
  check_narrowing<T>(source, lp::upward{}, lp::saturate_keep_inf{});
  check_narrowing<T>(source, test::some_noise, lp::saturate{});
}

TEST_CASE("doubles round to the nearest float in any rounding mode of the processor") {
  const auto source = test::near_misses<double>(500);
  test::vector<float> floats(source.size());
  std::fesetround(FE_UPWARD);
  lp::convert(test::exec(), lp::view(source), lp::view(floats));
  std::fesetround(FE_TONEAREST);
  CHECK(test::same_numbers(floats, test::cast_each<float>(source, lp::nearest_even{})));
}

TEST_CASE("doubles convert to and from strided and packed arrays, and to doubles") {
  const auto source = test::near_misses<double>(37 * 42);
  const auto matrix = lp::view(source, 37, 42);
  test::vector<lp::half> by_columns(source.size());
  test::vector<double> back(source.size());
  const auto halves = lp::transposed(lp::view(by_columns, 42, 37));
  lp::convert(test::exec(), matrix, halves);
  lp::convert(test::exec(), halves, lp::view(back, 37, 42));
  CHECK(test::same_doubles(back, test::cast_each<lp::half>(source, lp::nearest_even{})));

  test::vector<std::uint8_t> bytes(source.size() / 2);
  const auto packed = lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 37, 42);
  lp::convert(test::exec(), matrix, packed, test::some_noise);
  lp::convert(test::exec(), packed, lp::view(back, 37, 42));
  CHECK(test::same_doubles(back, test::cast_each<lp::float4_e2m1fn>(source, test::some_noise)));

  lp::convert(test::exec(), lp::view(source), lp::view(back), lp::nearest_even{}, lp::saturate{});
  auto expected = source;
  expected[2] = std::numeric_limits<double>::max();
  expected[3] = -expected[2];
  CHECK(test::same_doubles(back, expected));
}

TEST_CASE("a product in double has a double's accuracy, in each algorithm and across blocks") {
  test::random draw(8);
  for (int trial = 0; trial < 40; ++trial) {
    const lp::index_t m = draw.one_of({1, 1, 5, 13});
    const lp::index_t n = draw.one_of({1, 1, 3, 41});
    check_product_in_double<lp::half>(draw, m, n, draw.one_of({0, 1, 17, 530}));
  }
  for (int trial = 0; trial < 4; ++trial) {
    check_product_in_double<double>(draw, 1, 8200, 2);
    check_product_in_double<double>(draw, 3, 1, 32800);
  }
  check_product_in_double<double>(draw, 1540, 2, 3);
  check_product_in_double<double>(draw, 2, 1030, 3);
}

TEST_CASE("a double output alone makes the sums doubles, and so does a double operand") {
  const test::vector<float> a{0x1p30F, 1, -0x1p30F};
  const test::vector<float> x{1, 1, 1};
  const test::vector<double> wide_x{1, 1 + 0x1p-24 + 0x1p-25, 1};
  test::vector<double> y{test::nan};
  test::vector<float> narrow_y(1);
  lp::gemm(test::exec(), lp::view(a, 1, 3), lp::view(x), lp::view(y));
  CHECK(y[0] == 1);
  lp::gemm(test::exec(), lp::view(&a[1], 1, 1), lp::view(&wide_x[1], 1), lp::view(narrow_y));
  CHECK(narrow_y[0] == 1 + 0x1p-23F);
}

TEST_CASE("epilogues and noise in double count rows through a batch, and down one column") {
  const test::vector<double> a{1, 2, 3, 4};
  const test::vector<double> b{1 + 0x1p-9};
  test::vector<double> c(4);
  lp::gemm(test::exec(), lp::view(a, 2, 2, 1), lp::view(b, 1, 1), lp::view(c, 2, 2, 1),
           lp::chain{plus_position{}, lp::bias{lp::view(b)}});
  for (std::size_t i = 0; i < 4; ++i) CHECK(c[i] == (a[i] + 1) * b[0] + 100 * (a[i] - 1));

  const auto column = test::near_misses<double>(200);
  const test::vector<double> one{1};
  test::vector<lp::bfloat16> rounded(190);
  lp::gemm(test::exec(), lp::view(&column[10], 2, 95, 1), lp::view(one, 1, 1),
           lp::view(rounded, 2, 95, 1), lp::axpby{}, test::some_noise);
  const std::vector<double> exact(column.begin() + 10, column.end());
  CHECK(std::ranges::equal(rounded, test::cast_each<lp::bfloat16>(exact, test::some_noise)));
}

TEST_CASE("gemm takes a vector on either side") {
  const test::vector<float> a{1, 2, 3, 4, 5, 6};
  const test::vector<float> x{1, 0, 10, 0, 100};
  const test::vector<float> offsets{0.5F, 0.25F};
  test::vector<float> y(3);
  const auto matrix = lp::view(a, 2, 3);
  lp::gemm(test::exec(), matrix, lp::strided(x.data(), {3}, {2}), lp::view(y.data(), 2),
           lp::bias{lp::view(offsets)});
  CHECK((y == test::vector<float>{321.5F, 654.25F, 0}));
  lp::gemm(test::exec(), lp::view(offsets), matrix, lp::view(y), {.beta = 1});
  CHECK((y == test::vector<float>{323, 656.5F, 3}));
  lp::gemm(test::exec(), lp::scaled(matrix, lp::view(offsets)), lp::view(x.data(), 3),
           lp::view(y.data(), 2));
  CHECK((y == test::vector<float>{15.5F, 16, 3}));

  CHECK_REFUSED("gemm: a [2, 3] needs an x of length 3 and a y of length 2, not 5 and 3",
                lp::gemm(test::exec(), matrix, lp::view(x), lp::view(y)));
}
