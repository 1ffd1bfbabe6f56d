// SGD, Adam and AdamW, which treat each weight alone. Settings are as in PyTorch.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "lowprec/number/lane.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec {
namespace detail {

// By squaring, because libraries' pow differ in the last bit between host and device.
LOWPREC_HOST_DEVICE inline double power(double base, std::int64_t exponent) {
  constexpr double negligible = 1e-100;  // beside 1, and stopping here avoids subnormals
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (base < negligible) return 0;
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

// What Adam and AdamW share.
struct bias_correction {
  float inverse1;       // 1 / (1 - beta1^t)
  float inverse_sqrt2;  // 1 / sqrt(1 - beta2^t)

  LOWPREC_HOST_DEVICE static bias_correction at(std::int64_t step, float beta1, float beta2) {
    return {static_cast<float>(1 / (1 - power(beta1, step))),
            static_cast<float>(1 / std::sqrt(1 - power(beta2, step)))};
  }
};

template <class Rule>
void check_adam(std::string_view name, const Rule& rule) {
  check_not_negative(name, "lr", rule.lr);
  check_range(name, "beta1", rule.beta1, rule.beta1 >= 0 && rule.beta1 < 1, "in [0, 1)");
  check_range(name, "beta2", rule.beta2, rule.beta2 >= 0 && rule.beta2 < 1, "in [0, 1)");
  check_not_negative(name, "eps", rule.eps);
  check_not_negative(name, "weight_decay", rule.weight_decay);
}

template <class Rule, class Lane>
LOWPREC_LANEWISE Lane adam_change(const Rule& rule, const Lane& gradient, Lane (&moment)[2],
                                  const bias_correction& correction) {
  const Lane g = lane::clamp_magnitude(gradient, 0x1p63F);  // so that its square is finite
  moment[0] = lane::mul_add(moment[0], rule.beta1, g * (1 - rule.beta1));
  moment[1] = lane::mul_add(moment[1], rule.beta2, g * g * (1 - rule.beta2));
  const Lane denominator =
      lane::mul_add(lane::sqrt(moment[1]), correction.inverse_sqrt2, lane::max(rule.eps, FLT_MIN));
  return moment[0] * (-rule.lr * correction.inverse1) / denominator;
}

}  // namespace detail

/// Stochastic gradient descent. It keeps a moment only once `momentum` is not zero.
struct sgd {
  float lr = 1e-3F;
  float momentum = 0;
  float weight_decay = 0;
  bool nesterov = false;

  static constexpr const char* name = "sgd";
  static constexpr int moments = 1;
  bool uses_moments() const { return momentum != 0; }

  void check() const {
    detail::check_not_negative("sgd", "lr", lr);
    detail::check_not_negative("sgd", "momentum", momentum);
    detail::check_not_negative("sgd", "weight_decay", weight_decay);
    if (nesterov && momentum == 0) detail::fail("sgd", "nesterov needs a momentum above 0");
  }

  template <class Lane>
  LOWPREC_LANEWISE Lane apply(const Lane& weight, const Lane& gradient, Lane (&moment)[1]) const {
    const Lane g = lane::mul_add(weight, weight_decay, gradient);
    moment[0] = lane::mul_add(moment[0], momentum, g);
    return (nesterov ? lane::mul_add(moment[0], momentum, g) : moment[0]) * -lr;
  }
};

/// Adam, with weight decay added to the gradient.
struct adam {
  float lr = 1e-3F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float eps = 1e-8F;
  float weight_decay = 0;

  static constexpr const char* name = "adam";
  static constexpr int moments = 2;
  void check() const { detail::check_adam(name, *this); }

  LOWPREC_HOST_DEVICE detail::bias_correction at_step(std::int64_t step) const {
    return detail::bias_correction::at(step, beta1, beta2);
  }

  template <class Lane>
  LOWPREC_LANEWISE Lane apply(const Lane& weight, const Lane& gradient, Lane (&moment)[2],
                              const detail::bias_correction& correction) const {
    return detail::adam_change(*this, lane::mul_add(weight, weight_decay, gradient), moment,
                               correction);
  }
};

/// Adam, with weight decay applied to the weight.
struct adamw {
  float lr = 1e-3F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float eps = 1e-8F;
  float weight_decay = 1e-2F;

  static constexpr const char* name = "adamw";
  static constexpr int moments = 2;
  void check() const { detail::check_adam(name, *this); }

  LOWPREC_HOST_DEVICE detail::bias_correction at_step(std::int64_t step) const {
    return detail::bias_correction::at(step, beta1, beta2);
  }

  template <class Lane>
  LOWPREC_LANEWISE Lane apply(const Lane& weight, const Lane& gradient, Lane (&moment)[2],
                              const detail::bias_correction& correction) const {
    return lane::mul_add(weight, -lr * weight_decay,
                         detail::adam_change(*this, gradient, moment, correction));
  }
};

}  // namespace lowprec
