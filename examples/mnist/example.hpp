// Trains one net on handwritten digits under each preset. Only a template argument differs.
#pragma once

#include "common/image_run.hpp"
#include "mnist/net.hpp"

namespace examples {

struct mnist : over_presets {
  static constexpr const char* name = "mnist";
  static constexpr const char* summary = "Trains a convolutional net on digits under each preset.";
  static settings defaults() { return {.data = MNIST_SAMPLE}; }

  using data = image_sets;
  template <class P, class Exec>
  using run = image_run<digit_learner<P, Exec>, Exec>;
};

}  // namespace examples
