// A net for labelled images, with its loss and its optimizer.
#pragma once

#include <cstdint>
#include <utility>

#include "common/settings.hpp"
#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;
namespace nn = lowprec::nn;

inline lp::scaler_settings scaling(const settings& chosen) {
  return chosen.scales_loss ? lp::scaler_settings{} : lp::scaler_settings{.initial = 1, .max = 1};
}

// f(layer) for each `linear` and `conv2d`.
void for_each_fp8_layer(auto& net, const auto& f) {
  net.for_each_layer([&](auto& layer) {
    if constexpr (requires { layer.freeze_to_fp8(); }) f(layer);
  });
}

// A learner derives from this, registers the net's tensors, and adds `update(progress)`.
template <class P, class Exec, class Net, class Rule>
struct classifier {
  using activation = typename P::activation;
  using images = lp::array_view<const activation, 4>;
  using labels = lp::array_view<const std::uint8_t, 1>;

  Net net;
  nn::cross_entropy<P, Exec> loss;
  lp::optimizer<P, Rule, Exec> optimizer;

  classifier(Net made, const settings& chosen, const Exec& exec)
      : net(std::move(made)), loss(exec), optimizer({.lr = chosen.lr}, scaling(chosen), exec) {
    optimizer.seed() = chosen.seed;
  }

  void find_gradients(const images& x, const labels& y, float loss_weight = 1) {
    loss.forward(net.forward(x, nn::phase::training), y);
    net.backward(loss.backward(optimizer.loss_scale_ptr(), loss_weight),
                 {.input = nn::write::skip});
  }

  float latest_loss() const { return loss.value(); }

  lp::index_t count_correct(const images& x, const labels& y) {
    loss.forward(net.forward(x, nn::phase::evaluation), y);
    return loss.correct();
  }

  // f(optimizer, what it trains)
  void for_each_optimizer(const auto& f) { f(optimizer, ""); }
  void show_to(lp::diagnostics& watcher) const { watcher.observe_layers(net); }
  void list_state(lp::state_list& state) { state.add(net, optimizer); }
};

}  // namespace examples
