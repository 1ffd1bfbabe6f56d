// A convolutional net for digits, under any precision policy `P`.
#pragma once

#include "common/classifier.hpp"

namespace examples {

// From images {batch, 28, 28, 1} to logits {batch, 10}.
template <class P, class Exec, class Linear = nn::linear<P, Exec>>
auto make_digit_net(lp::counter seed, const Exec& exec) {
  return nn::sequential{
      nn::conv2d<P, Exec>("conv1", 1, 32, {3, 3}, {.seed = seed}, exec),
      nn::relu<P, Exec>("relu1", exec),
      nn::conv2d<P, Exec>("conv2", 32, 64, {3, 3}, {.seed = seed}, exec),
      // ReLU and max-pool commute, and after the pool there is a quarter of the work.
      nn::max_pool2d<P, Exec>("pool", {2, 2}, {}, exec), nn::relu<P, Exec>("relu2", exec),
      nn::dropout<P, Exec>("drop1", 0.25F, {.seed = seed}, exec), nn::flatten(),
      Linear("fc1", 12 * 12 * 64, 128, {.seed = seed}, exec), nn::relu<P, Exec>("relu3", exec),
      nn::dropout<P, Exec>("drop2", 0.5F, {.seed = seed}, exec),
      Linear("fc2", 128, 16, {.seed = seed}, exec), Linear("fc3", 16, 10, {.seed = seed}, exec)};
}

template <class P, class Exec, class Linear = nn::linear<P, Exec>>
using digit_net = decltype(make_digit_net<P, Exec, Linear>(0, std::declval<Exec>()));

template <class P, class Exec>
struct digit_learner : classifier<P, Exec, digit_net<P, Exec>, lp::adam> {
  static constexpr bool freezes_to_fp8 = true;

  digit_learner(const settings& chosen, const Exec& exec)
      : digit_learner::classifier(make_digit_net<P>(chosen.seed, exec), chosen, exec) {
    this->net.add_to(this->optimizer);
  }

  void update(double /*progress*/) { this->optimizer.step(); }
};

}  // namespace examples
