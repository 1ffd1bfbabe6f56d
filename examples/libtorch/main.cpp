// An ordinary libtorch program, run as it is and then with the lines that move it to lowprec.
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "common/idx.hpp"
#include "lowprec/libtorch.hpp"

namespace lp = lowprec;

namespace examples {

struct settings {
  std::string data = MNIST_SAMPLE;
  std::int64_t width = 2048;
  std::int64_t batch_size = 512;
  std::int64_t steps = 60;
  float lr = 3e-4F;
  int threads = torch::get_num_threads();
  unsigned seed = 0;
};

struct digits {
  torch::Tensor pixels;
  torch::Tensor labels;

  explicit digits(labelled_images images)
      : pixels(
            torch::from_blob(images.pixels.data(), {std::ssize(images.labels), 784}, torch::kByte) /
            255.0),
        labels(torch::from_blob(images.labels.data(), {std::ssize(images.labels)}, torch::kByte)
                   .to(torch::kLong)) {}
};

struct perceptron : torch::nn::Module {
  torch::nn::Linear first, second, third, last;

  explicit perceptron(std::int64_t width)
      : first(register_module("first", torch::nn::Linear(784, width))),
        second(register_module("second", torch::nn::Linear(width, width))),
        third(register_module("third", torch::nn::Linear(width, width))),
        last(register_module("last", torch::nn::Linear(width, 10))) {}

  // `linear` is libtorch's function, or ours.
  torch::Tensor loss(const auto& linear, const torch::Tensor& pixels, const torch::Tensor& labels) {
    torch::Tensor x = pixels.to(last->weight.dtype());
    for (const auto& layer : {first, second, third})
      x = torch::relu(linear(x, layer->weight, layer->bias));
    return torch::cross_entropy_loss(linear(x, last->weight, last->bias).to(torch::kFloat), labels);
  }
};

struct outcome {
  double step_ms;
  double test_loss;
  double bytes_per_parameter = 0;  // of its weight, its gradient and the optimizer's state
};

// Calls `step(pixels, labels)` on random batches, and then tests the net.
outcome train(const settings& chosen, perceptron& net, const auto& linear, const auto& step) {
  const digits training({chosen.data, "train"});
  const digits test({chosen.data, "t10k"});
  std::vector<double> times;
  while (std::ssize(times) < chosen.steps) {
    const torch::Tensor batch = torch::randint(training.labels.size(0), {chosen.batch_size});
    const auto start = std::chrono::steady_clock::now();
    step(training.pixels.index({batch}), training.labels.index({batch}));
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }
  std::ranges::sort(times);
  const torch::NoGradGuard no_grad;
  return {times[times.size() / 2],
          net.loss(linear, test.pixels, test.labels).template item<double>()};
}

outcome with_libtorch(const settings& chosen, torch::ScalarType type) {
  torch::manual_seed(chosen.seed);
  perceptron net(chosen.width);
  net.to(type);
  torch::optim::AdamW opt(net.parameters(), chosen.lr);
  const auto linear = [](auto... tensors) { return torch::linear(tensors...); };

  outcome result =
      train(chosen, net, linear, [&](const torch::Tensor& pixels, const torch::Tensor& labels) {
        opt.zero_grad();
        net.loss(linear, pixels, labels).backward();
        torch::nn::utils::clip_grad_norm_(net.parameters(), 1);
        opt.step();
      });

  double bytes = 0;
  double count = 0;
  for (const torch::Tensor& each : net.parameters()) {
    const auto& state =
        dynamic_cast<torch::optim::AdamWParamState&>(*opt.state().at(each.unsafeGetTensorImpl()));
    bytes += static_cast<double>(each.nbytes() + each.grad().nbytes() + state.exp_avg().nbytes() +
                                 state.exp_avg_sq().nbytes());
    count += static_cast<double>(each.numel());
  }
  result.bytes_per_parameter = bytes / count;
  return result;
}

outcome with_lowprec(const settings& chosen) {
  torch::manual_seed(chosen.seed);
  perceptron net(chosen.width);
  net.to(torch::kBFloat16);
  lp::libtorch::optimizer<lp::pure_bf16, lp::adamw> opt(net, {.lr = chosen.lr});
  const auto linear = lp::libtorch::linear<lp::block_int8>;

  outcome result =
      train(chosen, net, linear, [&](const torch::Tensor& pixels, const torch::Tensor& labels) {
        opt.zero_grad();
        (net.loss(linear, pixels, labels) * opt.loss_scale()).backward();
        opt.step({.clip_norm = 1});
      });

  result.bytes_per_parameter =
      static_cast<double>(opt.bytes()) / static_cast<double>(opt.parameters());
  return result;
}

void print(const char* name, const outcome& run) {
  std::printf("%-14s %9.1f %16.1f %10.4f\n", name, run.step_ms, run.bytes_per_parameter,
              run.test_loss);
  (void)std::fflush(stdout);
}

}  // namespace examples

int main(int argc, char** argv) try {
  using namespace examples;
  settings chosen;
  CLI::App app("Trains a wide perceptron on digits: with libtorch alone, and with lowprec.",
               "libtorch");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", chosen.data, "A folder with MNIST's four files")
      ->default_str("a sample");
  app.add_option("--width", chosen.width, "Of the hidden layers")->check(CLI::Range(1, 16384));
  app.add_option("--batch-size", chosen.batch_size)->check(CLI::Range(1, 65536));
  app.add_option("--steps", chosen.steps)->check(CLI::Range(1, 1'000'000));
  app.add_option("--lr", chosen.lr)->check(CLI::Range(0.0, 1.0));
  app.add_option("--threads", chosen.threads)->check(CLI::Range(1, 4096));
  app.add_option("--seed", chosen.seed);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  }

  torch::set_num_threads(chosen.threads);
  const outcome plain = with_libtorch(chosen, torch::kFloat);
  std::puts("run              ms/step  bytes/parameter  test loss");
  print("libtorch fp32", plain);
  print("libtorch bf16", with_libtorch(chosen, torch::kBFloat16));
  print("lowprec", with_lowprec(chosen));
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  (void)std::fprintf(stderr, "libtorch: %s\n", failure.what());
  return EXIT_FAILURE;
}
