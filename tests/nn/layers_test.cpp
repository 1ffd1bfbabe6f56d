#include <algorithm>
#include <cmath>
#include <vector>

#include "support/gradients.hpp"

namespace {

using target = test::executor;
using test::check_gradients;
using test::values_of;

}  // namespace

TEST_CASE("linear and conv2d agree with finite differences") {
  const auto exec = test::exec();
  check_gradients(nn::linear<lp::fp32, target>("fc", 7, 5, {}, exec), {6, 7});
  check_gradients(nn::linear<lp::fp32, target>("fc", 3, 9, {.bias = false}, exec), {1, 3});
  check_gradients(nn::conv2d<lp::fp32, target>("conv", 2, 3, {3, 3}, {}, exec), {2, 4, 5, 2});
  check_gradients(nn::conv2d<lp::fp32, target>(
                      "conv", 4, 6, {2, 3},
                      {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2}, exec),
                  {1, 5, 4, 4});
}

TEST_CASE("relu and max_pool2d agree with finite differences") {
  using pool = nn::max_pool2d<lp::fp32, target>;
  const auto exec = test::exec();
  check_gradients(nn::relu<lp::fp32, target>("relu", exec), {3, 19});
  check_gradients(pool("pool", {2, 2}, {}, exec), {2, 3, 5, 3});
  check_gradients(pool("pool", {2, 2}, {}, exec), {1, 2, 2, 41});
  check_gradients(pool("pool", {3, 2}, {.stride = {2, 1}, .padding = {1, 1}}, exec), {1, 5, 3, 9});
  check_gradients(pool("pool", {1, 2}, {.stride = {2, 3}}, exec), {1, 4, 7, 2});
}

struct scaled_square {
  static constexpr bool lanewise = true;
  static constexpr const char* name = "scaled_square";
  float scale;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    return x * x * scale;
  }
  template <class Lane>
  LOWPREC_LANEWISE Lane slope(const Lane& x) const {
    return x * (2 * scale);
  }
};

TEST_CASE("a user's activation function makes a layer, with its settings") {
  nn::activation_layer<scaled_square, lp::fp32, target> square("square", {0.5F}, test::exec());
  const test::vector<float> x{4, -1};
  CHECK(test::same_numbers(values_of(square.forward(lp::view(x))), std::vector{8.0F, 0.5F}));
  check_gradients(std::move(square), {3, 19});
}

TEST_CASE("swiglu and rotary layers refuse a wrong width by name, and keep their forward") {
  const auto x = test::filled<float>(12, 1);
  nn::swiglu<lp::fp32, target> gate("gate", test::exec());
  nn::rotary_embedding<lp::fp32, target> rope(
      "rope", 2, nn::rotary_table(nn::rotary_frequencies(2), test::exec()));
  gate.forward(lp::view(x, 3, 4));
  rope.forward(lp::view(x, 3, 4), 3);
  CHECK_REFUSED("gate: x [4, 3] must end in two equal halves", gate.forward(lp::view(x, 4, 3)));
  CHECK_REFUSED("rope: x has 3 columns, too few for 2 heads", rope.forward(lp::view(x, 4, 3), 4));
  CHECK(gate.backward(lp::view(x.data(), 3, 2)).size() == 12);
  CHECK(rope.backward(lp::view(x, 3, 4)).size() == 12);
}

TEST_CASE("linear computes x * transposed(weight) + bias, from PyTorch's initial range") {
  nn::linear<lp::fp32, target> fc("fc", 100, 40, {}, test::exec());
  const auto w = values_of(fc.weight().values());
  const auto b = values_of(fc.bias().values());
  CHECK(std::ranges::max(w) == doctest::Approx(0.1).epsilon(0.001));
  CHECK(std::ranges::min(w) == doctest::Approx(-0.1).epsilon(0.001));
  CHECK(w != values_of(nn::linear<lp::fp32, target>("fc", 100, 40, {.seed = 1}, test::exec())
                           .weight()
                           .values()));

  auto x = test::filled<float>(200, 0);
  x[107] = 2;
  const auto y = values_of(fc.forward(lp::view(x, 2, 100)));
  CHECK(y[3] == b[3]);
  CHECK(y[43] == 2 * w[307] + b[3]);
}

TEST_CASE("a backward pass adds to or skips each parameter's gradient, as asked") {
  nn::linear<lp::mixed_bf16, target> fc("fc", 3, 2, {}, test::exec());
  const auto x = test::filled<lp::bfloat16>(12, 2);
  const auto dy = test::filled<lp::bfloat16>(8, 1);
  fc.forward(lp::view(x, 4, 3));
  fc.backward(lp::view(dy, 4, 2));
  fc.backward(lp::view(dy, 4, 2), {.weight = nn::write::add, .bias = nn::write::add});
  fc.backward(lp::view(dy, 4, 2), {.weight = nn::write::skip, .bias = nn::write::add});
  fc.backward(lp::view(dy, 4, 2), {.weight = nn::write::add, .bias = nn::write::skip});
  CHECK(values_of(fc.weight().gradient()) == std::vector<float>(6, 24));
  CHECK(values_of(fc.bias().gradient()) == std::vector<float>(2, 12));
}

