// A small residual network with batch norm, under any precision policy `P`.
#pragma once

#include <optional>
#include <string>

#include "common/classifier.hpp"

namespace examples {

template <class P, class Exec>
using conv_bn = nn::sequential<nn::conv2d<P, Exec>, nn::batch_norm<P, Exec>>;

// The batch norm makes a bias pointless.
template <class P, class Exec>
conv_bn<P, Exec> make_conv_bn(const std::string& name, int inputs, int outputs, int side,
                              int stride, lp::counter seed, const Exec& exec) {
  const nn::conv2d_settings settings{
      .stride = {stride, stride}, .padding = {side / 2, side / 2}, .bias = false, .seed = seed};
  return nn::sequential{nn::conv2d<P, Exec>(name, inputs, outputs, {side, side}, settings, exec),
                        nn::batch_norm<P, Exec>(name + ".norm", outputs, {}, exec)};
}

// relu(x + second(relu(first(x)))). A block that changes the shape takes x through a shortcut.
template <class P, class Exec>
struct basic_block : nn::module<basic_block<P, Exec>> {
  using maps = lp::array_view<const typename P::activation, 4>;

  nn::sequential<conv_bn<P, Exec>, nn::relu<P, Exec>, conv_bn<P, Exec>> branch;
  std::optional<conv_bn<P, Exec>> shortcut;
  nn::residual<P, Exec> add;
  nn::relu<P, Exec> relu;

  basic_block(const std::string& name, int inputs, int outputs, int stride, lp::counter seed,
              const Exec& exec)
      : branch(make_conv_bn<P>(name + ".first", inputs, outputs, 3, stride, seed, exec),
               nn::relu<P, Exec>(name + ".relu1", exec),
               make_conv_bn<P>(name + ".second", outputs, outputs, 3, 1, seed, exec)),
        add(name + ".add", exec),
        relu(name + ".relu2", exec) {
    if (inputs != outputs || stride != 1)
      shortcut.emplace(make_conv_bn<P>(name + ".shortcut", inputs, outputs, 1, stride, seed, exec));
  }

  auto parts() { return std::tie(branch, shortcut); }

  maps forward(const maps& x, nn::phase phase) {
    return relu.forward(
        add.forward(shortcut ? shortcut->forward(x, phase) : x, branch.forward(x, phase)));
  }

  maps backward(const maps& dy, const nn::backward_options& options) {
    const maps d_sum = relu.backward(dy);
    return add.backward(shortcut ? shortcut->backward(d_sum, options) : d_sum,
                        branch.backward(d_sum, options));
  }
};

// From images {batch, 28, 28, 1} to logits {batch, 10}.
template <class P, class Exec>
auto make_residual_net(lp::counter seed, const Exec& exec) {
  return nn::sequential{make_conv_bn<P>("stem", 1, 32, 3, 1, seed, exec),
                        nn::max_pool2d<P, Exec>("pool", {2, 2}, {}, exec),
                        nn::relu<P, Exec>("relu", exec),
                        basic_block<P, Exec>("fine", 32, 32, 1, seed, exec),    // over 14 x 14
                        basic_block<P, Exec>("coarse", 32, 64, 2, seed, exec),  // over 7 x 7
                        nn::avg_pool2d<P, Exec>("average", {7, 7}, {}, exec),
                        nn::flatten(),
                        nn::linear<P, Exec>("classes", 64, 10, {.seed = seed}, exec)};
}

template <class P, class Exec>
using residual_net = decltype(make_residual_net<P>(0, std::declval<Exec>()));

}  // namespace examples
