#include <algorithm>
#include <cmath>
#include <vector>

#include "support/gradients.hpp"
#include "support/products.hpp"
#include "support/training.hpp"

namespace {

// What the first step's quantising makes of a tensor, by the definition of the formats.
template <class T>
std::vector<float> through(const std::vector<float>& values) {
  const float amax = std::abs(std::ranges::max(values, {}, [](float x) { return std::abs(x); }));
  const double scale = std::exp2(std::ceil(std::log2(amax / std::numeric_limits<T>::max())));
  std::vector<float> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), [&](double x) {
    return test::reference<T>::nearest(x / scale) * static_cast<float>(scale);
  });
  return rounded;
}

// The linear layer of these tests is the convolution of this shape.
constexpr test::conv_case five_rows = {{5, 1, 1, 19}, {7, 1, 1, 19}, {}};

std::vector<test::exact_sum> exact_forward(const std::vector<float>& x,
                                           const std::vector<float>& w) {
  std::vector<test::exact_sum> y(35);
  five_rows.for_each_term([&](lp::index_t i, lp::index_t j, lp::index_t out) {
    y.begin()[out].add(x.begin()[i], w.begin()[j]);
  });
  return y;
}

}  // namespace

TEST_CASE("an fp8 layer's first step multiplies e4m3 forwards and e5m2 gradients") {
  test::random draw(75);
  lp::nn::linear<lp::mixed_fp8, test::executor> fc("fc", 19, 7, {.bias = false}, test::exec());
  auto x = draw.values<lp::bfloat16>(95, 3000);
  const auto dy = draw.values<lp::bfloat16>(35, 1e-9F);
  const auto x8 = through<lp::float8_e4m3fn>(test::values_of(lp::view(x)));
  const auto w8 = through<lp::float8_e4m3fn>(test::values_of(fc.weight().values()));
  const auto dy8 = through<lp::float8_e5m2>(test::values_of(lp::view(dy)));
  std::vector<test::exact_sum> dx(x8.size());
  std::vector<test::exact_sum> dw(w8.size());
  five_rows.for_each_term([&](lp::index_t i, lp::index_t j, lp::index_t out) {
    dx.begin()[i].add(dy8.begin()[out], w8.begin()[j]);
    dw.begin()[j].add(dy8.begin()[out], x8.begin()[i]);
  });

  CHECK(test::agrees(exact_forward(x8, w8), fc.forward(lp::view(x, 5, 19))));
  std::ranges::fill(x, lp::bfloat16(test::nan));  // the layer has its own 8-bit copy
  CHECK(test::agrees(dx, fc.backward(lp::view(dy, 5, 7))));
  CHECK(test::agrees(dw, fc.weight().gradient()));
}

TEST_CASE("beside a 16-bit layer, an fp8 layer clamps what is finite and skips what is not") {
  lp::nn::linear<lp::mixed_fp8, test::executor> first("first", 3, 2, {.bias = false}, test::exec());
  lp::nn::linear<lp::mixed_bf16, test::executor> second("second", 2, 1, {}, test::exec());
  test::optimizer<lp::mixed_bf16, lp::sgd> opt({.lr = 0}, {}, test::exec());
  first.add_to(opt);
  second.add_to(opt);
  const auto step = [&](float input, float gradient) {
    const auto x = test::filled<lp::bfloat16>(3, input);
    const auto dy = test::filled<lp::bfloat16>(1, gradient);
    second.forward(first.forward(lp::view(x, 1, 3)));
    first.backward(second.backward(lp::view(dy, 1, 1)));
    return opt.step();
  };
  CHECK(step(1, 1).applied());
  for (const float bad : {test::infinity, test::nan}) {
    CHECK(step(bad, 1).culprit() == "first.weight");
    CHECK(step(1, bad).culprit() == "first.weight");
  }
  CHECK(first.clamped() == 0);
  CHECK(step(100, 1).applied());
  CHECK(first.clamped() == 3);
}

TEST_CASE("a calibrated layer keeps the range that it was shown") {
  test::random draw(76);
  lp::nn::linear<lp::mixed_bf16, test::executor> fc("fc", 19, 7, {.bias = false}, test::exec());
  auto x = draw.values<lp::bfloat16>(95, 100);
  const auto small = draw.values<lp::bfloat16>(95);
  const auto input = lp::view(x, 5, 19);
  fc.forward(input);
  CHECK_REFUSED("needs a forward in phase::calibration", fc.freeze_to_fp8());

  fc.forward(input, lp::phase::calibration);
  fc.forward(lp::view(small, 5, 19), lp::phase::calibration);
  fc.freeze_to_fp8();
  auto x8 = through<lp::float8_e4m3fn>(test::values_of(input));
  const auto w8 = through<lp::float8_e4m3fn>(test::values_of(fc.weight().values()));
  CHECK(test::agrees(exact_forward(x8, w8), fc.forward(input, lp::phase::evaluation)));

  x[0] = lp::bfloat16(1e6F);
  x8[0] = 448.0F / 4;
  const auto y = fc.forward(input, lp::phase::evaluation);
  CHECK(test::agrees(exact_forward(x8, w8), y));
  CHECK(fc.clamped() == 1);
  fc.forward(input);
  CHECK_REFUSED("call thaw(), and run the forward again", fc.backward(y));

  fc.thaw();
  CHECK(test::agrees(exact_forward(test::values_of(input), test::values_of(fc.weight().values())),
                     fc.forward(input)));
}

TEST_CASE("an outlier costs an fp8 layer one pass, be it in the input or in the gradient") {
  test::random draw(77);
  const auto x = draw.values<lp::bfloat16>(95);
  const auto dy = draw.values<lp::bfloat16>(35);
  for (const bool comes_first : {false, true}) {
    lp::nn::linear<lp::mixed_fp8, test::executor> fc("fc", 19, 7);
    lp::nn::linear<lp::mixed_fp8, test::executor> spared("fc", 19, 7);
    const auto pass = [&](auto& layer, const auto& input, const auto& gradient) {
      const auto y = test::values_of(layer.forward(lp::view(input, 5, 19)));
      return std::pair(y, test::values_of(layer.backward(lp::view(gradient, 5, 7))));
    };
    auto large_x = x;
    auto large_dy = dy;
    large_x[3] = lp::bfloat16(1e6F);
    large_dy[3] = lp::bfloat16(1e12F);
    if (!comes_first) pass(fc, x, dy);
    pass(fc, large_x, large_dy);
    for (int i = 0; i < 2; ++i) CHECK((pass(fc, x, dy) == pass(spared, x, dy)));
  }
}
