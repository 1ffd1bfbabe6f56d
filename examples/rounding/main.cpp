// A small term vanishes when it is added to a large sum, unless the sum is rounded stochastically.
#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdlib>
#include <exception>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include "common/outputs.hpp"
#include "common/plot.hpp"
#include "lowprec/numbers.hpp"

namespace lp = lowprec;

namespace examples {

// 1 + 1/2 + 1/3 + ...
template <class Real>
curve harmonic_sum() {
  curve path;
  Real sum = 0;
  for (int n = 1; n <= 100'000; ++n) {
    sum += 1.0 / n;
    if (n % 500 == 1 || n == 100'000) path.push_back({static_cast<double>(n), sum});
  }
  return path;
}

// Logistic growth, y' = y (1 - y), by Euler's method.
template <class Real>
curve logistic_growth() {
  constexpr double step = 1.0 / 1024;
  curve path;
  Real y = 0.015625;
  for (int n = 0; n <= 10 * 1024; ++n) {
    if (n % 64 == 0) path.push_back({n * step, y});
    y += step * y * (1 - y);
  }
  return path;
}

template <class Solve>
panel solved_three_ways(const std::string& title, const std::string& x_name, const Solve& solve) {
  return {title,
          x_name,
          {{"double", solve(double{})},
           {"half, to nearest", solve(lp::rounded<lp::half, lp::nearest_even>{})},
           {"half, stochastic", solve(lp::rounded<lp::half, lp::stochastic>{})}}};
}

void print_final_values(const std::vector<panel>& problems) {
  std::cout << "problem           arithmetic          result    error\n" << std::fixed;
  for (const panel& problem : problems) {
    const double exact = problem.lines.front().points.back().y;
    for (const auto& [arithmetic, points] : problem.lines) {
      std::cout << std::left << std::setw(18) << problem.title << std::setw(18) << arithmetic
                << std::right << std::setw(8) << std::setprecision(4) << points.back().y
                << std::setw(8) << std::setprecision(1)
                << 100 * std::abs(points.back().y / exact - 1) << "%\n";
    }
  }
}

}  // namespace examples

int main(int argc, char** argv) try {
  std::string plot = "rounding.svg";
  unsigned seed = 0;
  CLI::App app("Solves two problems in half, rounded to nearest and stochastically.", "rounding");
  app.add_option("--plot", plot, "Where to write the SVG plot")->capture_default_str();
  app.add_option("--seed", seed, "Fixes the noise");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }

  using namespace examples;
  check_outputs({{{"--plot", plot}, ">Harmonic sum<"}});
  lp::seed_rounding(seed);
  const std::vector problems = {
      solved_three_ways("Harmonic sum", "terms",
                        []<class Real>(Real) { return harmonic_sum<Real>(); }),
      solved_three_ways("Logistic growth", "time",
                        []<class Real>(Real) { return logistic_growth<Real>(); })};
  print_final_values(problems);
  write_plot(plot, problems);
  std::cout << "The plot is " << plot << '\n';
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  std::cerr << "rounding: " << failure.what() << '\n';
  return EXIT_FAILURE;
}
