// Softmax and cross-entropy in one, with fp32 statistics.
#pragma once

#include "lowprec/nn/machinery/loss.hpp"
#include "lowprec/nn/machinery/softmax_loss.hpp"

namespace lowprec::nn {

/// The mean over rows of `-log(softmax(logits)[label])`.
template <class P, class Exec = parallel>
class cross_entropy : public detail::loss_function<cross_entropy<P, Exec>, P, Exec>,
                      public detail::softmax_loss<Exec> {
  using base = detail::loss_function<cross_entropy, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit cross_entropy(const Exec& exec = {}) : cross_entropy(cross_entropy_settings{}, exec) {}
  // A template, so that `{}` means the executor.
  template <class = void>
  explicit cross_entropy(const cross_entropy_settings& settings, const Exec& exec = {})
      : base(exec), detail::softmax_loss<Exec>(name(), settings, exec), gradient_(0, exec) {}

  /// `logits` has shape {rows, classes}. `labels` holds one integer for each row.
  template <class Logit, class Label>
  void forward(const array_view<Logit, 2>& logits, const array_view<Label, 1>& labels) {
    detail::check_activations<activation>(name(), this->executor(), "logits", logits);
    this->check_labels(name(), labels, logits.extent(0), logits.extent(1));
    this->saved().begin(phase::training);
    logits_ = this->saved().save_input(array_view<const activation, 2>(logits));
    this->take_labels(labels, logits.extent(1));
    this->take_logits(all_logits());
    this->summarize();
    this->saved().end();
  }

 private:
  static const char* name() { return "cross_entropy"; }
  detail::logit_chunk<activation> all_logits() const {
    return {logits_.data(), 0, logits_.extent(1)};
  }

  array_view<const activation, 2> gradient(float factor, const float* scale) {
    const auto result = gradient_.shaped(logits_.shape());
    this->find_gradient(all_logits(), factor, scale, result.data());
    return result;
  }

  buffer<activation, Exec> gradient_;
  array_view<const activation, 2> logits_;
};

}  // namespace lowprec::nn
