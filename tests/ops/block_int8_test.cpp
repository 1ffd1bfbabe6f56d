#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "support/products.hpp"

namespace {

// The manual gives other figures for the one unit that adds up in 16 bits.
bool has_narrow_sums() { return lp::instruction_set() == "avx2"; }

// Large enough for int8 to be used wherever a vector unit has them.
struct int8_product {
  static constexpr lp::index_t side = 128;
  static constexpr lp::index_t depth = 320;

  test::random draw{91};
  test::vector<float> a = draw.values<float>(side * depth);
  test::vector<float> b = draw.values<float>(side * depth);
  test::vector<float> c = test::filled<float>(side * side, 0);

  float& of_a(lp::index_t row, lp::index_t k) { return a.begin()[row * depth + k]; }
  float& of_b(lp::index_t k, lp::index_t column) { return b.begin()[k * side + column]; }
  float result(lp::index_t row, lp::index_t column) { return c.begin()[row * side + column]; }

  void multiply() {
    lp::gemm<lp::block_int8>(test::exec(), lp::view(a, side, depth), lp::view(b, depth, side),
                             lp::view(c, side, side));
  }

  double exact(lp::index_t row, lp::index_t column) {
    double sum = 0;
    for (lp::index_t k = 0; k < depth; ++k) sum += double{of_a(row, k)} * double{of_b(k, column)};
    return sum;
  }

  double relative_error() {
    double errors = 0;
    double squares = 0;
    for (lp::index_t i = 0; i < side * side; ++i) {
      const double sum = exact(i / side, i % side);
      errors += std::pow(sum - double{result(i / side, i % side)}, 2);
      squares += sum * sum;
    }
    return std::sqrt(errors / squares);
  }
};

// What the manual's bound takes from each block of a line, by the definition of the rotation.
struct rotated_line {
  double largest[2]{};
  double total[2]{};

  template <class Step>
  explicit rotated_line(const Step& step) {
    for (unsigned k = 0; k < int8_product::depth; ++k) {
      double sum = 0;
      for (unsigned i = 0; i < 64; ++i) {
        const int flips = std::popcount(i & k) + std::popcount(i & i >> 1U);
        sum += (flips % 2 == 0 ? 0.125 : -0.125) * double{step(k / 64 * 64 + i)};
      }
      largest[k / 256] = std::max(largest[k / 256], std::abs(sum));
      total[k / 256] += std::abs(sum);
    }
  }
};

}  // namespace

TEST_CASE("block_int8 is off by about 1%, whatever the mean and the magnitude") {
  struct shift {
    float mean;
    float factor;  // on A, and its inverse on B
  };
  const double limit = has_narrow_sums() ? 0.015 : 0.012;
  for (const auto [mean, factor] : {shift{0, 1}, {3, 1}, {0, 0x1p80F}, {0, 0x1p-80F}}) {
    int8_product p;
    for (float& each : p.a) each = (each + mean) * factor;
    for (float& each : p.b) each /= factor;
    p.multiply();
    CHECK(p.relative_error() < limit);
  }

  int8_product huge;
  for (float& each : huge.a) each *= std::numeric_limits<float>::max();
  for (float& each : huge.b) each *= 0x1p-40F;
  huge.multiply();
  CHECK(huge.relative_error() < limit);
}

