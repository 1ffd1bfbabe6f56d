// The net for digits, with its linear layers on analog tiles.
#pragma once

#include "analog/tile.hpp"
#include "mnist/example.hpp"

namespace examples {

template <class P, class Exec>
struct analog_learner : classifier<P, Exec, digit_net<P, Exec, analog_tile<P, Exec>>, lp::adam> {
  lp::optimizer<P, pulsed_adam, Exec> pulsed;

  analog_learner(const settings& chosen, const Exec& exec)
      : analog_learner::classifier(make_digit_net<P, Exec, analog_tile<P, Exec>>(chosen.seed, exec),
                                   chosen, exec),
        pulsed({.lr = chosen.lr}, scaling(chosen), exec) {
    pulsed.seed() = chosen.seed;
    this->net.for_each_layer([&]<class Layer>(Layer& layer) {
      if constexpr (std::same_as<Layer, analog_tile<P, Exec>>) {
        layer.bias.add_to(this->optimizer);
        layer.conductances.add_to(pulsed);
      } else {
        layer.add_to(this->optimizer);
      }
    });
  }

  // With one decision, so both skip an overflow, and their loss scales stay the same.
  void update(double /*progress*/) { lp::step({}, this->optimizer, pulsed); }

  void for_each_optimizer(const auto& f) {
    f(this->optimizer, "");
    f(pulsed, ", the tiles");
  }

  void list_state(lp::state_list& state) {
    state.add(this->net, this->optimizer, lp::named("tiles", pulsed));
  }
};

struct analog : mnist {
  static constexpr const char* name = "analog";
  static constexpr const char* summary = "Trains a net on digits, with simulated analog tiles.";

  template <class P, class Exec>
  using run = image_run<analog_learner<P, Exec>, Exec>;
};

}  // namespace examples
