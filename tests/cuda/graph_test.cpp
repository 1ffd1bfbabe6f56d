// A capture fails at any wait or allocation, so these also show that a warm step has none.
#include <cstddef>
#include <string>
#include <tuple>

#include "cuda/captured.hpp"
#include "support/small_net.hpp"

TEST_CASE_TEMPLATE("a replayed step has the noise, the rate and the skips of a called one", P,
                   lp::pure_bf16, lp::mixed_fp16, lp::mixed_fp8) {
  const auto train = [](bool replays) {
    const lp::gpu exec(test::stream());
    test::small_net<P, lp::gpu> net(8, exec);
    lp::buffer<float, lp::gpu> rate(1, exec);
    auto& opt = net.optimizer();
    opt.read_lr_from(rate.data());
    net.step();
    const test::captured graph([&] { net.step(); });
    for (int step = 1; step < 10; ++step) {
      const float lr = 0.05F / static_cast<float>(step);
      rate.copy_from(&lr, 1);
      replays ? graph.replay() : net.step();
    }
    CHECK(opt.steps() > 2);
    CHECK((opt.skipped_steps() > 1) == std::is_same_v<P, lp::mixed_fp16>);
    return std::tuple(opt.get_weights("conv.weight"), opt.get_weights("fc.weight"), opt.steps(),
                      opt.loss_scale());
  };
  CHECK(train(true) == train(false));
}

TEST_CASE("a replayed rounding follows a step in the device's memory") {
  const lp::gpu exec(test::stream());
  const auto source = test::filled<float>(100, 1 + 0x1p-8F);
  test::vector<lp::bfloat16> rounded(100);
  test::vector<std::int64_t> step = {0};
  const test::captured graph([&] {
    lp::convert(exec, lp::view(source), lp::view(rounded), lp::stochastic{.step = step.data()});
  });
  for (; step[0] < 3; ++step[0]) {
    graph.replay();
    exec.wait();
    std::vector<lp::bfloat16> expected;
    for (const float x : source) {
      expected.push_back(
          lp::cast<lp::bfloat16>(x, lp::stochastic{.step = step[0], .index = expected.size()}));
    }
    CHECK(test::same_numbers(rounded, expected));
  }
}

TEST_CASE("a step over 300 tensors is three launches") {
  auto w = test::filled<lp::bfloat16>(300 * 50, 1);
  const auto g = test::filled<lp::bfloat16>(50, 1);
  lp::optimizer<lp::mixed_bf16, lp::sgd, lp::gpu> opt({.lr = 0.25F}, {}, lp::gpu(test::stream()));
  for (std::size_t i = 0; i < 300; ++i)
    opt.add(std::to_string(i), lp::view(&w[50 * i], 50), lp::view(g));
  opt.step();
  const test::captured graph([&] { opt.step(); });
  graph.replay();
  CHECK(graph.launches() == 3);
  CHECK(opt.steps() == 2);
  CHECK(test::same_numbers(w, test::filled<lp::bfloat16>(300 * 50, 0.5F)));
}
