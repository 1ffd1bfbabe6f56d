// A capture fails at any wait or allocation, so these also show that a warm step has none.
#include <cstddef>
#include <string>
#include <tuple>
#include <vector>

#include "cuda/captured.hpp"
#include "support/gradients.hpp"
#include "support/small_net.hpp"

namespace {

// A language model of one block, with everything that a step of one launches. Its heads are not
// grouped, since the backward splits a few groups over more blocks, in two more launches.
class captured_transformer {
  using P = lp::mixed_bf16;
  static constexpr lp::index_t length = 8;
  static constexpr lp::index_t width = 32;

 public:
  explicit captured_transformer(lp::index_t heads)
      : attention_("attention", {.heads = heads}, exec_), qkv_("qkv", width, 3 * width, {}, exec_) {
    for (int i = 0; i < 5 * length; ++i) tokens_.push_back(i * i % 11);
    table_.add_to(optimizer_), norm_.add_to(optimizer_), qkv_.add_to(optimizer_);
  }

  float loss_of(lp::index_t sequences) {
    forward(sequences);
    return head_.value();
  }

  void step() {
    forward(2);
    table_.backward(norm_.backward(qkv_.backward(attention_.backward(head_.backward()))));
    optimizer_.step({.clip_norm = 1});
  }

  std::vector<float> weights() const { return optimizer_.get_weights("table.weight"); }

 private:
  void forward(lp::index_t sequences) {
    const auto tokens = lp::view(tokens_.data(), sequences * length);
    head_.forward(attention_.forward(qkv_.forward(norm_.forward(table_.forward(tokens))), length),
                  tokens);
  }

  lp::gpu exec_{test::stream()};
  test::vector<int> tokens_;
  nn::causal_attention<P, lp::gpu> attention_;
  nn::linear<P, lp::gpu> qkv_;
  nn::embedding<P, lp::gpu> table_{"table", 11, width, {}, exec_};
  nn::rms_norm<P, lp::gpu> norm_{"norm", width, {}, exec_};
  nn::linear_cross_entropy<P, lp::gpu> head_{"head", table_.weight()};
  lp::optimizer<P, lp::adamw, lp::gpu> optimizer_{{}, {}, exec_};
};

}  // namespace

TEST_CASE(
    "a transformer's step has as many launches with any heads, and replays after a larger batch") {
  std::size_t launches = 0;
  for (const lp::index_t heads : {2, 4}) {
    captured_transformer called(heads);
    captured_transformer replayed(heads);
    called.step(), replayed.step();
    const test::captured graph([&] { replayed.step(); });
    CHECK(graph.launches() == (heads == 2 ? launches = graph.launches() : launches));
    called.step(), graph.replay();
    CHECK(called.loss_of(5) == replayed.loss_of(5));
    called.step(), graph.replay();
    CHECK(called.weights() == replayed.weights());
  }
}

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

TEST_CASE("a rounding without a step cannot be captured, since each replay would repeat it") {
  const lp::gpu exec(test::stream());
  const auto source = test::filled<float>(100, 1);
  test::vector<lp::bfloat16> rounded(100);
  const test::captured graph([&] {
    CHECK_REFUSED("convert: every replay", lp::convert(exec, lp::view(source), lp::view(rounded),
                                                       lp::stochastic{.seed = 1}));
  });
  CHECK(graph.launches() == 0);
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
