#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "support/checks.hpp"
#include "support/reference.hpp"

namespace {

// Chi-squared for the joint distribution of the top four bits of two draws, as a z-score.
template <class First, class Second>
double dependence(const First& first, const Second& second) {
  constexpr int samples = 1 << 15;
  std::array<int, 256> counts{};
  for (std::uint64_t i = 0; i < samples; ++i) {
    ++counts.at(lp::random_bits(first(i)) >> 28U << 4U | lp::random_bits(second(i)) >> 28U);
  }
  constexpr double expected = samples / 256.0;
  double chi_squared = 0;
  for (const int count : counts) chi_squared += (count - expected) * (count - expected) / expected;
  return std::abs(chi_squared - 255) / std::sqrt(2 * 255.0);
}

lp::stochastic with_counter(int which, std::uint64_t value, lp::stochastic counters = {.step = 0}) {
  if (which == 0) counters.seed = value;
  if (which == 1) counters.stream = value;
  if (which == 2) counters.step = value;
  if (which == 3) counters.index = value;
  return counters;
}

template <class T, class Number>
double share_rounded_up(Number x, int draws) {
  int up = 0;
  for (int i = 0; i < draws; ++i) {
    up += Number{float{lp::cast<T>(x, lp::stochastic{.seed = 3, .index = i})}} > x ? 1 : 0;
  }
  return static_cast<double>(up) / draws;
}

}  // namespace

static_assert(lp::cast<lp::bfloat16>(1.5F, lp::stochastic{.seed = 7}) == 1.5F);

TEST_CASE_TEMPLATE("stochastic rounding goes up exactly when the noise says so", T, NARROW_TYPES) {
  using reference = test::reference<T>;
  int wrong = 0;
  lp::stochastic counters{.seed = 1, .stream = 2, .step = 3};
  for (const float x : reference::hard_floats(50000)) {
    ++counters.index;
    const float got = lp::cast<T>(x, counters, lp::saturate_keep_inf{});
    if (!std::isfinite(x)) {
      wrong +=
          test::same_number(got, reference::template nearest<lp::saturate_keep_inf>(x)) ? 0 : 1;
      continue;
    }
    // With uniform noise, agreeing with this to 2^-16 is the promised bound on the bias.
    const double size = std::abs(double{x}) / reference::gap(x);
    const double sum = size + lp::random_bits(counters) * 0x1p-32;
    const auto is = [&](double steps) {
      const double rounded = std::copysign(std::floor(steps) * reference::gap(x), double{x});
      return test::same_number(got, reference::template limited<lp::saturate_keep_inf>(rounded, x));
    };
    wrong += is(sum) || is(std::max(sum - 0x1p-16, size)) ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE_TEMPLATE("stochastic rounding has no bias, subnormals included", T, NARROW_TYPES) {
  using reference = test::reference<T>;
  constexpr int draws = 1 << 15;
  for (const unsigned code : {0U, 1U, reference::largest_code / 2, reference::largest_code - 1}) {
    for (const double share : {1.0 / 64, 0.25, 0.5, 0.875}) {
      const double x = reference::value(code) + share * reference::gap(reference::value(code));
      const double limit = 4.5 * std::sqrt(share * (1 - share) / draws);
      CHECK(std::abs(share_rounded_up<T>(x, draws) - share) < limit);
      CHECK(std::abs(share_rounded_up<T>(static_cast<float>(-x), draws) - (1 - share)) < limit);
    }
  }
}

TEST_CASE("stochastic cases that other libraries got wrong") {
  CHECK(share_rounded_up<lp::float8_e5m2>(0x1.2p-14F, 1 << 16) ==
        doctest::Approx(0.5).epsilon(0.005));
  for (int i = 0; i < 100; ++i) {
    const lp::stochastic counters{.index = i};
    CHECK(std::isnan(float{lp::cast<lp::bfloat16>(lp::lane::from_bits(0x7fffffffU), counters)}));
    CHECK(std::isnan(float{lp::cast<lp::bfloat16>(lp::lane::from_bits(0xff800001U), counters)}));
  }
}

TEST_CASE("a neighbour past the largest value follows the overflow policy") {
  int infinite = 0;
  for (int i = 0; i < 1000; ++i) {
    const lp::stochastic counters{.index = i};
    infinite += std::isinf(float{lp::cast<lp::half>(65520.0F, counters)}) ? 1 : 0;
    CHECK(lp::cast<lp::half>(65520.0F, counters, lp::saturate{}) == 65504.0F);
  }
  CHECK(std::abs(infinite - 500) < 70);
}

TEST_CASE("noise is independent across seed, stream, step and index") {
  for (int swept = 0; swept < 4; ++swept) {
    for (int moved = 0; moved < 4; ++moved) {
      for (unsigned bit = 0; bit < 64; bit += moved == 3 && swept == 3 ? 1 : 9) {
        // Along one counter, pairs of draws that are a power of two apart in another, or in it.
        const std::uint64_t distance = std::uint64_t{1} << bit;
        const auto first = [&](std::uint64_t i) { return with_counter(swept, i); };
        const auto second = [&](std::uint64_t i) {
          return with_counter(moved, distance + (moved == swept ? i : 0), first(i));
        };
        INFO("counters ", swept, " and ", moved, ", bit ", bit);
        CHECK(dependence(first, second) < 5);
      }
    }
  }
}

TEST_CASE("the step may be read through a pointer") {
  std::int64_t step = 4;
  const lp::stochastic counters{.step = &step};
  CHECK(lp::random_bits(counters) == lp::random_bits({.step = 4}));
  step = 5;
  CHECK(lp::random_bits(counters) == lp::random_bits({.step = 5}));
}

TEST_CASE("without a step or an index, each cast draws fresh noise, which its seed repeats") {
  const auto sum_of_tenths = [](int seed) {
    lp::seed_rounding(seed);
    lp::half sum{};
    std::vector<float> sums;
    for (int i = 0; i < 5000; ++i) {
      sum = lp::cast<lp::half>(sum + 0.1, lp::stochastic{.seed = seed});
      sums.push_back(sum);
    }
    return sums;
  };
  const auto sums = sum_of_tenths(7);
  CHECK(std::abs(sums.back() - 500) < 25);  // four standard deviations
  CHECK(sum_of_tenths(8) != sums);
  CHECK(sum_of_tenths(7) == sums);
}

TEST_CASE("each seed and stream counts its own calls, on whichever threads they come") {
  lp::seed_rounding(9, 1);
  for (int step = 0; step < 4; ++step) {
    std::uint32_t drawn = 0;
    std::thread([&] { drawn = lp::random_bits({.seed = 9, .stream = 1}); }).join();
    CHECK(drawn == lp::random_bits({.seed = 9, .stream = 1, .step = step}));
    CHECK(lp::random_bits({.seed = 9, .stream = 2}) != lp::random_bits({.seed = 10, .stream = 1}));
  }
}

TEST_CASE("noise stays fresh under more seeds than there are counts") {
  const auto counts = std::make_unique<lp::detail::call_counts>();
  int repeats = 0;
  for (int seed = 0; seed < 40000; ++seed) {
    const std::uint64_t first = counts->next({.seed = seed});
    repeats += counts->next({.seed = seed}) == first ? 1 : 0;
  }
  CHECK(repeats == 0);
}
