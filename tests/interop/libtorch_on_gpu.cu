// A step on a GPU, for nvcc to compile.
#include <torch/nn/module.h>

#include "lowprec/libtorch.hpp"

namespace lp = lowprec;

void train(torch::nn::Module& net, const torch::Tensor& x, const torch::Tensor& weight) {
  lp::libtorch::optimizer<lp::pure_bf16, lp::adamw, lp::gpu> opt(net);
  opt.zero_grad();
  lp::libtorch::linear(x, weight).sum().backward();
  opt.step();
}
