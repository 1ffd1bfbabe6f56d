// Trains a model that uses none of lowprec's layers.
#pragma once

#include "mnist/example.hpp"
#include "own_loop/perceptron.hpp"

namespace examples {

struct own_loop : mnist {
  static constexpr const char* name = "own_loop";
  static constexpr const char* summary = "Trains a perceptron that is written by hand in Eigen.";

  template <class P, class Exec>
  using run = image_run<perceptron<P>, Exec>;
};

}  // namespace examples
