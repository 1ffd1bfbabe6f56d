// `lp::cross_entropy` with memory of its own.
#pragma once

#include "lowprec/nn/machinery/loss.hpp"
#include "lowprec/ops/cross_entropy.hpp"

namespace lowprec::nn {

using cross_entropy_settings = cross_entropy_options;

/// The mean over rows of `-log(softmax(logits)[label])`.
template <class P, class Exec = parallel>
class cross_entropy : public detail::loss_function<cross_entropy<P, Exec>, P, Exec>,
                      public saved_cross_entropy<Exec> {
  using base = detail::loss_function<cross_entropy, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit cross_entropy(const Exec& exec = {}) : cross_entropy(cross_entropy_settings{}, exec) {}
  // A template, so that `{}` means the executor.
  template <class = void>
  explicit cross_entropy(const cross_entropy_settings& settings, const Exec& exec = {})
      : base(exec), saved_cross_entropy<Exec>(exec), settings_(settings), gradient_(0, exec) {
    detail::check_fraction(name(), "label_smoothing", settings.label_smoothing);
  }

  /// `logits` has shape {rows, classes}. `labels` holds one integer for each row.
  template <class Logit, class Label>
  void forward(const array_view<Logit, 2>& logits, const array_view<Label, 1>& labels) {
    detail::check_activations<activation>(name(), this->executor(), "logits", logits);
    const Exec& exec = this->executor();
    const auto [rows, classes] = logits.shape();
    const auto reader = detail::checked_labels(name(), exec, labels, rows, classes, settings_);
    detail::run_cross_entropy(exec, {rows, classes}, logits.data(), reader,
                              settings_.label_smoothing, *this);
    this->saved().begin(phase::training);
    logits_ = this->saved().save_input(array_view<const activation, 2>(logits));
    this->saved().end();
  }

 private:
  static const char* name() { return "cross_entropy"; }

  array_view<const activation, 2> gradient(const gradient_scale& scale) {
    const auto result = gradient_.shaped(logits_.shape());
    const detail::logit_chunk<activation> all{logits_.data(), 0, logits_.extent(1)};
    this->run_backward(this->executor(), all, scale, gradient_view(result).target());
    return result;
  }

  cross_entropy_settings settings_;
  buffer<activation, Exec> gradient_;
  array_view<const activation, 2> logits_;
};

}  // namespace lowprec::nn
