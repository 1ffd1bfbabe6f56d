// Solves dense linear systems to double's accuracy, with nearly all of the work in 16 bits.
#include <CLI/CLI.hpp>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <iomanip>
#include <iostream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "common/outputs.hpp"
#include "common/plot.hpp"
#include "solve/lapack.hpp"
#include "solve/matrix_market.hpp"
#include "solve/refinement.hpp"

namespace examples::solver {
namespace {

struct choices {
  std::string data;
  std::string right_side;
  std::string out;
  std::string plot = "solve.svg";
  index_t size = 4000;
  double condition = 10;
  int threads = 0;
  unsigned seed = 0;
};

struct number_format {
  const char* name;
  solution (*refine)(const lp::parallel&, const linear_system&);
};

constexpr std::array number_formats{number_format{"float", refine<float>},
                                    number_format{"half", refine<lp::half>},
                                    number_format{"bfloat16", refine<lp::bfloat16>}};

// Its solution is random, or all ones without a seed.
linear_system with_right_side(dense_matrix a, std::optional<unsigned> seed) {
  std::vector<double> x(static_cast<std::size_t>(a.columns), 1);
  if (seed) {
    std::mt19937_64 random(*seed);
    std::ranges::generate(x, [&] { return std::normal_distribution<double>()(random); });
  }
  std::vector<double> b(x.size());
  lp::gemm(lp::parallel{}, a.view(), lp::view(x), lp::view(b));
  return {std::move(a), std::move(b)};
}

linear_system read_system(const choices& chosen) {
  dense_matrix a = read_matrix_market(chosen.data);
  const auto shape = [](const dense_matrix& matrix) {
    return std::to_string(matrix.rows) + " x " + std::to_string(matrix.columns);
  };
  if (a.rows != a.columns)
    throw std::runtime_error(chosen.data + " is " + shape(a) + ", but must be square");
  if (chosen.right_side.empty()) return with_right_side(std::move(a), std::nullopt);
  dense_matrix b = read_matrix_market(chosen.right_side);
  if (std::ssize(b.values) != a.rows || std::min(b.rows, b.columns) != 1) {
    throw std::runtime_error(chosen.right_side + " is " + shape(b) + ", but must be a vector of " +
                             std::to_string(a.rows));
  }
  return {std::move(a), std::move(b.values)};
}

line convergence(const char* name, const solution& found) {
  line digits{name, {}};
  for (const double error : found.errors) {
    digits.points.push_back(
        {static_cast<double>(digits.points.size()), -std::log10(std::clamp(error, 1e-18, 1.0))});
  }
  return digits;
}

// Prints how many iterations each format needs as the condition number grows.
std::vector<panel> study_conditions(const lp::parallel& exec, unsigned seed) {
  constexpr index_t size = 500;
  std::cout << "Iterations to double's accuracy, with " << size << " unknowns:\ncondition";
  panel summary{"Iterations, as far as each converges", "log10 of the condition number", {}};
  for (const number_format& each : number_formats) {
    std::cout << std::setw(10) << each.name;
    summary.lines.emplace_back();  // without a key, which would cover the lowest line
  }
  std::vector<panel> panels;
  for (int power = 1; power <= 9; ++power) {
    linear_system system =
        with_right_side(with_condition_number(size, std::pow(10, power), seed), seed);
    equilibrate(system);
    const std::string condition = "1e" + std::to_string(power);
    panel curves{"Digits of backward accuracy, at condition " + condition, "iterations", {}};
    std::cout << '\n' << std::setw(9) << condition;
    for (std::size_t i = 0; i < number_formats.size(); ++i) {
      const solution found = number_formats.at(i).refine(exec, system);
      curves.lines.push_back(convergence(number_formats.at(i).name, found));
      std::cout << std::setw(10)
                << (found.has_converged() ? std::to_string(found.iterations()) : "never");
      if (found.has_converged()) {
        summary.lines[i].points.push_back(
            {static_cast<double>(power), static_cast<double>(found.iterations())});
      }
    }
    if (power == 1 || power == 3 || power == 5) panels.push_back(curves);
  }
  std::cout << "\n\n";
  panels.push_back(summary);
  return panels;
}

// Times every solver on one system.
class comparison {
 public:
  comparison(const lp::parallel& exec, const linear_system& system)
      : exec_(exec), system_(system), residual_(exec, system) {}

  void run() {
    std::cout << "solver          seconds  speedup  iterations  backward error\n";
    lapack_solver in_double(system_);
    enter("LAPACK dgesv", [&] { return solution{std::move(in_double).dgesv(), {}}; });
    in_double = lapack_solver(system_);
    enter("LAPACK dsgesv", [&] { return solution{std::move(in_double).dsgesv(), {}}; });
    for (const number_format& each : number_formats) {
      const solution found = enter(each.name, [&] { return each.refine(exec_, system_); });
      curves_.lines.push_back(convergence(each.name, found));
    }
    std::cout << "LAPACK is " << openblas_get_config() << ".\n";
  }

