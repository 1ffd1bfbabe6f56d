// The same systems through OpenBLAS: all in double, and refined from factors in float.
#pragma once

#include <cblas.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "solve/system.hpp"

// NOLINTBEGIN(readability-identifier-naming): the names are Fortran's
extern "C" {
void dgesv_(const int* n, const int* right_sides, double* a, const int* lda, int* pivots, double* b,
            const int* ldb, int* info);
void dsgesv_(const int* n, const int* right_sides, double* a, const int* lda, int* pivots,
             const double* b, const int* ldb, double* x, const int* ldx, double* work,
             float* float_work, int* iterations, int* info);
}
// NOLINTEND(readability-identifier-naming)

namespace examples::solver {

// LAPACK overwrites a column-major matrix. Copying that is no part of solving, so it comes first.
// If the matrix is singular, `x` is not its solution, which its residual then shows.
class lapack_solver {
 public:
  explicit lapack_solver(const linear_system& system)
      : size_(static_cast<int>(system.a.rows)), a_(size_, size_), b_(system.b), pivots_(b_.size()) {
    for (index_t i = 0; i < size_; ++i) {
      for (std::size_t j = 0; j < b_.size(); ++j)
        a_.values[j * b_.size() + static_cast<std::size_t>(i)] =
            system.a.values[static_cast<std::size_t>(i) * b_.size() + j];
    }
  }

  std::vector<double> dgesv() && {
    dgesv_(&size_, &one, a_.values.data(), &size_, pivots_.data(), b_.data(), &size_, &info_);
    return b_;
  }

  std::vector<double> dsgesv() && {
    std::vector<double> x(b_.size());
    std::vector<double> work(b_.size());
    const std::unique_ptr<float[]> float_work(new float[b_.size() * (b_.size() + 1)]);
    int iterations = 0;
    dsgesv_(&size_, &one, a_.values.data(), &size_, pivots_.data(), b_.data(), &size_, x.data(),
            &size_, work.data(), float_work.get(), &iterations, &info_);
    return x;
  }

 private:
  static constexpr int one = 1;

  int size_;
  dense_matrix a_;
  std::vector<double> b_;
  std::vector<int> pivots_;
  int info_ = 0;
};

}  // namespace examples::solver
