// Trains a small net, and prints its weights' bits, which lowprec::kernels must not change.
#include <cstdio>
#include <lowprec/lowprec.hpp>
#include <string>
#include <vector>

int main() try {
  namespace lp = lowprec;
  using P = lp::mixed_bf16;
  lp::nn::sequential net{lp::nn::linear<P>("fc1", 70, 90), lp::nn::layer_norm<P>("norm", 90),
                         lp::nn::gelu<P>(), lp::nn::linear<P>("fc2", 90, 3)};
  lp::nn::cross_entropy<P> loss;
  lp::optimizer<P, lp::adamw> opt;
  net.add_to(opt);

  std::vector<P::activation> x(5 * 70);
  lp::fill_normal(lp::serial{}, lp::view(x), 1);
  const std::vector labels = {0, 1, 2, 1, 0};
  for (int step = 0; step < 50; ++step) {
    loss.forward(net.forward(lp::view(x, 5, 70)), lp::view(labels));
    net.backward(loss.backward());
    opt.step({.clip_norm = 1});
  }
  std::puts(std::string(lp::instruction_set()).c_str());
  for (const float each : opt.get_weights("fc1.weight")) std::printf("%a\n", double{each});
  return loss.correct() == 5 ? 0 : 1;
} catch (const lowprec::error& failure) {
  std::puts(failure.what());
  return 1;
}
