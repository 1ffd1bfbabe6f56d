// Compares a function's output with its definition in double.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <vector>

#include "support/arrays.hpp"

namespace test {

template <class T>
std::vector<double> in_double(const vector<T>& values) {
  std::vector<double> wide(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) wide[i] = double{float{values[i]}};
  return wide;
}

// Within one rounding to `T`, and the error of a few float operations on numbers of that size.
template <class T>
bool rounds_from(const T* found, const std::vector<double>& exact, double size = 4) {
  const double unit = double{float{std::numeric_limits<T>::epsilon()}} / 2;
  for (const double each : exact) {
    const double error = std::abs(double{float{*found++}} - each);
    if (!(error <= unit * std::abs(each) + 5e-7 * size)) return false;
  }
  return true;
}

}  // namespace test
