// A convolutional net for digits, under any precision policy `P`.
#pragma once

#include "common/classifier.hpp"

namespace examples {

template <class P, class Exec, class Linear = nn::linear<P, Exec>>
class digit_net {
 public:
  template <std::size_t Rank>
  using array = lp::array_view<const typename P::activation, Rank>;

  digit_net(lp::counter seed, lp::counter rank, const Exec& exec)
      : conv1_("conv1", 1, 32, {3, 3}, {.seed = seed}, exec),
        relu1_("relu1", exec),
        conv2_("conv2", 32, 64, {3, 3}, {.seed = seed}, exec),
        relu2_("relu2", exec),
        pool_("pool", {2, 2}, {}, exec),
        drop1_("drop1", 0.25F, {.seed = seed, .rank = rank}, exec),
        fc1_("fc1", pooled_size, 128, {.seed = seed}, exec),
        relu3_("relu3", exec),
        drop2_("drop2", 0.5F, {.seed = seed, .rank = rank}, exec),
        fc2_("fc2", 128, 16, {.seed = seed}, exec),
        fc3_("fc3", 16, 10, {.seed = seed}, exec) {}

  // f(layer) for each layer that has weights.
  template <class F>
  void for_each_weighted(const F& f) {
    f(conv1_);
    f(conv2_);
    f(fc1_);
    f(fc2_);
    f(fc3_);
  }

  void show_to(lp::diagnostics& watcher) const {
    watcher.observe_layers(conv1_, conv2_, fc1_, fc2_, fc3_);
  }

  void list_state(lp::state_list& state) {
    state.add(conv1_, conv2_, drop1_, fc1_, drop2_, fc2_, fc3_);
  }

  // From images {batch, 28, 28, 1} to logits {batch, 10}.
  array<2> forward(const array<4>& images, nn::phase phase) {
    array<4> maps = relu1_.forward(conv1_.forward(images, phase));
    // ReLU and max-pool commute, and after the pool there is a quarter of the work.
    maps = relu2_.forward(pool_.forward(conv2_.forward(maps, phase)));
    maps = drop1_.forward(maps, phase);

    array<2> features = lp::reshaped(maps, images.extent(0), pooled_size);
    features = drop2_.forward(relu3_.forward(fc1_.forward(features, phase)), phase);
    return fc3_.forward(fc2_.forward(features, phase), phase);
  }

  void backward(const array<2>& d_logits) {
    array<2> d_features = fc2_.backward(fc3_.backward(d_logits));
    d_features = fc1_.backward(relu3_.backward(drop2_.backward(d_features)));

    array<4> d_maps = lp::reshaped(d_features, d_logits.extent(0), 12, 12, 64);
    d_maps = relu2_.backward(drop1_.backward(d_maps));
    d_maps = conv2_.backward(pool_.backward(d_maps));
    conv1_.backward(relu1_.backward(d_maps), {.input = nn::write::skip});
  }

 private:
  static constexpr int pooled_size = 12 * 12 * 64;

  nn::conv2d<P, Exec> conv1_;
  nn::relu<P, Exec> relu1_;
  nn::conv2d<P, Exec> conv2_;
  nn::relu<P, Exec> relu2_;
  nn::max_pool2d<P, Exec> pool_;
  nn::dropout<P, Exec> drop1_;
  Linear fc1_;
  nn::relu<P, Exec> relu3_;
  nn::dropout<P, Exec> drop2_;
  Linear fc2_;
  Linear fc3_;
};

template <class P, class Exec>
struct digit_learner : classifier<P, Exec, digit_net<P, Exec>, lp::adam> {
  static constexpr bool freezes_to_fp8 = true;

  digit_learner(const settings& chosen, int rank, const Exec& exec)
      : digit_learner::classifier(chosen, rank, exec) {
    this->net.for_each_weighted([&](auto& layer) { layer.add_to(this->optimizer); });
  }

  void update(double /*progress*/) { this->optimizer.step(); }
};

}  // namespace examples
