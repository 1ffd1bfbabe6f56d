#include <cmath>
#include <limits>

#include "support/products.hpp"

namespace {

// Large enough for the integers to be used wherever the CPU has them.
struct int16_product {
  static constexpr lp::index_t side = 40;
  static constexpr lp::index_t depth = 512;

  test::vector<float> a = test::filled<float>(side * depth, 1);
  test::vector<float> b = test::filled<float>(side * depth, 1);
  test::vector<float> c = test::filled<float>(side * side, 0);

  float& of_a(lp::index_t row, lp::index_t k) { return a.begin()[row * depth + k]; }
  float& of_b(lp::index_t k, lp::index_t column) { return b.begin()[k * side + column]; }

  auto multiply() {
    lp::gemm<lp::block_int16>(test::exec(), lp::view(a, side, depth), lp::view(b, depth, side),
                              lp::view(c, side, side));
    return lp::view(c, side, side);
  }
};

}  // namespace

TEST_CASE("block_int16 keeps to its bound, for any layout") {
  test::random draw(81);
  for (int trial = 0; trial < 24; ++trial) {
    const lp::index_t m = draw.between(30, 70);
    const lp::index_t n = draw.between(30, 110);
    test::try_gemm<lp::half, lp::half, lp::half, lp::block_int16>(
        test::exec(), draw, m, n, draw.between(30, draw.one_of({70, 600})));
  }
  test::try_gemm<lp::half, lp::half, lp::half, lp::block_int16>(test::exec(), draw, 33, 35, 4200);
  test::try_large_convs<lp::half, lp::half, lp::block_int16>(test::exec(), 82);
}

TEST_CASE("block_int16 cannot overflow its integers, at any magnitude") {
  for (const float size : {1.0F, -3.0F, 0x1p100F, 0x1p-90F}) {
    int16_product p;
    std::ranges::fill(p.a, size);
    CHECK(p.multiply()(3, 39) / size == doctest::Approx(512).epsilon(1e-5));
  }
}

TEST_CASE("block_int16 finds the largest value at every step of the sum") {
  constexpr lp::index_t side = int16_product::side;
  constexpr lp::index_t depth = int16_product::depth;
  for (lp::index_t first = 0; first < depth; first += side) {
    int16_product in_a;
    int16_product in_b;
    for (lp::index_t line = 0; line < side; ++line) {
      in_a.of_a(line, (first + line) % depth) = 1000;
      in_b.of_b((first + line) % depth, line) = 1000;
    }
    in_a.multiply();
    in_b.multiply();
    const auto expected = test::filled<float>(side * side, 1511);
    constexpr double bound = (1000 * 256 + 1255) / 5792.0;
    CHECK(test::largest_difference(in_a.c, expected) < bound);
    CHECK(test::largest_difference(in_b.c, expected) < bound);
  }
}

TEST_CASE("an outlier costs block_int16 only its own block of its own row") {
  int16_product p;
  p.of_a(0, 5) = 1e9F;
  for (lp::index_t k = 0; k < 256; ++k) p.of_b(k, 0) = 0;
  const auto c = p.multiply();
  CHECK(c(0, 0) == doctest::Approx(256).epsilon(1e-5));
  CHECK(c(0, 1) == doctest::Approx(1e9).epsilon(1e-5));
  CHECK(c(1, 1) == doctest::Approx(512).epsilon(1e-5));
}

TEST_CASE("block_int16 carries what is not finite to its row or column, and no further") {
  for (const float bad :
       {std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
    int16_product p;
    std::ranges::fill(p.a, 0.0F);
    p.of_a(2, 300) = bad;
    p.of_b(7, 9) = -bad;
    const auto c = p.multiply();
    constexpr lp::index_t side = int16_product::side;
    for (lp::index_t i = 0; i < side * side; ++i) {
      const float result = c(i / side, i % side);
      CHECK((i / side == 2 || i % side == 9 ? !std::isfinite(result) : result == 0));
    }
  }
}

TEST_CASE(
    "block_int16 stays within 0.5% where one operand's outliers meet the other's small steps") {
  struct imbalance {
    lp::index_t every;  // so many steps
    float factor;       // on A, and its inverse on B
    lp::index_t rows;   // of A that have it
  };
  constexpr lp::index_t m = 200;
  constexpr lp::index_t n = 150;
  constexpr lp::index_t depth = 300;
  for (const auto [every, factor, rows] : {imbalance{256, 3000, m},
                                           {256, 1 / 3000.0F, m},
                                           {256, 3000, 1},
                                           {256, 100, m},
                                           {2, 1000, m},
                                           {16, 300, 60}}) {
    test::random draw(83);
    auto a = draw.values<lp::half>(m * depth);
    auto b = draw.values<lp::half>(depth * n);
    for (lp::index_t k = 5 % every; k < depth; k += every) {
      for (lp::index_t i = 0; i < rows; ++i) a.begin()[i * depth + k] *= lp::half(factor);
      for (lp::index_t j = 0; j < n; ++j) b.begin()[k * n + j] /= lp::half(factor);
    }
    auto c = test::filled<lp::half>(m * n, 0);
    lp::gemm<lp::block_int16>(test::exec(), lp::view(a, m, depth), lp::view(b, depth, n),
                              lp::view(c, m, n));
    double errors = 0;
    double squares = 0;
    for (lp::index_t i = 0; i < rows * n; ++i) {
      double sum = 0;
      for (lp::index_t k = 0; k < depth; ++k)
        sum += double{a.begin()[i / n * depth + k]} * double{b.begin()[k * n + i % n]};
      errors += std::pow(sum - double{c.begin()[i]}, 2);
      squares += sum * sum;
    }
    CHECK(std::sqrt(errors / squares) < 0.005);
  }
}
