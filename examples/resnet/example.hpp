// Trains a residual network on Fashion-MNIST, with loss scaling and clipping together.
#pragma once

#include <cmath>
#include <numbers>

#include "common/image_run.hpp"
#include "resnet/net.hpp"

namespace examples {

template <class P, class Exec>
struct residual_learner : classifier<P, Exec, residual_net<P, Exec>, lp::adamw> {
  static constexpr bool freezes_to_fp8 = true;
  float highest_rate;

  residual_learner(const settings& chosen, const Exec& exec)
      : residual_learner::classifier(make_residual_net<P>(chosen.seed, exec), chosen, exec),
        highest_rate(chosen.lr) {
    const lp::group_id no_decay = this->optimizer.add_group({.weight_decay = 0});
    this->net.for_each_layer([&](auto& layer) {
      constexpr bool is_norm = requires { layer.running_mean(); };
      layer.add_to(this->optimizer, is_norm ? no_decay : lp::group_id{});
    });
  }

  // The limit is on the true gradient, whatever the loss scale. A step that overflows is skipped,
  // and then leaves the norms' running statistics alone too.
  void update(double progress) {
    this->optimizer.rule().lr =
        highest_rate * static_cast<float>(1 + std::cos(std::numbers::pi * progress)) / 2;
    this->optimizer.step({.clip_norm = 1});
  }
};

struct resnet : over_presets {
  static constexpr const char* name = "resnet";
  static constexpr const char* summary = "Trains a residual network on clothes under each preset.";
  static settings defaults() { return {.data = "/usr/share/datasets/fashion-mnist", .lr = 4e-3F}; }

  using data = image_sets;
  template <class P, class Exec>
  using run = image_run<residual_learner<P, Exec>, Exec>;
};

}  // namespace examples
