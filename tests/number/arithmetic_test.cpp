// Arithmetic of the plain types and of lp::rounded, against MPFR.
#include <array>
#include <cmath>
#include <complex>
#include <random>
#include <thread>
#include <vector>

#include "support/oracle.hpp"

namespace {

constexpr std::array operations = {"sum", "difference", "product", "quotient", "root", "fma"};
using results = std::array<double, operations.size()>;

template <class Number, class T>
results compute(T x, T y, T z) {
  const Number a = x;
  const Number b = y;
  return {a + b, a - b, a * b, a / b, sqrt(a), fma(a, b, Number{z})};
}

// The mode gives only the sign of a zero.
void compute_exactly(std::size_t operation, double x, double y, double z, mpfr_rnd_t mode,
                     mpfr_ptr result) {
  const test::real a(x);
  const test::real b(y);
  constexpr std::array of_two = {mpfr_add, mpfr_sub, mpfr_mul, mpfr_div};
  if (operation < of_two.size()) of_two.at(operation)(result, a, b, mode);
  if (operation == 4) mpfr_sqrt(result, a, mode);
  if (operation == 5) mpfr_fma(result, a, b, test::real(z), mode);
}

// `rounded` has a row for each fixed rounding, and then one for stochastic.
void judge_all(test::verdicts& verdicts, double a, double b, double c, const results& plain,
               const std::array<results, 7>& rounded) {
  for (std::size_t i = 0; i < operations.size(); ++i) {
    verdicts.about(operations.at(i), a, b);
    test::real exact;
    compute_exactly(i, a, b, c, MPFR_RNDN, exact);
    verdicts.judge(plain.at(i), exact, test::nearest_even);
    verdicts.judge_stochastic(rounded.back().at(i), exact);
    for (const auto name : {test::nearest_even, test::nearest_away, test::toward_zero, test::upward,
                            test::to_odd, test::downward}) {
      if (name == test::downward && mpfr_cmp_si_2exp(exact, 0, 0) == 0)
        compute_exactly(i, a, b, c, MPFR_RNDD, exact);
      verdicts.judge(rounded.at(name).at(i), exact, name);
    }
  }
}

template <class T>
void check_arithmetic(unsigned most) {
  test::verdicts verdicts(test::facts_of<T>());
  const std::vector<T> values = test::values_to_try<T>(most);
  std::mt19937 random(most);
  for (const T a : values) {
    for (const T b : values) {
      // Half of the addends nearly cancel the product.
      const T c = random() % 2 == 0 ? values[random() % values.size()] : -(a * b);
      std::array<results, 7> rounded{};
      test::for_each_fixed_rounding([&]<class Rounding>(Rounding, test::rounding_name name) {
        rounded.at(name) = compute<lp::rounded<T, Rounding>>(a, b, c);
      });
      rounded.back() = compute<lp::rounded<T, lp::stochastic>>(a, b, c);
      judge_all(verdicts, a, b, c, compute<T>(a, b, c), rounded);
    }
  }
}

// Written for float and double.
template <class Real>
Real newton_root(Real square) {
  using std::abs;
  Real x = 1;
  for (int i = 0; i < 50 && abs(x * x - square) > 2 * std::numeric_limits<Real>::epsilon(); ++i) {
    x -= 0.5 * (x - square / x);
    x = std::max(x, Real(0.25));
  }
  return x;
}

using noisy = lp::rounded<lp::bfloat16, lp::stochastic>;

float noisy_sum() {
  noisy sum = 0;
  for (int i = 0; i < 20000; ++i) sum += 0.01;
  return sum;
}

}  // namespace

using upward_half = lp::rounded<lp::half, lp::upward>;
static_assert(sizeof(upward_half) == 2 && std::is_trivially_copyable_v<upward_half>);
static_assert(std::is_same_v<decltype(2.0 * upward_half{} + 1), upward_half>);
static_assert(std::is_same_v<decltype(lp::half{} - upward_half{}), upward_half>);
static_assert(std::is_same_v<decltype(pow(upward_half{}, 2)), upward_half>);
static_assert(upward_half{1} / 3 > 1.0 / 3 && noisy{0.5} == 0.5);
static_assert(std::numeric_limits<upward_half>::round_style == std::round_toward_infinity);
static_assert(std::numeric_limits<lp::rounded<float>>::epsilon() == 0x1p-23F);

TEST_CASE_TEMPLATE("every operation rounds its exact result, on all pairs of a small format", T,
                   ALL_TYPES) {
  check_arithmetic<T>(sizeof(T) == 1 ? 256 : 120);
}

TEST_CASE_TEMPLATE("every operation rounds its exact result, on many pairs" *
                       doctest::test_suite("long"),
                   T, lp::half, lp::bfloat16, lp::tfloat32, test::e6m17) {
  check_arithmetic<T>(700);
}

