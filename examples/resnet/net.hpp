// A small residual network with batch norm, under any precision policy `P`.
#pragma once

#include <optional>
#include <string>

#include "common/classifier.hpp"

namespace examples {

template <class P>
using maps = lp::array_view<const typename P::activation, 4>;

// A convolution and its batch norm, which makes a bias pointless.
template <class P, class Exec>
struct normed_conv {
  nn::conv2d<P, Exec> conv;
  nn::batch_norm<P, Exec> norm;

  normed_conv(const std::string& name, int inputs, int outputs, int side, int stride,
              lp::counter seed, const Exec& exec)
      : conv(name, inputs, outputs, {side, side},
             {.stride = {stride, stride},
              .padding = {side / 2, side / 2},
              .bias = false,
              .seed = seed},
             exec),
        norm(name + ".norm", outputs, {}, exec) {}

  maps<P> forward(const maps<P>& x, nn::phase phase) {
    return norm.forward(conv.forward(x, phase), phase);
  }

  maps<P> backward(const maps<P>& dy, nn::write input = nn::write::overwrite) {
    return conv.backward(norm.backward(dy), {.input = input});
  }
};

// relu(x + second(relu(first(x)))). A block that changes the shape takes x through a shortcut.
template <class P, class Exec>
struct residual_block {
  normed_conv<P, Exec> first;
  normed_conv<P, Exec> second;
  std::optional<normed_conv<P, Exec>> shortcut;
  nn::relu<P, Exec> inner_relu;
  nn::residual<P, Exec> join;
  nn::relu<P, Exec> outer_relu;

  residual_block(const std::string& name, int inputs, int outputs, int stride, lp::counter seed,
                 const Exec& exec)
      : first(name + ".first", inputs, outputs, 3, stride, seed, exec),
        second(name + ".second", outputs, outputs, 3, 1, seed, exec),
        inner_relu(name + ".inner_relu", exec),
        join(name + ".join", exec),
        outer_relu(name + ".outer_relu", exec) {
    if (inputs != outputs || stride != 1)
      shortcut.emplace(name + ".shortcut", inputs, outputs, 1, stride, seed, exec);
  }

  maps<P> forward(const maps<P>& x, nn::phase phase) {
    const maps<P> branch = second.forward(inner_relu.forward(first.forward(x, phase)), phase);
    return outer_relu.forward(join.forward(shortcut ? shortcut->forward(x, phase) : x, branch));
  }

  maps<P> backward(const maps<P>& dy) {
    const maps<P> d_sum = outer_relu.backward(dy);
    const maps<P> from_branch = first.backward(inner_relu.backward(second.backward(d_sum)));
    return join.backward(shortcut ? shortcut->backward(d_sum) : d_sum, from_branch);
  }
};

template <class P, class Exec>
class residual_net {
 public:
  using rows = lp::array_view<const typename P::activation, 2>;

  residual_net(lp::counter seed, lp::counter /*rank*/, const Exec& exec)
      : stem_("stem", 1, 32, 3, 1, seed, exec),
        pool_("pool", {2, 2}, {}, exec),
        relu_("relu", exec),
        fine_("fine", 32, 32, 1, seed, exec),
        coarse_("coarse", 32, 64, 2, seed, exec),
        average_("average", {7, 7}, {}, exec),
        classes_("classes", 64, 10, {.seed = seed}, exec) {}

  // f(layer) for each layer that multiplies, and g(layer) for each norm, in forward order.
  void for_each_weighted(const auto& f, const auto& g) {
    const auto both = [&](auto& pair) { f(pair.conv), g(pair.norm); };
    both(stem_);
    for (auto* block : {&fine_, &coarse_}) {
      both(block->first);
      both(block->second);
      if (block->shortcut) both(*block->shortcut);
    }
    f(classes_);
  }
  void for_each_weighted(const auto& f) {
    for_each_weighted(f, [](auto& /*norm*/) {});
  }

  void show_to(lp::diagnostics& watcher) const {
    watcher.observe_layers(stem_.conv, fine_.first.conv, fine_.second.conv, coarse_.first.conv,
                           coarse_.second.conv, classes_);
  }

  void list_state(lp::state_list& state) {
    const auto add = [&](auto& layer) { state.add(layer); };
    for_each_weighted(add, add);
  }

  // From images {batch, 28, 28, 1} to logits {batch, 10}.
  rows forward(const maps<P>& images, nn::phase phase) {
    maps<P> x = relu_.forward(pool_.forward(stem_.forward(images, phase)));
    x = average_.forward(coarse_.forward(fine_.forward(x, phase), phase));
    return classes_.forward(lp::reshaped(x, images.extent(0), 64), phase);
  }

  void backward(const rows& d_logits) {
    maps<P> dx = lp::reshaped(classes_.backward(d_logits), d_logits.extent(0), 1, 1, 64);
    dx = fine_.backward(coarse_.backward(average_.backward(dx)));
    stem_.backward(pool_.backward(relu_.backward(dx)), nn::write::skip);
  }

 private:
  normed_conv<P, Exec> stem_;
  nn::max_pool2d<P, Exec> pool_;
  nn::relu<P, Exec> relu_;
  residual_block<P, Exec> fine_;    // over 14 x 14
  residual_block<P, Exec> coarse_;  // over 7 x 7
  nn::avg_pool2d<P, Exec> average_;
  nn::linear<P, Exec> classes_;
};

}  // namespace examples
