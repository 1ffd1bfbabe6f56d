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

  static void for_each_policy(const settings& /*chosen*/, const auto& f) {
    f("master", bf16_with<lp::master_copy>{});
    f("split", bf16_with<lp::split_master>{});
    f("kahan", bf16_with<lp::kahan, lp::bfloat16>{});
    f("stochastic", bf16_with<lp::stochastic_update, lp::bfloat16>{});
    f("block8", bf16_with<lp::stochastic_update, lp::block8>{});
    f("direct", bf16_with<lp::direct_update>{});
    f("logmax", fp16_with<lp::logmax_scaler>{});
    f("unscaled", fp16_with<lp::no_scaler>{});
  }

  static settings defaults() {
    settings all{.data = MNIST_SAMPLE, .precisions = {}};
    for_each_policy({}, [&](const char* policy, auto) { all.precisions.emplace_back(policy); });
    return all;
  }
};

}  // namespace examples
