// The linear layer and the optimizer of <lowprec/libtorch.hpp>, beside libtorch's own. They have a
// program to themselves, because libtorch brings its own oneDNN and BLAS.
#include "lowprec/libtorch.hpp"

#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <memory>
#include <string>
#include <vector>

#include "suite.hpp"

namespace bench {
namespace {

at::Tensor gaussian_tensor(at::IntArrayRef shape, c10::ScalarType type, operand which) {
  const array<float> values = gaussian<float>(c10::multiply_integers(shape), which);
  return at::tensor(at::ArrayRef<float>(values)).view(shape).to(type).detach();
}

using linear_call = at::Tensor (*)(const at::Tensor&, const at::Tensor&, const at::Tensor&);

at::Tensor libtorch_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return at::linear(x, weight, bias);
}

// The forward and all three gradients.
std::function<trial()> linear_passes(linear_call linear, c10::ScalarType type, int64_t m, int64_t n,
                                     int64_t k) {
  return [=] {
    const std::vector<at::Tensor> leaves = {
        gaussian_tensor({m, k}, type, operand::first).requires_grad_(),
        gaussian_tensor({n, k}, type, operand::second).requires_grad_(),
        gaussian_tensor({n}, type, operand::first).requires_grad_()};
    return trial{[=, dy = gaussian_tensor({m, n}, type, operand::second)] {
                   torch::autograd::grad({linear(leaves[0], leaves[1], leaves[2])}, leaves, {dy});
                 },
                 {.flops = 6.0 * static_cast<double>(m * n * k)}};
  };
}

void enter_libtorch_linear(int64_t m, int64_t n, int64_t k) {
  const std::string input = shape_text({m, n, k});
  const std::string work = "libtorch/linear " + input;
  for (const c10::ScalarType type : {c10::kFloat, c10::kBFloat16}) {
    const std::string name = type == c10::kFloat ? "fp32" : "bf16";
    enter_peer({work, "libtorch " + name}, linear_passes(libtorch_linear, type, m, n, k));
    enter({"libtorch linear", input, name}, {work, name},
          linear_passes(lp::libtorch::linear<>, type, m, n, k));
    enter({"libtorch linear", input, name + "-int8"}, {work, name + "-int8"},
          linear_passes(lp::libtorch::linear<lp::block_int8>, type, m, n, k));
  }
}

using named_tensors = torch::OrderedDict<std::string, at::Tensor>;

named_tensors weights_with_gradients(int64_t tensors, int64_t side, c10::ScalarType type) {
  named_tensors weights;
  for (int64_t i = 0; i < tensors; ++i) {
    const at::Tensor weight = gaussian_tensor({side, side}, type, operand::first).requires_grad_();
    weight.mutable_grad() = gaussian_tensor({side, side}, type, operand::second);
    weights.insert(std::to_string(i), weight);
  }
  return weights;
}

// Under both of the policies that are timed, the state has the weights' type, as libtorch's has.
template <class P, class Rule, class Theirs>
void enter_libtorch_step(const std::string& rule, const std::string& policy, int64_t tensors,
                         int64_t side) {
  constexpr float lr = 1e-3F;
  const c10::ScalarType type = lp::libtorch::dtype<typename P::weight>;
  const std::string input = shape_text({tensors, side, side});
  const std::string work = "libtorch/" + rule + " " + input;
  enter({"libtorch " + rule, input, policy}, {work, policy}, [=] {
    const auto optimizer = std::make_shared<lp::libtorch::optimizer<P, Rule>>(
        weights_with_gradients(tensors, side, type), Rule{.lr = lr});
    return trial{[optimizer] { optimizer->step(); }};
  });
  enter_peer({work, "libtorch " + type_name<typename P::weight>()}, [=] {
    const auto optimizer =
        std::make_shared<Theirs>(weights_with_gradients(tensors, side, type).values(), lr);
    return trial{[optimizer] { optimizer->step(); }};
  });
}

template <class Rule, class Theirs>
void enter_libtorch_rule(const std::string& rule) {
  for (const auto& [tensors, side] : {std::pair(6, 64), std::pair(300, 64), std::pair(1, 4096)}) {
    enter_libtorch_step<lp::fp32, Rule, Theirs>(rule, "fp32", tensors, side);
    enter_libtorch_step<lp::pure_bf16, Rule, Theirs>(rule, "pure_bf16", tensors, side);
  }
}

const entries libtorch_entries([] {
  enter_libtorch_linear(32, 64, 64);
  enter_libtorch_linear(1024, 1536, 576);
  enter_libtorch_rule<lp::adamw, torch::optim::AdamW>("adamw");
  enter_libtorch_rule<lp::sgd, torch::optim::SGD>("sgd");
});

}  // namespace
}  // namespace bench
