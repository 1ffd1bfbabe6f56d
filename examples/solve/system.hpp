// Dense linear systems: how to make one up, and how to scale one for half's narrow range.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "lowprec/core/view.hpp"

namespace examples::solver {

namespace lp = lowprec;
using lp::index_t;

// Its doubles take 7.2 GB, and LAPACK needs a copy.
inline constexpr index_t max_unknowns = 30'000;

struct dense_matrix {
  index_t rows = 0;
  index_t columns = 0;
  std::vector<double> values;  // row-major

  dense_matrix(index_t row_count, index_t column_count)
      : rows(row_count), columns(column_count), values(static_cast<std::size_t>(rows * columns)) {}

  lp::array_view<double, 2> view() { return lp::view(values, rows, columns); }
  lp::array_view<const double, 2> view() const { return lp::view(values, rows, columns); }
};

struct linear_system {
  dense_matrix a;
  std::vector<double> b;
};

// Multiplies by a dense orthogonal matrix in n log n steps: rounds of turns by 45 degrees, between
// elements that are ever further apart.
inline void rotate(std::vector<double>& x, bool inversely) {
  std::vector<std::size_t> distances;
  for (std::size_t distance = 1; distance < x.size(); distance *= 2) distances.push_back(distance);
  if (inversely) std::ranges::reverse(distances);
  const double half_root = std::sqrt(0.5);
  for (const std::size_t distance : distances) {
    for (std::size_t first = 0; first < x.size(); first += 2 * distance) {
      for (std::size_t i = first; i < first + distance && i + distance < x.size(); ++i) {
        const double sum = (x[i] + x[i + distance]) * half_root;
        x[i + distance] = (x[i] - x[i + distance]) * half_root;
        x[i] = sum;
      }
    }
  }
}

// A symmetric positive definite matrix with its rows shuffled, so that it needs pivoting. Its
// singular values are spread geometrically from 1 to 1 / `condition`.
inline dense_matrix with_condition_number(index_t size, double condition, unsigned seed) {
  const auto count = static_cast<std::size_t>(size);
  std::mt19937_64 random(seed);
  std::vector<double> singular(count);
  for (std::size_t i = 0; i < count; ++i)
    singular[i] = std::pow(
        condition, -static_cast<double>(i) / std::max<double>(static_cast<double>(size - 1), 1));
  std::ranges::shuffle(singular, random);
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);

  dense_matrix a(size, size);
  std::vector<double> row(count);
  for (std::size_t i = 0; i < count; ++i) {
    std::ranges::fill(row, 0);
    row[order[i]] = 1;
    rotate(row, true);
    std::ranges::transform(row, singular, row.begin(), std::multiplies{});
    rotate(row, false);
    std::ranges::copy(row, &a.values[i * count]);
  }
  return a;
}

// Scales each row, and then each column, by a power of two, so that its largest element is from 128
// to 256. That is exact, keeps small elements out of half's subnormals, and leaves U room to grow.
// Returns the factors by which the scaled system's solution must be multiplied.
inline std::vector<double> equilibrate(linear_system& system) {
  const auto a = system.a.view();
  const auto exponent_for = [](double largest, const char* line, index_t index) {
    if (largest == 0) {
      throw std::runtime_error("the matrix is singular, because " + std::string(line) + " " +
                               std::to_string(index + 1) + " holds only zeros");
    }
    return 7 - std::ilogb(largest);
  };
  std::vector<double> of_columns(system.b.size());
  const auto columns = lp::view(of_columns);
  for (index_t i = 0; i < a.extent(0); ++i) {
    double largest = 0;
    for (index_t j = 0; j < a.extent(1); ++j) largest = std::max(largest, std::abs(a(i, j)));
    const int exponent = exponent_for(largest, "row", i);
    system.b.begin()[i] = std::ldexp(system.b.begin()[i], exponent);
    for (index_t j = 0; j < a.extent(1); ++j) {
      a(i, j) = std::ldexp(a(i, j), exponent);
      columns(j) = std::max(columns(j), std::abs(a(i, j)));
    }
  }
  for (index_t j = 0; j < a.extent(1); ++j)
    columns(j) = std::ldexp(1, exponent_for(columns(j), "column", j));
  for (index_t i = 0; i < a.extent(0); ++i) {
    for (index_t j = 0; j < a.extent(1); ++j) a(i, j) *= columns(j);
  }
  return of_columns;
}

}  // namespace examples::solver
