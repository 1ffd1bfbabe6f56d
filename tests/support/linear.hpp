// A linear layer in double, as a reference.
#pragma once

#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "support/arrays.hpp"

namespace test {

template <class Numbers>
std::vector<double> widened(const Numbers& numbers) {
  std::vector<double> wide;
  wide.reserve(numbers.size());
  for (const auto each : numbers) wide.push_back(static_cast<double>(each));
  return wide;
}

// The norm of the error as a share of the norm of `exact`. It is NaN if an element is.
template <class Numbers>
double relative_distance(const Numbers& found, const std::vector<double>& exact) {
  REQUIRE(found.size() == exact.size());
  double errors = 0;
  double squares = 1e-300;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double error = static_cast<double>(found[i]) - exact[i];
    errors += error * error, squares += exact[i] * exact[i];
  }
  return std::sqrt(errors / squares);
}

struct exact_linear {
  std::vector<double> weight;
  std::vector<double> bias;
  std::vector<double> d_weight = std::vector<double>(weight.size());
  std::vector<double> d_bias = std::vector<double>(bias.size());
  std::size_t outputs = bias.size();
  std::size_t inputs = weight.size() / outputs;

  template <class Numbers>
  exact_linear(const Numbers& weights, const Numbers& biases)
      : weight(widened(weights)), bias(widened(biases)) {}

  template <class Numbers>
  std::vector<double> forward(const Numbers& input) const {
    const std::vector<double> x = widened(input);
    std::vector<double> y(x.size() / inputs * outputs);
    for (std::size_t i = 0; i < y.size(); ++i) {
      const double* const row = &x[i / outputs * inputs];
      y[i] =
          std::inner_product(row, row + inputs, &weight[i % outputs * inputs], bias[i % outputs]);
    }
    return y;
  }

  // Adds to the parameters' gradients, and returns `before` plus the input's.
  template <class Numbers, class Gradient>
  std::vector<double> backward(const Numbers& input, const Gradient& gradient, double before) {
    const std::vector<double> x = widened(input);
    std::vector<double> dx(x.size(), before);
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      const auto dy = static_cast<double>(gradient[i]);
      const double* const x_row = &x[i / outputs * inputs];
      const double* const w_row = &weight[i % outputs * inputs];
      double* const dx_row = &dx[i / outputs * inputs];
      double* const dw_row = &d_weight[i % outputs * inputs];
      for (std::size_t k = 0; k < inputs; ++k)
        dx_row[k] += dy * w_row[k], dw_row[k] += dy * x_row[k];
      d_bias[i % outputs] += dy;
    }
    return dx;
  }
};

}  // namespace test
