// Iterative refinement: cheap factors correct the solution, until a residual in double finds
// nothing left to correct.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>
#include <vector>

#include "solve/lu.hpp"
#include "solve/system.hpp"

namespace examples::solver {

inline constexpr double epsilon = std::numeric_limits<double>::epsilon();

struct solution {
  std::vector<double> x;
  std::vector<double> errors;  // the backward error of zero, and then of each iterate

  bool has_converged() const { return errors.back() <= epsilon; }
  std::size_t iterations() const { return errors.size() - 1; }
};

class residual {
 public:
  residual(const lp::parallel& exec, const linear_system& system)
      : exec_(exec),
        system_(system),
        norm_of_a_(lp::norm<double>(exec, system.a.view())),
        norm_of_b_(lp::norm<double>(exec, lp::view(system.b))) {}

  // Computes b - A x. Returns the normwise backward error of `x`: by what share A and b would have
  // to change for it to be exact.
  double update(const std::vector<double>& x) {
    values_ = system_.b;
    lp::gemm(exec_, system_.a.view(), lp::view(x), lp::view(values_), {.alpha = -1, .beta = 1});
    norm_ = lp::norm<double>(exec_, lp::view(values_));
    return norm_ == 0 ? 0
                      : norm_ / (norm_of_a_ * lp::norm<double>(exec_, lp::view(x)) + norm_of_b_);
  }

  const std::vector<double>& values() const { return values_; }
  double norm() const { return norm_; }

 private:
  lp::parallel exec_;
  const linear_system& system_;
  double norm_of_a_;
  double norm_of_b_;
  std::vector<double> values_;
  double norm_ = 0;
};

// It stops at the error that rounding the residual leaves, or when an iteration no longer helps.
template <class T>
solution refine(const lp::parallel& exec, const linear_system& system) {
  constexpr std::size_t max_iterations = 100;
  const std::size_t size = system.b.size();
  const double tolerance = epsilon / std::sqrt(static_cast<double>(size));
  const lu_factors<T> factors(exec, system.a.view());
  residual r(exec, system);

  solution best{std::vector<double>(size), {}};
  best.errors.push_back(r.update(best.x));
  std::vector<float> correction(size);
  while (best.errors.back() > tolerance && best.iterations() < max_iterations) {
    // Normalised, a residual fits a float's range however small it has become.
    for (std::size_t i = 0; i < size; ++i)
      correction[i] = static_cast<float>(r.values()[i] / r.norm());
    factors.solve(correction);
    std::vector<double> x = best.x;
    for (std::size_t i = 0; i < size; ++i) x[i] += r.norm() * double{correction[i]};

    const double error = r.update(x);
    // Near that limit, a small gain is only chance.
    if (!(error < best.errors.back() / (best.has_converged() ? 2 : 1))) break;
    best.x = std::move(x);
    best.errors.push_back(error);
  }
  return best;
}

}  // namespace examples::solver
