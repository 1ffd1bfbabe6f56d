// What the losses share: the ways to give their backward pass the loss scale.
#pragma once

#include <concepts>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/gradient.hpp"

namespace lowprec::detail {

// `Loss` has a `name()`, and a `gradient(scale)` that calls its backward function.
template <class Loss, class P, class Exec>
class loss_function {
  static_assert(check_precision<P>());

 public:
  using activation = typename P::activation;

  /// The gradient of the loss, valid until the next backward.
  template <class Scaler = typename P::scaler>
  array_view<const activation, 2> backward() {
    static_assert(std::same_as<Scaler, no_scaler>,
                  "lowprec: this policy scales the loss; call loss.backward(opt.loss_scale())");
    return backward(1.0F);
  }

  /// The gradient of `scale` times the loss.
  array_view<const activation, 2> backward(float scale) { return propagate(scale); }

  /// The same with a scale in the executor's memory, such as an optimizer's `loss_scale_ptr()`, and
  /// a weight on the loss.
  array_view<const activation, 2> backward(const float* scale, float weight = 1) {
    if (scale == nullptr)
      fail(static_cast<Loss&>(*this).name(), "the pointer to the scale is null");
    return propagate({scale, weight});
  }

 protected:
  explicit loss_function(const Exec& exec) : saved_(exec) {}
  saved_forward<activation, Exec>& saved() { return saved_; }

 private:
  array_view<const activation, 2> propagate(const gradient_scale& scale) {
    Loss& loss = static_cast<Loss&>(*this);
    saved_.check(loss.name(), true);
    check_reach(loss.name(), loss.executor(), "the scale", scale.pointer);
    const auto result = loss.gradient(scale);
    saved_.note_backward();
    return result;
  }

  saved_forward<activation, Exec> saved_;
};

}  // namespace lowprec::detail