TEST_CASE("float weights are narrowed for 16-bit activations, and keep float gradients") {
  nn::conv2d<test::autocast_bf16, target> mixed("conv", 3, 5, {2, 2}, {.bias = false},
                                                test::exec());
  nn::conv2d<lp::mixed_bf16, target> narrow("conv", 3, 5, {2, 2}, {.bias = false}, test::exec());
  test::random draw(42);
  const auto x = draw.values<lp::bfloat16>(2 * 4 * 4 * 3);
  const auto dy = draw.values<lp::bfloat16>(2 * 3 * 3 * 5);
  CHECK(values_of(mixed.forward(lp::view(x, 2, 4, 4, 3))) ==
        values_of(narrow.forward(lp::view(x, 2, 4, 4, 3))));
  CHECK(values_of(mixed.backward(lp::view(dy, 2, 3, 3, 5))) ==
        values_of(narrow.backward(lp::view(dy, 2, 3, 3, 5))));

  const auto precise = values_of(mixed.weight().gradient());
  const auto rounded = values_of(narrow.weight().gradient());
  CHECK(precise != rounded);
  CHECK(
      std::ranges::equal(precise, rounded, [](float a, float b) { return lp::bfloat16(a) == b; }));
}

TEST_CASE("relu and max_pool2d pass NaN on, and a tie goes to the first") {
  test::vector<lp::bfloat16> x;
  for (const float value : {-1.0F, -test::nan, 3.0F, 3.0F, -test::infinity, -test::infinity})
    x.emplace_back(value);
  nn::relu<lp::mixed_bf16, target> relu("relu", test::exec());
  CHECK(test::same_numbers(values_of(relu.forward(lp::view(x))),
                           std::vector<float>{0, test::nan, 3, 3, 0, 0}));

  nn::max_pool2d<lp::mixed_bf16, target> pool("pool", {1, 2}, {}, test::exec());
  CHECK(test::same_numbers(values_of(pool.forward(lp::view(x, 1, 1, 6, 1))),
                           std::vector<float>{test::nan, 3, -test::infinity}));
  const auto dy = test::filled<lp::bfloat16>(3, 1);
  CHECK(values_of(pool.backward(lp::view(dy, 1, 1, 3, 1))) == std::vector<float>{0, 1, 1, 0, 1, 0});
}

TEST_CASE("dropout drops its share, anew each time, and its backward uses the same mask") {
  nn::dropout<lp::fp32, target> drop("drop", 0.75F, {}, test::exec());
  const auto ones = test::filled<float>(20000, 1);
  const auto first = values_of(drop.forward(lp::view(ones)));
  CHECK(std::abs(std::ranges::count(first, 4.0F) - 5000) < 250);
  CHECK(std::ranges::count(first, 4.0F) + std::ranges::count(first, 0.0F) == 20000);
  // The layer is linear, so its output for ones is its exact derivative.
  CHECK(values_of(drop.backward(lp::view(ones))) == first);

  CHECK(values_of(drop.forward(lp::view(ones), nn::phase::evaluation)) ==
        std::vector<float>(20000, 1));
  const auto second = values_of(drop.forward(lp::view(ones)));
  CHECK(std::abs(std::inner_product(first.begin(), first.end(), second.begin(), 0.0F) / 16 - 1250) <
        150);

  nn::dropout<lp::fp32, target> twin("drop", 0.75F, {}, test::exec());
  twin.forward(lp::view(ones));
  CHECK(values_of(twin.forward(lp::view(ones))) == second);
}

TEST_CASE("layers refuse wrong shapes and settings by name") {
  const auto exec = test::exec();
  nn::linear<lp::fp32, target> fc("fc1", 3, 3, {}, exec);
  const auto x = test::filled<float>(12, 1);
  CHECK_REFUSED("fc1: backward needs a forward", fc.backward(lp::view(x, 4, 3)));
  CHECK_REFUSED("fc1: x has shape [3, 4] but must have [3, 3]", fc.forward(lp::view(x, 3, 4)));
  const auto y = fc.forward(lp::view(x, 4, 3));
  CHECK_REFUSED("fc1: dy has shape [2, 6] but the latest forward needs [4, 3]",
                fc.backward(lp::view(x, 2, 6)));
  CHECK_REFUSED("own output", fc.forward(y));
  CHECK_REFUSED("fc2: inputs must be at least 1",
                nn::linear<lp::fp32, target>("fc2", 0, 1, {}, exec));
  CHECK_REFUSED("3 inputs cannot be divided into 2",
                nn::conv2d<lp::fp32, target>("conv", 3, 4, {1, 1}, {.groups = 2}, exec));
  CHECK_REFUSED("drop: the rate", nn::dropout<lp::fp32, target>("drop", 1.5F, {}, exec));
  CHECK_REFUSED("at most half",
                nn::max_pool2d<lp::fp32, target>("pool", {2, 2}, {.padding = {2, 0}}, exec));
}

TEST_CASE("a zero-centred RMS norm multiplies by one more than its weight") {
  using norm = nn::rms_norm<lp::fp32, target>;
  const test::vector<float> x{3, -4, 1, 2, 0, 5};
  norm usual("norm", 3, {}, test::exec());
  norm centred("norm", 3, {.zero_centered = true}, test::exec());
  CHECK(values_of(centred.weight().values()) == std::vector<float>(3, 0));
  usual.weight().fill(1.5F);
  centred.weight().fill(0.5F);
  CHECK(values_of(centred.forward(lp::view(x, 2, 3))) ==
        values_of(usual.forward(lp::view(x, 2, 3))));
  check_gradients(norm("norm", 19, {.zero_centered = true}, test::exec()), {4, 19}, 2);
}
