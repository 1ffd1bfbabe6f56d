// The transformer with its loss and its optimizer.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "charlm/model.hpp"
#include "common/classifier.hpp"
#include "common/optimizers.hpp"

namespace examples {

// Each is a context of tokens and the one that follows.
using passages = std::vector<std::span<const std::int32_t>>;

// A hundred steps up to 1, and a cosine down to a tenth at step 2000.
inline float rate_schedule(std::int64_t step) {
  const auto n = static_cast<double>(std::min<std::int64_t>(step, 2000));
  return static_cast<float>(n < 100 ? (n + 1) / 100
                                    : 0.55 + 0.45 * std::cos(std::numbers::pi * (n - 100) / 1900));
}

// Both decay a matrix by 0.0001 in a step at their default rates.
inline lp::adamw tuned(lp::adamw /*rule*/) { return {.beta2 = 0.99F, .weight_decay = 0.1F}; }
inline lp::adafactor tuned(lp::adafactor /*rule*/) { return {.weight_decay = 0.01F}; }

template <class P, class Rule, class Exec>
class language_learner {
 public:
  transformer<P, Exec> model;
  nn::cross_entropy<P, Exec> loss;
  optimizers<P, Rule, Exec> optimizer;

  language_learner(lp::index_t tokens, const settings& chosen, const Exec& exec)
      : model(tokens, chosen.seed, chosen.report.empty() ? nn::sharing::all : nn::sharing::nothing,
              exec),
        loss(exec),
        optimizer(tuned(Rule{}), scaling(chosen), chosen.seed, exec),
        highest_rate_(chosen.lr),
        indices_(0, exec),
        last_logits_(tokens, exec) {
    const auto splits_of = [](const std::string& name) {
      return std::vector<lp::extent>(name.ends_with(".qkv.weight") ? 3 : 0,
                                     transformer_shape::width);
    };
    if (chosen.optimizer == "muon") optimizer.use_muon("block", splits_of);
    const lp::group_id no_decay = optimizer.primary.add_group({.weight_decay = 0});
    model.for_each_layer([&](auto& layer) {
      const bool is_matrix = decltype(layer.weight().values())::rank == 2;
      layer.weight().add_to(optimizer, is_matrix ? lp::group_id{} : no_decay);
      if constexpr (requires { layer.bias(); }) layer.bias().add_to(optimizer, no_decay);
    });
  }

  // Leaves the mean loss in `loss`, and returns the logits.
  activations<P> predict(const passages& batch, nn::phase phase) {
    const std::size_t length = batch.empty() ? 1 : batch[0].size() - 1;
    const std::size_t rows = batch.size() * length;
    staged_.resize(3 * rows);
    for (std::size_t row = 0; row < rows; ++row) {
      staged_[row] = batch[row / length][row % length];
      staged_[rows + row] = static_cast<std::int32_t>(row % length);
      staged_[2 * rows + row] = batch[row / length][row % length + 1];
    }
    const std::int32_t* const indices = indices_.shaped({std::ssize(staged_)}).data();
    indices_.copy_from(staged_.data(), staged_.size());
    const auto part = [&](std::size_t which) { return lp::view(indices + which * rows, rows); };

    const auto logits = model.forward(part(0), part(1), static_cast<lp::index_t>(length), phase);
    loss.forward(logits, part(2));
    return logits;
  }

  void find_gradients(float loss_weight) {
    model.backward(loss.backward(optimizer.primary.loss_scale_ptr(), loss_weight));
  }

  void update(std::int64_t step) {
    optimizer.for_each([&](auto& each) { each.rule().lr = highest_rate_ * rate_schedule(step); });
    optimizer.step({.clip_norm = 1});
  }

  // Draws `count` tokens to follow the first.
  std::vector<std::int32_t> write(std::int32_t first, std::size_t count) {
    std::vector<std::int32_t> tokens{first};
    std::vector<float> odds(static_cast<std::size_t>(last_logits_.size()));
    while (tokens.size() <= count) {
      tokens.push_back(0);
      const std::size_t seen = std::min<std::size_t>(tokens.size(), transformer_shape::context + 1);
      const auto logits = predict({std::span(tokens).last(seen)}, nn::phase::evaluation);
      lp::convert(last_logits_.executor(), lp::view(&logits(logits.extent(0) - 1, 0), odds.size()),
                  lp::view(last_logits_));
      last_logits_.copy_to(odds.data(), odds.size());

      const float largest = std::ranges::max(odds);
      std::transform_inclusive_scan(odds.begin(), odds.end(), odds.begin(), std::plus{},
                                    [=](float logit) { return std::exp(logit - largest); });
      const auto random = static_cast<float>(
          lp::random_bits({.seed = optimizer.primary.seed(), .index = tokens.size()}));
      const auto drawn =
          std::lower_bound(odds.begin(), odds.end() - 1, odds.back() * random * 0x1p-32F);
      tokens.back() = static_cast<std::int32_t>(drawn - odds.begin());
    }
    return tokens;
  }

  void list_state(lp::state_list& state) { state.add(model, optimizer); }

 private:
  float highest_rate_;
  std::vector<std::int32_t> staged_;  // the tokens, their positions and the tokens that follow
  lp::buffer<std::int32_t, Exec> indices_;
  lp::buffer<float, Exec> last_logits_;
};

}  // namespace examples
