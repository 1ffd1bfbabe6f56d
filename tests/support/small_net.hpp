// A convolutional net, which learns to tell stripes across from stripes down.
#pragma once

#include <vector>

#include "support/training.hpp"

namespace test {

template <class P, class Exec = executor>
class small_net {
 public:
  small_net(index_t batch, const Exec& exec)
      : batch_(batch),
        conv_("conv", 1, 12, {3, 3}, {}, exec),
        relu_("relu", exec),
        pool_("pool", {2, 2}, {}, exec),
        drop_("drop", 0.25F, {}, exec),
        fc_("fc", features, 2, {}, exec),
        loss_(exec),
        optimizer_({.lr = 0.01F}, {.initial = 0x1p21F}, exec) {
    conv_.add_to(optimizer_);
    fc_.add_to(optimizer_);
    random draw(51);
    for (index_t image = 0; image < batch; ++image) {
      labels_.push_back(static_cast<int>(image % 2));
      for (index_t i = 0; i < side * side; ++i) {
        const index_t stripe = (image % 2 == 0 ? i / side : i) + image / 2;
        images_.emplace_back(static_cast<float>(stripe % 2) + draw.real() / 2);
      }
    }
  }

  void step() {
    backward(1);
    optimizer_.step({.clip_norm = 0.5F});
  }

  void backward(float loss_weight) {
    const auto maps = relu_.forward(conv_.forward(lp::view(images_, batch_, side, side, 1)));
    const auto kept = drop_.forward(lp::reshaped(pool_.forward(maps), batch_, features));
    loss_.forward(fc_.forward(kept), lp::view(labels_));
    const auto d_pooled =
        drop_.backward(fc_.backward(loss_.backward(optimizer_.loss_scale_ptr(), loss_weight)));
    conv_.backward(relu_.backward(pool_.backward(lp::reshaped(d_pooled, batch_, 3, 3, 12))));
  }

  void show_to(lp::diagnostics& watcher) const { watcher.observe_layers(conv_, pool_, fc_); }

  void list_state(lp::state_list& state) { state.add(conv_, drop_, fc_, optimizer_); }

  float loss() const { return loss_.value(); }
  lp::optimizer<P, lp::adamw, Exec>& optimizer() { return optimizer_; }

 private:
  static constexpr index_t side = 8;
  static constexpr index_t features = index_t{3} * 3 * 12;

  index_t batch_;
  vector<typename P::activation> images_;
  vector<int> labels_;
  lp::nn::conv2d<P, Exec> conv_;
  lp::nn::relu<P, Exec> relu_;
  lp::nn::max_pool2d<P, Exec> pool_;
  lp::nn::dropout<P, Exec> drop_;
  lp::nn::linear<P, Exec> fc_;
  lp::nn::cross_entropy<P, Exec> loss_;
  lp::optimizer<P, lp::adamw, Exec> optimizer_;
};

}  // namespace test
