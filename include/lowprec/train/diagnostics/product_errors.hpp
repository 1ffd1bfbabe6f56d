// What a layer and its diagnostics tell each other about the errors of its products.
#pragma once

#include "lowprec/number/lane.hpp"

namespace lowprec {
namespace nn {

enum class product { forward, input_gradient, weight_gradient };

}  // namespace nn

namespace detail {

inline constexpr const char* product_names[] = {"forward", "input_gradient", "weight_gradient"};

// Of one step, by product.
struct error_samples {
  bool are_wanted = false;
  double errors[3] = {-1, -1, -1};  // negative until one is known

  bool lacks(nn::product which) const { return are_wanted && errors[static_cast<int>(which)] < 0; }

  // What is not finite comes from an overflow, which has a finding of its own.
  void set(nn::product which, double error) {
    if (lane::is_finite(static_cast<float>(error))) errors[static_cast<int>(which)] = error;
  }
};

}  // namespace detail
}  // namespace lowprec
