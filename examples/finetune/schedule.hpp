// The learning rate of each step.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string>

namespace finetune {

struct schedule {
  std::string decay;  // "linear", "cosine" or "constant"
  double peak;
  std::int64_t warmup;
  std::int64_t steps;  // after which a decay has reached 0

  // `step` counts from 0. Unlike in transformers, no step has a rate of 0.
  float rate_at(std::int64_t step) const {
    const auto ratio = [](std::int64_t a, std::int64_t b) {
      return static_cast<double>(a) / static_cast<double>(b);
    };
    if (step < warmup) return static_cast<float>(peak * ratio(step + 1, warmup + 1));
    if (decay == "constant") return static_cast<float>(peak);
    const double done = ratio(step - warmup, steps - warmup);
    const double left = decay == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
    return static_cast<float>(peak * left);
  }
};

}  // namespace finetune