TEST_CASE_TEMPLATE("a double operand is not rounded first", T, lp::half, float) {
  test::verdicts verdicts(test::facts_of<T>());
  std::mt19937 random(1);
  std::lognormal_distribution<double> size(0, 4);
  for (int trial = 0; trial < 3000; ++trial) {
    const double a = T(size(random));
    const double goal = T(-size(random));
    // Each but the last two brings one operation within a double's rounding of `goal`.
    for (const double b : {goal - a, a - goal, goal / a, a / goal, 1e150, -1e-150}) {
      test::for_each_fixed_rounding([&]<class Rounding>(Rounding, test::rounding_name name) {
        const lp::rounded<T, Rounding> x = a;
        const std::array<double, 4> found = {b + x, x - b, b * x, x / b};
        for (std::size_t i = 0; i < found.size(); ++i) {
          test::real exact;
          compute_exactly(i, a, b, 0, name == test::downward ? MPFR_RNDD : MPFR_RNDN, exact);
          verdicts.about(operations.at(i), a, b);
          verdicts.judge(found.at(i), exact, name);
        }
      });
    }
  }
}

TEST_CASE("a constant operand is not saturated, and keeps the sign of its zero") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr lp::rounded<lp::half, lp::nearest_even, lp::saturate> x = 1000;
  static_assert(x * 4 == 4000);
  CHECK(x / infinity == 0);
  CHECK(x - infinity == -65504);
  const lp::rounded<lp::float8_e4m3fnuz, lp::nearest_even, lp::saturate> one = 1;
  CHECK(one / -0.0F == -240);
}

TEST_CASE("templated code takes rounded as it takes double") {
  CHECK(std::abs(newton_root<double>(2) - std::sqrt(2.0)) < 1e-15);
  CHECK(std::abs(newton_root<upward_half>(2) - std::sqrt(2.0)) < 2e-3);
  CHECK(std::abs(newton_root<noisy>(2) - std::sqrt(2.0)) < 2e-2);
  CHECK(std::norm(std::complex<upward_half>(1, 2) * std::complex<upward_half>(3, 4)) == 125);

  upward_half bound = 1;
  bound += lp::bfloat16(1e-10);
  CHECK(bound > 1);
  CHECK(copysign(2.0, -bound) == -2);

  upward_half count = 2047;
  CHECK(count++ == 2047);
  CHECK(++count == 2050);
  lp::half plain{2047};
  CHECK(plain++ == 2047);
  CHECK(--plain == 2047);
}

TEST_CASE("each thread has a stream of noise, which a seed restarts") {
  lp::seed_rounding(7);
  const float first = noisy_sum();
  CHECK(std::abs(first - 200) < 40);
  CHECK(noisy_sum() != first);

  std::array<float, 3> on_threads{};
  lp::seed_rounding(7);
  std::thread([&] { on_threads[0] = noisy_sum(); }).join();
  std::thread([&] { on_threads[1] = noisy_sum(); }).join();
  std::thread([&] {
    lp::seed_rounding(7);
    on_threads[2] = noisy_sum();
  }).join();
  CHECK(noisy_sum() == first);
  CHECK(on_threads[0] != on_threads[1]);
  CHECK(on_threads[2] == first);
}

TEST_CASE("a thread's noise is even, and independent at any distance") {
  constexpr std::size_t count = 1 << 18;
  lp::detail::noise_stream stream(3, 0);
  std::vector<std::uint32_t> drawn(2 * count);
  for (std::uint32_t& each : drawn) each = stream.next<std::uint32_t>().fraction;
  // Fibonacci numbers are the distances at which its counter most nearly repeats.
  for (const std::size_t distance : {1U, 2U, 7U, 256U, 610U, 4181U, 46368U, 65536U, 196418U}) {
    std::array<double, 256> pairs{};
    for (std::size_t i = 0; i < count; ++i)
      ++pairs.at((drawn[i] >> 28U) * 16 + (drawn[i + distance] >> 28U));
    double chi_square = 0;
    for (const double found : pairs) chi_square += std::pow(found - count / 256.0, 2) * 256 / count;
    INFO("distance ", distance);
    CHECK(std::abs(chi_square - 255) < 5 * std::sqrt(2 * 255));
  }
}

TEST_CASE_TEMPLATE("noise carries a term of 2^-14 of the last bit", T, lp::half, lp::bfloat16) {
  lp::seed_rounding(5);
  const lp::rounded<T, lp::stochastic> large = 1024;
  const lp::rounded<T, lp::stochastic> small = T(std::numeric_limits<T>::epsilon() / 16);
  int carries = 0;
  for (int i = 0; i < 1 << 22; ++i) carries += large + small > large ? 1 : 0;
  CHECK(std::abs(carries - 256) < 5 * 16);
}

TEST_CASE_TEMPLATE("complex products and quotients do not overflow on their way", T, lp::half,
                   lp::rounded<lp::half>) {
  const auto number = [](double real, double imaginary) {
    return std::complex<T>(T(real), T(imaginary));
  };
  for (const double size : {100.0, 0x1p-16}) {
    std::complex<T> z = number(3 * size, 4 * size);
    CHECK((z / z == number(1, 0)));
    CHECK((T(25 * size) / z == number(3, -4)));
    z /= number(0, size);
    CHECK((z == number(4, -3)));
  }
  CHECK((number(260, 100) * number(260, 100) == number(57600, 52000)));
}
