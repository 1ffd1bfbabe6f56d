// The training step, under any policy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/optimizers.hpp"
#include "common/transfer.hpp"
#include "finetune/learner.hpp"
#include "finetune/trained_tokens.hpp"

namespace finetune {

// A step is `stage`, `launch_step` and `outcome`. On a GPU only the last waits. After one step, a
// graph can capture `launch_step`, and be replayed in its place for any batch with as many tokens,
// and with as many offsets or else the same length.
template <class Model, class P, class Exec>
class trainer {
 public:
  Model model;
  examples::optimizers<P, lp::adamw, Exec> optimizer;
  std::vector<trained_tokens<P, Exec>> tokens;  // in each table that is otherwise frozen

  // Add the model to the optimizer before the first step.
  trainer(const model_config& config, const model_settings& chosen, float lr, const Exec& exec)
      : model(config, chosen, exec),
        optimizer({.lr = lr}, {}, chosen.seed, exec),
        inputs_(exec),
        loss_(exec) {}

  // The tokens, their positions, their labels and the offsets travel as one array. The sequences
  // follow `cached` earlier positions.
  void stage(const batch& part, lp::index_t cached = 0) {
    rows_ = std::ssize(part.tokens), length_ = part.length, offsets_ = std::ssize(part.offsets);
    const auto staged =
        inputs_.stage(2 * part.tokens.size() + part.labels.size() + part.offsets.size());
    auto next = std::ranges::copy(part.tokens, staged.begin()).out;
    for (lp::index_t row = 0; row < rows_; ++row)
      *next++ = static_cast<std::int32_t>(cached + part.position_of(row));
    std::ranges::copy(part.offsets, std::ranges::copy(part.labels, next).out);
    staged_labels_ = std::ssize(part.labels) - std::ranges::count(part.labels, ignored_label);
  }

  // Those that count.
  lp::index_t staged_labels() const { return staged_labels_; }

  // Returns the head's input, for one sequence that follows `cached` positions and joins them.
  activations<P> launch_generation(lp::index_t cached) {
    uploaded_ = inputs_.upload();
    return model.forward(input(0), input(1), {length_, {}, nn::phase::evaluation, true, cached});
  }

  void launch_loss(nn::phase phase, std::optional<lp::index_t> max_labels) {
    uploaded_ = inputs_.upload();
    const pass now{length_, lp::view(uploaded_ + 3 * rows_, offsets_), phase};
    const activations<P> hidden = model.forward(input(0), input(1), now);
    model.lm_head.forward(hidden, input(2), phase, max_labels);
  }

  // On `weight` times the loss. With `max_labels`, a GPU leaves out rows whose label is ignored. A
  // graph keeps that bound, and skips the step of a batch that is too full for it.
  void launch_step(float weight = 1, std::optional<lp::index_t> max_labels = {}) {
    launch_gradients(weight, max_labels);
    launch_update();
  }

  void launch_gradients(float weight, std::optional<lp::index_t> max_labels) {
    launch_loss(nn::phase::training, max_labels);
    loss_.download(model.lm_head.value_ptr());
    model.backward(model.lm_head.backward(optimizer.primary.loss_scale_ptr(), weight));
    for (auto& each : tokens) each.take_gradient();
    if (!watchers_.empty()) watchers_[0].observe_layers(model);
  }

  void launch_update() {
    report_ = optimizer.step({.clip_norm = 1});
    for (auto& each : tokens) each.write_to_table();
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
  lp::index_t offsets_ = 0;  // how many
  lp::index_t staged_labels_ = 0;
  std::optional<lp::step_report<Exec>> report_;
  std::vector<lp::diagnostics> watchers_;
};

}  // namespace finetune