  const panel& curves() const { return curves_; }

  // Ours with the least error, or nothing if none has converged.
  const std::optional<solution>& best() const { return best_; }

 private:
  solution enter(const char* name, const auto& solve) {
    const auto start = std::chrono::steady_clock::now();
    solution found = solve();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (first_seconds_ == 0) first_seconds_ = took.count();
    const bool is_ours = !found.errors.empty();
    std::cout << std::left << std::setw(14) << name << std::right << std::fixed
              << std::setprecision(3) << std::setw(9) << took.count() << std::setprecision(2)
              << std::setw(9) << first_seconds_ / took.count() << std::setw(12)
              << (is_ours ? std::to_string(found.iterations()) : "-") << std::scientific
              << std::setprecision(1) << std::setw(16) << residual_.update(found.x)
              << (is_ours && !found.has_converged() ? "  did not converge" : "") << std::endl;
    if (is_ours && found.has_converged() && (!best_ || found.errors.back() < best_->errors.back()))
      best_ = found;
    return found;
  }

  lp::parallel exec_;
  const linear_system& system_;
  residual residual_;
  double first_seconds_ = 0;
  panel curves_{"Digits of backward accuracy", "iterations", {}};
  std::optional<solution> best_;
};

void solve_as_chosen(const choices& chosen) {
  check_outputs({{{"--plot", chosen.plot}, ">Digits of backward accuracy"},
                 {{"--out", chosen.out}, solution_header}},
                {{"--data", chosen.data}, {"--right-side", chosen.right_side}});
  const lp::parallel exec{.threads = chosen.threads};
  openblas_set_num_threads(exec.concurrency());

  const bool is_made_up = chosen.data.empty();
  std::vector<panel> panels;
  if (is_made_up) panels = study_conditions(exec, chosen.seed);
  linear_system system =
      is_made_up
          ? with_right_side(with_condition_number(chosen.size, chosen.condition, chosen.seed),
                            chosen.seed)
          : read_system(chosen);
  const std::vector<double> scales = equilibrate(system);
  std::cout << system.a.rows << " unknowns, ";
  if (is_made_up) std::cout << "condition " << chosen.condition << ", ";
  std::cout << "on " << exec.concurrency() << " thread(s) with " << lp::instruction_set() << ":\n";
  comparison solvers(exec, system);
  solvers.run();

  write_plot(chosen.plot, is_made_up ? panels : std::vector{solvers.curves()});
  std::cout << "The plot is " << chosen.plot << '\n';
  if (!solvers.best())
    throw std::runtime_error("no format converged, so the matrix is singular or nearly so");
  if (chosen.out.empty()) return;
  std::vector<double> x = solvers.best()->x;
  std::ranges::transform(x, scales, x.begin(), std::multiplies{});
  if (!std::ranges::all_of(x, [](double each) { return std::isfinite(each); }))
    throw std::runtime_error("the solution is too large for a double");
  write_solution(chosen.out, x);
  std::cout << "The solution is " << chosen.out << '\n';
}

}  // namespace
}  // namespace examples::solver

int main(int argc, char** argv) try {
  using namespace examples::solver;
  // A reader that leaves, as `head` does, must not end the run before it has saved.
  (void)std::signal(SIGPIPE, SIG_IGN);
  choices chosen;
  CLI::App app("Solves dense systems by iterative refinement, beside LAPACK.", "solve");
  auto* const data =
      app.add_option("--data", chosen.data, "A Matrix Market file (default: made-up systems)");
  app.add_option("--right-side", chosen.right_side, "Another with b (default: A times all ones)")
      ->needs(data);
  app.add_option("--out", chosen.out, "Where to write the solution, as Matrix Market");
  app.add_option("--plot", chosen.plot, "Where to write the SVG plot")->capture_default_str();
  app.add_option("--size", chosen.size, "Unknowns of the made-up system that is timed")
      ->check(CLI::Range(index_t{1}, max_unknowns))
      ->excludes(data)
      ->capture_default_str();
  app.add_option("--condition", chosen.condition, "Its condition number")
      ->check(CLI::Range(1.0, 1e16))
      ->excludes(data)
      ->capture_default_str();
  app.add_option("--threads", chosen.threads, "CPU threads (default: all cores)")
      ->check(CLI::Range(1, 1024));
  app.add_option("--seed", chosen.seed, "Fixes the made-up systems");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }
  solve_as_chosen(chosen);
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  std::cerr << "solve: " << failure.what() << '\n';
  return EXIT_FAILURE;
}
