// A training step of the MNIST example's net.
#include "gpu/device_work.cuh"
#include "mnist/net.hpp"

namespace gpu_bench {

void mnist_step(device_work& w) {
  const index_t batch = w.shrunk(64);
  const auto images = w.uniform<lp::bfloat16>(batch, 28, 28, 1);
  std::vector<std::uint8_t> digits;
  for (index_t i = 0; i < batch; ++i) digits.push_back(static_cast<std::uint8_t>(i % 10));
  auto& labels = w.keep<lp::buffer<std::uint8_t, lp::gpu>>(batch, w.gpu);
  labels.copy_from(digits.data(), digits.size());

  auto& learner = w.keep<examples::digit_learner<lp::mixed_bf16, lp::gpu>>(
      examples::settings{.lr = 1e-6F}, w.gpu);
  require_applied_steps(w, learner.optimizer);
  const auto step = [images, &labels, &learner] {
    learner.find_gradients(images, lp::view(labels));
    learner.optimizer.step();
  };
  w.contenders["lowprec eager"] = step;
  w.facts["launches"] = w.enter_replayed("lowprec replayed", step);
}

const entry mnist_work("mnist step", mnist_step);

}  // namespace gpu_bench
