#include <algorithm>
#include <cmath>

#include "support/arrays.hpp"

TEST_CASE("noise has its distribution, and its counters fix it") {
  auto values = test::filled<float>(40000, 0);
  // Kolmogorov's distance, which chance takes past 0.01 less than once in a thousand times.
  const auto distance = [&](const auto& share_below) {
    auto sorted = values;
    std::ranges::sort(sorted);
    double worst = 0;
    for (std::size_t i = 0; i < sorted.size(); ++i) {
      worst = std::max(worst,
                       std::abs(share_below(double{sorted[i]}) - static_cast<double>(i) / 40000));
    }
    return worst;
  };
  lp::fill_uniform(test::exec(), lp::view(values), 3, {.seed = 1, .step = 0});
  CHECK(distance([](double x) { return (x + 3) / 6; }) < 0.01);
  lp::fill_normal(test::exec(), lp::view(values, 200, 200), 2, {.seed = 1, .step = 0});
  CHECK(distance([](double x) { return std::erfc(-x / std::sqrt(8)) / 2; }) < 0.01);
  CHECK(std::abs(std::ranges::count_if(values, [](float x) { return std::abs(x) > 6; }) - 108) <
        35);

  auto again = test::filled<float>(2, 0);
  lp::fill_normal(test::exec(), lp::view(again), 2, {.seed = 1, .index = 9000});
  CHECK((again[0] == values[9000] && again[1] == values[9001]));
  lp::fill(test::exec(), lp::view(again), -7);
  CHECK((again[0] == -7 && again[1] == -7));
  CHECK_REFUSED("fill_normal: the size must", lp::fill_normal(test::exec(), lp::view(again), -1));
}
