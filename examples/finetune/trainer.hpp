// The training step, under any policy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/optimizers.hpp"
#include "common/transfer.hpp"
#include "finetune/learner.hpp"

namespace finetune {

// A step is `stage`, `launch_step` and `outcome`. On a GPU only the last waits. After one step, a
// graph can capture `launch_step`, and be replayed in its place for any batch of the same shape.
template <class Model, class P, class Exec>
class trainer {
 public:
  Model model;
  examples::optimizers<P, lp::adamw, Exec> optimizer;

  // Add the model to the optimizer before the first step.
  trainer(const model_config& config, const model_settings& chosen, float lr, const Exec& exec)
      : model(config, chosen, exec),
        optimizer({.lr = lr}, {}, chosen.seed, exec),
        inputs_(exec),
        loss_(exec) {}

  // The tokens, their positions and their labels travel as one array. The sequences follow `cached`
  // earlier positions.
  void stage(const batch& part, lp::index_t cached = 0) {
    rows_ = std::ssize(part.tokens), length_ = part.length;
    const auto staged = inputs_.stage(2 * part.tokens.size() + part.labels.size());
    auto next = std::ranges::copy(part.tokens, staged.begin()).out;
    for (lp::index_t i = 0; i < rows_; ++i)
      *next++ = static_cast<std::int32_t>(cached + i % length_);
    std::ranges::copy(part.labels, next);
  }

  // Up to the head's input.
  activations<P> launch_forward(const pass& now) {
    uploaded_ = inputs_.upload();
    return model.forward(input(0), input(1), now);
  }

  void launch_loss(nn::phase phase) {
    const activations<P> hidden = launch_forward({length_, phase});
    model.lm_head.forward(hidden, input(2), phase);
  }

  // On `weight` times the loss.
  void launch_step(float weight = 1) {
    launch_loss(nn::phase::training);
    loss_.download(model.lm_head.value_ptr());
    model.backward(model.lm_head.backward(optimizer.primary.loss_scale_ptr(), weight));
    if (!watchers_.empty()) watchers_[0].observe_layers(model);
    report_ = optimizer.step({.clip_norm = 1});
  }

  step_outcome outcome() const {
    const bool is_applied = report_->applied();  // which waits, so the loss has arrived too
    return {loss_.downloaded(), is_applied};
  }

  std::vector<lp::diagnostics> watch(const std::string& name) {
    return watchers_ = optimizer.watch(name);
  }

 private:
  indices input(lp::index_t which) const { return lp::view(uploaded_ + which * rows_, rows_); }

  examples::transfer<std::int32_t, Exec> inputs_;
  examples::transfer<float, Exec> loss_;
  const std::int32_t* uploaded_ = nullptr;
  lp::index_t rows_ = 0;
  lp::index_t length_ = 0;
  std::optional<lp::step_report<Exec>> report_;
  std::vector<lp::diagnostics> watchers_;
};

}  // namespace finetune