TEST_CASE("block_int8 keeps to its bound, with outliers") {
  constexpr lp::index_t side = int8_product::side;
  int8_product p;
  for (lp::index_t line = 0; line < side; line += 2) {
    p.of_a(line, p.draw.between(0, int8_product::depth - 1)) = 1e4F * p.draw.real();
    p.of_b(p.draw.between(0, int8_product::depth - 1), line) = 100 * p.draw.real();
  }
  p.multiply();
  std::vector<rotated_line> columns;
  for (lp::index_t j = 0; j < side; ++j)
    columns.emplace_back([&](lp::index_t k) { return p.of_b(k, j); });
  double worst = 0;
  double among_ordinary = 0;
  for (lp::index_t i = 0; i < side; ++i) {
    const rotated_line row([&](lp::index_t k) { return p.of_a(i, k); });
    for (lp::index_t j = 0; j < side; ++j) {
      const rotated_line& column = columns.begin()[j];
      double bound = 0;
      for (const int block : {0, 1})
        bound +=
            (row.largest[block] * column.total[block] + column.largest[block] * row.total[block]) /
            (has_narrow_sums() ? 88 : 254);
      const double error = std::abs(p.exact(i, j) - double{p.result(i, j)});
      worst = std::max(worst, error / bound);
      if (i % 2 == 1 && j % 2 == 1) among_ordinary = std::max(among_ordinary, error);
    }
  }
  CHECK(worst < 1);
  CHECK(among_ordinary < 0.3);  // of results about 6
}

// Equal lines make every term positive, and the rotation turns these into terms of one size, or
// into a few large ones.
TEST_CASE("no sum of block_int8 overflows, even between equal lines") {
  constexpr lp::index_t side = int8_product::side;
  int8_product p;
  for (lp::index_t line = 0; line < side; ++line) {
    const auto kept = static_cast<unsigned>(1U << (line % 7));  // terms in each rotation
    const auto gap = static_cast<unsigned>(1 + line % 2);
    for (unsigned k = 0; k < int8_product::depth; ++k) {
      float sum = 0;
      for (unsigned i = k % 64, term = 0; term < kept; ++term)
        sum += (std::popcount(i & term * gap) + std::popcount(i & i >> 1U)) % 2 == 0 ? 1.0F : -1.0F;
      p.of_a(line, k) = line % 3 == 0 ? -sum : sum;
      p.of_b(k, line) = line % 5 == 0 ? -sum : sum;
    }
  }
  p.multiply();
  double worst = 0;
  for (lp::index_t i = 0; i < side * side; ++i) {
    const lp::index_t row = i / side;
    const lp::index_t column = i % side;
    const double norms = std::sqrt(std::abs(p.exact(row, row) * p.exact(column, column)));
    worst = std::max(worst, std::abs(p.exact(row, column) - double{p.result(row, column)}) / norms);
  }
  CHECK(worst < 0.015);
}

