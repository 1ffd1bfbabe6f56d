// `lp::mean_squared_error` with memory of its own.
#pragma once

#include <cstddef>

#include "lowprec/nn/machinery/loss.hpp"
#include "lowprec/ops/mean_squared_error.hpp"

namespace lowprec::nn {

/// The mean over all elements of `(prediction - target)^2`.
template <class P, class Exec = parallel>
class mean_squared_error : public detail::loss_function<mean_squared_error<P, Exec>, P, Exec> {
  using base = detail::loss_function<mean_squared_error, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit mean_squared_error(const Exec& exec = {})
      : base(exec), errors_(0, exec), workspace_(0, exec), mean_(1, exec), gradient_(0, exec) {}

  /// Both are contiguous and have one shape, {rows, columns}. The targets may be of any type.
  template <class Prediction, class Target>
  void forward(const array_view<Prediction, 2>& predictions, const array_view<Target, 2>& targets) {
    detail::check_activations<activation>(name(), executor(), "the predictions", predictions);
    detail::check_element_types<float, Target>();
    detail::dense_arguments(name(), executor()).reads("the targets", targets, predictions.shape());
    this->saved().begin(phase::training);
    latest_ = errors_.shaped(predictions.shape());
    detail::run_mean_squared_error(executor(), latest_.size(), predictions.data(), targets.data(),
                                   latest_.data(), mean_.data(), workspace_);
    this->saved().end();
  }

  /// The latest loss, without the loss scale. It is 0 for no elements.
  float value() const { return detail::fetch(executor(), value_ptr()); }
  const float* value_ptr() const { return mean_.data(); }

 private:
  static const char* name() { return "mean_squared_error"; }
  const Exec& executor() const { return mean_.executor(); }

  array_view<const activation, 2> gradient(const gradient_scale& scale) {
    const auto result = gradient_.shaped(latest_.shape());
    detail::run_mean_squared_error_backward(executor(), latest_.size(), latest_.data(), scale,
                                            gradient_view(result).target());
    return result;
  }

  buffer<float, Exec> errors_;
  buffer<std::byte, Exec> workspace_;
  buffer<float, Exec> mean_;
  buffer<activation, Exec> gradient_;
  array_view<float, 2> latest_;
};

}  // namespace lowprec::nn
