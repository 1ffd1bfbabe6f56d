// Trains the net for digits under the ways to keep a narrow weight and its moments, and under two
// that are known to fail.
#pragma once

#include "mnist/example.hpp"

namespace examples {

template <class Update, class State = float>
struct bf16_with : lp::mixed_bf16 {
  using update = Update;
  using state = State;
};

template <class Scaler>
struct fp16_with : lp::mixed_fp16 {
  using scaler = Scaler;
};

struct policies : mnist {
  static constexpr const char* name = "policies";
  static constexpr const char* summary =
      "Trains a net on digits under each update and state policy.";

  static constexpr std::tuple precisions{
      policy<bf16_with<lp::master_copy>>{"master"},
      policy<bf16_with<lp::split_master>>{"split"},
      policy<bf16_with<lp::kahan, lp::bfloat16>>{"kahan"},
      policy<bf16_with<lp::stochastic_update, lp::bfloat16>>{"stochastic"},
      policy<bf16_with<lp::stochastic_update, lp::block8>>{"block8"},
      policy<bf16_with<lp::direct_update>>{"direct"},
      policy<fp16_with<lp::logmax_scaler>>{"logmax"},
      policy<fp16_with<lp::no_scaler>>{"unscaled"}};

  static settings defaults() {
    settings all{.data = MNIST_SAMPLE, .precisions = {}};
    std::apply([&](auto... each) { (all.precisions.emplace_back(each.name), ...); }, precisions);
    return all;
  }
};

}  // namespace examples