TEST_CASE("block_int8 carries what is not finite to its row or column, and no further") {
  constexpr lp::index_t side = int8_product::side;
  for (const float bad :
       {std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
    int8_product p;
    std::ranges::fill(p.a, 0.0F);
    p.of_a(2, 300) = bad;
    p.of_b(7, 9) = -bad;
    p.multiply();
    lp::index_t wrong = 0;
    for (lp::index_t i = 0; i < side * side; ++i) {
      const float result = p.result(i / side, i % side);
      wrong += (i / side == 2 || i % side == 9 ? !std::isfinite(result) : result == 0) ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("under block_int8, a pixel's outlier reaches only the patches that hold it") {
  constexpr lp::index_t side = 14;
  constexpr lp::index_t filters = 64;
  test::random draw(92);
  auto x = draw.values<lp::bfloat16>(side * side * 32);
  const auto w = draw.values<lp::bfloat16>(filters * 9 * 32);
  const auto convolved = [&]<class Matmul>(Matmul) {
    auto y = test::filled<float>(side * side * filters, 0);
    lp::conv2d<Matmul>(test::exec(), lp::view(x, 1, side, side, 32), lp::view(w, filters, 3, 3, 32),
                       lp::view(y, 1, side, side, filters), {.padding = {1, 1}});
    return y;
  };
  const auto ordinary = convolved(lp::as_stored{});
  for (const float outlier : {1.0F, 30.0F, 1e6F, std::numeric_limits<float>::infinity()}) {
    x.begin()[(5 * side + 6) * 32 + 7] = lp::bfloat16(outlier);
    const auto y = convolved(lp::block_int8{});
    lp::index_t wrong = 0;
    for (lp::index_t i = 0; i < side * side * filters; ++i) {
      const bool holds_it =
          std::abs(i / filters / side - 5) <= 1 && std::abs(i / filters % side - 6) <= 1;
      const bool is_right =
          holds_it ? std::isfinite(y.begin()[i]) == std::isfinite(outlier)
                   : std::abs(y.begin()[i] - ordinary.begin()[i]) < 0.8F;  // of about 6
      wrong += is_right ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

#if !defined(TEST_ON_GPU)  // where it is as_stored, and the model would take long
TEST_CASE("block_int8 agrees with doubles, for any layout and depth") {
  test::random draw(90);
  for (int trial = 0; trial < 6; ++trial) {
    const lp::index_t m = draw.between(190, 220);
    const lp::index_t n = draw.between(190, 220);
    test::try_gemm<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(
        test::exec(), draw, m, n, draw.one_of({192, 250, 317, 449}));
  }
}

TEST_CASE("an operand that is quantised once for a batch gives each its own bits") {
  constexpr lp::index_t side = 192;
  const lp::parallel cpu = test::exec();
  test::random draw(93);
  const auto many = draw.values<lp::bfloat16>(3 * side * side);
  const auto values = draw.values<lp::bfloat16>(side * side);
  const auto one = lp::view(values, side, side);
  const auto in_turns = [&](bool is_b) {
    std::vector<float> c(many.size());
    for (lp::index_t first = 0; first < std::ssize(c); first += side * side) {
      const auto other = lp::view(many.data() + first, side, side);
      lp::gemm<lp::block_int8>(cpu, is_b ? other : one, is_b ? one : other,
                               lp::view(c.data() + first, side, side));
    }
    return c;
  };
  std::vector<float> c(many.size());
  lp::gemm<lp::block_int8>(cpu, one, lp::view(many, 3, side, side), lp::view(c, 3, side, side));
  CHECK(c == in_turns(false));
  lp::gemm<lp::block_int8>(cpu, lp::view(many, 3, side, side), one, lp::view(c, 3, side, side));
  CHECK(c == in_turns(true));
}

TEST_CASE("block_int8 agrees with doubles in convolutions of whole rotations") {
  test::try_int8_convs<lp::bfloat16, float>(lp::parallel{}, 25);
}

TEST_CASE("operands that are too large to share, or to keep, give the bits of int8_operands" *
          doctest::test_suite("long")) {
  const lp::parallel cpu{.threads = 3};
  test::random draw(27);
  const auto values = draw.values<lp::bfloat16>(6700 * 2600);
  // A is too large; B is; and the sum is so long that a thread cannot keep its rows of A.
  constexpr lp::index_t shapes[][3] = {{6700, 640, 2600}, {640, 6700, 2600}, {600, 600, 12000}};
  for (const auto& [m, n, k] : shapes) {
    const auto a = lp::view(values.data(), m, k);
    const auto b = lp::view(values.data(), k, n);
    std::vector<float> c(static_cast<std::size_t>(m * n));
    if (!lp::gemm_takes_int8(cpu, a, b)) continue;
    const lp::product_plan plan = lp::gemm_plan<lp::block_int8>(cpu, a, b, lp::view(c, m, n));
    CHECK((m > n ? !plan.shares_a : !plan.goes_along_rows));
    lp::gemm<lp::block_int8>(cpu, a, b, lp::view(c, m, n));

    lp::int8_operand<lp::bfloat16> whole_a(lp::gemm_side::a, cpu);
    lp::int8_operand<lp::bfloat16> whole_b(lp::gemm_side::b, cpu);
    lp::quantize(cpu, a, whole_a), lp::quantize(cpu, b, whole_b);
    std::vector<float> expected(c.size());
    lp::gemm<lp::block_int8>(cpu, whole_a, whole_b, lp::view(expected, m, n));
    CHECK(c == expected);
  }
}

TEST_CASE("block_int8 multiplies large operands" * doctest::test_suite("long")) {
  test::random draw(26);
  test::try_gemm<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(lp::parallel{}, draw, 1700, 190,
                                                                    2600);
  test::try_gemm<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(lp::parallel{}, draw, 190, 1700,
                                                                    2600);
}
#endif
