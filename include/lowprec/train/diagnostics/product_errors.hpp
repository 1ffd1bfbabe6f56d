// What a layer and its diagnostics tell each other about the errors of its products.
#pragma once

#include "lowprec/number/lane.hpp"
#include "lowprec/ops/linear/products.hpp"

namespace lowprec::nn {
using lowprec::product;
}  // namespace lowprec::nn

namespace lowprec::detail {

inline constexpr const char* product_names[] = {"forward", "input_gradient", "weight_gradient"};

// The errors that a layer has measured in one step.
struct error_samples {
  struct sample {
    enum { untried, measured, unknown, kept } state = untried;
    double error = 0;
    bool is_guarded = false;
  };

  bool are_wanted = false;
  sample by_product[3]{};

  bool lacks(product which) const {
    return by_product[static_cast<int>(which)].state == sample::untried;
  }
  void set_kept(product which) { by_product[static_cast<int>(which)] = {sample::kept}; }

  // A result of zeros has no relative error, and an overflow has a finding of its own.
  void set(product which, double error) {
    const bool is_known = lane::is_finite(static_cast<float>(error)) && error >= 0;
    by_product[static_cast<int>(which)] = {is_known ? sample::measured : sample::unknown, error};
  }
};

}  // namespace lowprec::detail
