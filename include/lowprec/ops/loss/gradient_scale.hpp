// The factor on a loss's gradient.
#pragma once

#include "lowprec/core/config.hpp"
#include "lowprec/core/error.hpp"
#include "lowprec/core/integer.hpp"

namespace lowprec {

/// A float, or a pointer to one in the executor's memory, such as an optimizer's
/// `loss_scale_ptr()`. A weight on the loss may follow the pointer: `{pointer, 0.5F}`.
struct gradient_scale {
  float factor;
  const float* pointer = nullptr;

  gradient_scale(float scale) : factor(scale) {}
  gradient_scale(const float* scale, float weight = 1) : factor(weight), pointer(scale) {
    if (scale == nullptr) detail::fail("gradient_scale", "the pointer to the scale is null");
  }

  // The scale of a mean over `count` terms, for a kernel.
  LOWPREC_HOST_DEVICE float share_of(index_t count) const {
    const float share = factor / static_cast<float>(detail::larger(count, 1));
    return pointer == nullptr ? share : share * *pointer;
  }
};

}  // namespace lowprec
