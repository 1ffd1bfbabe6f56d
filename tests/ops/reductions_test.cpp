#include <cmath>
#include <limits>

#include "support/doubles.hpp"

namespace {

// A sum with no error to speak of, and the scale of the bound that docs/contract.md states.
struct careful_sum {
  long double total = 0;
  long double lost = 0;
  long double magnitudes = 0;

  void add(long double term) {
    const long double next = total + term;
    lost += std::abs(total) >= std::abs(term) ? total - next + term : term - next + total;
    total = next;
    magnitudes += std::abs(term);
  }

  template <class Result>
  bool allows(Result found, lp::index_t count) const {
    const auto roundings = static_cast<long double>(std::min<lp::index_t>(count + 1, 550));
    return std::abs(found - (total + lost)) <=
           roundings * std::numeric_limits<Result>::epsilon() / 2 * magnitudes;
  }
};

template <class Result, class X, class Y>
void check_reductions(const X& x, const Y& y) {
  careful_sum plain;
  careful_sum products;
  careful_sum squares;
  for (lp::index_t i = 0; i < x.size(); ++i) {
    const auto left = static_cast<long double>(test::element_at(x, i));
    plain.add(left);
    products.add(left * static_cast<long double>(test::element_at(y, i)));
    squares.add(left * left);
  }
  INFO(x.size(), " elements");
  CHECK(plain.allows(lp::sum<Result>(test::exec(), x), x.size()));
  CHECK(products.allows(lp::dot<Result>(test::exec(), x, y), x.size()));
  const auto root = std::sqrt(squares.total + squares.lost);
  CHECK(careful_sum{root, 0, root}.allows(lp::norm<Result>(test::exec(), x), x.size()));
}

template <class Result, class T>
Result norm_of_copies(T value, lp::index_t count) {
  const test::vector<T> values(static_cast<std::size_t>(count), value);
  return lp::norm<Result>(test::exec(), lp::view(values));
}

}  // namespace

TEST_CASE("sum, dot and norm stay within their bound, at any length and with any strides") {
  test::random draw(12);
  for (const lp::index_t length : {0, 1, 7, 16, 33, 8192, 8193, 70001}) {
    const auto halves = draw.values<lp::half>(length);
    auto doubles = draw.values<double>(length);
    for (double& each : doubles) each = each / 3 + 1;
    check_reductions<float>(lp::view(halves), lp::view(halves));
    check_reductions<double>(lp::view(doubles), lp::view(halves));
  }
  for (int trial = 0; trial < 10; ++trial) {
    const lp::index_t shape[] = {draw.between(1, 150), draw.between(1, 90)};
    const test::scattered<lp::bfloat16, 2> x(draw, shape);
    const test::scattered<double, 2> y(draw, shape);
    check_reductions<double>(x.view(), y.view());
  }
}

TEST_CASE("a sum in double keeps what one in float loses, and doubles are never narrowed first") {
  const test::vector<float> terms{0x1p30F, 1, -0x1p30F, 0.5F};
  CHECK(lp::sum<double>(test::exec(), lp::view(terms)) == 1.5);
  const test::vector<double> wide{1e300, 0, -1e300, 0.25};
  CHECK(lp::sum<float>(test::exec(), lp::view(wide)) == 0.25F);
}

TEST_CASE("reductions read packed arrays") {
  const test::vector<std::uint8_t> bytes(50, 0x72);  // 1 and 6
  const auto packed = lp::packed<lp::float4_e2m1fn>(lp::view(bytes), 100);
  CHECK(lp::sum<float>(test::exec(), packed) == 350);
  CHECK(lp::dot<float>(test::exec(), packed, packed) == 1850);
}

TEST_CASE("a norm neither overflows nor vanishes when its result fits") {
  for (const int exponent : {-1074, -1000, -560, -500, 0, 510, 1000, 1018}) {
    const double value = std::ldexp(1, exponent);
    CHECK(norm_of_copies<double>(value, 1024) == 32 * value);
  }
  for (const int exponent : {-133, -100, -70, -40, 62, 100, 122}) {
    const auto value = lp::bfloat16(std::ldexp(1, exponent));
    CHECK(norm_of_copies<float>(value, 1024) == 32 * value);
  }
  CHECK(norm_of_copies<double>(0.0, 9) == 0);
  CHECK(std::isinf(norm_of_copies<double>(0x1p1023, 9)));
  CHECK(std::isinf(norm_of_copies<float>(lp::bfloat16(test::infinity), 9)));
  CHECK(std::isnan(norm_of_copies<float>(lp::bfloat16(test::nan), 9)));
}

TEST_CASE("dot refuses arrays of different shapes") {
  const test::vector<lp::half> x(5);
  CHECK_REFUSED("dot: y has shape [4] but must have [5]",
                (void)lp::dot<float>(test::exec(), lp::view(x), lp::view(x.data(), 4)));
}

#if !defined(TEST_ON_GPU)
TEST_CASE("reductions have the same bits on any number of threads") {
  // The longer one has several chunks in each item.
  for (const lp::index_t length : {100'003, 9'000'001}) {
    auto x = test::random(3).values<lp::half>(100'003);
    x.resize(static_cast<std::size_t>(length), lp::half(0.1));
    const auto results = [&](int threads) {
      const lp::parallel exec{.threads = threads};
      return std::array{lp::sum<float>(exec, lp::view(x)), lp::norm<float>(exec, lp::view(x)),
                        lp::dot<float>(exec, lp::view(x), lp::view(x))};
    };
    const auto alone = results(1);
    CHECK(results(2) == alone);
    CHECK(results(5) == alone);
    careful_sum exact;
    for (std::size_t i = 0; i < 100'003; ++i) exact.add(static_cast<long double>(x[i]));
    exact.add(static_cast<long double>(length - 100'003) * static_cast<long double>(lp::half(0.1)));
    CHECK(exact.allows(alone[0], length));
  }
}
#endif
