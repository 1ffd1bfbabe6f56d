// The layer that the manual writes with the public kernels.
#include <cmath>

#include "common/rms_norm.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

namespace {

// Its backward returns the sum of its two saved inputs.
struct two_input_layer : lp::nn::layer<two_input_layer, lp::fp32, test::executor> {
  using array = lp::array_view<const float, 1>;
  array a;
  array b;

  two_input_layer() : layer("pair", test::exec()) {}

  array forward(const array& x, const array& other) {
    const auto y = begin_forward(x, x.shape());
    b = save_input(other);
    a = save_input(x);
    lp::convert(executor(), x, y);
    return end_forward(y);
  }
  void propagate(const array& /*dy*/, const lp::array_view<float, 1>& dx,
                 const lp::nn::backward_options& /*options*/) {
    lp::transform(executor(), lp::add{}, a, b, dx);
  }
};

}  // namespace

TEST_CASE("a user's layer may save several inputs, and each is copied or watched") {
  const auto ones = test::filled<float>(3, 1);
  const auto tens = test::filled<float>(3, 10);
  two_input_layer layer;
  layer.forward(lp::view(ones), lp::view(tens));
  CHECK(test::values_of(layer.backward(lp::view(ones))) == std::vector<float>(3, 11));

  lp::nn::relu<lp::fp32, test::executor> before("before", test::exec());
  const auto x = lp::view(ones);
  layer.forward(x, before.forward(x));
  before.forward(x);
  CHECK_REFUSED("pair: its input has changed", layer.backward(x));
}

TEST_CASE("a user's RMSNorm agrees with doubles and with finite differences") {
  constexpr lp::index_t rows = 3;
  constexpr lp::index_t width = 19;
  using norm = examples::rms_norm<lp::fp32, test::executor>;
  test::check_gradients(norm("norm", width, test::exec()), {rows, width}, 4);

  test::random draw(5);
  norm layer("norm", width, test::exec());
  layer.gain.fill_uniform(2, 1);
  const auto gain = test::values_of(layer.gain.values());
  const auto x = draw.values<float>(rows * width);
  const auto dy = draw.values<float>(rows * width);
  const auto forward = [&] { return layer.forward(lp::view(x, rows, width)); };
  const auto y = test::values_of(forward());
  for (std::size_t i = 0; i < y.size(); ++i) {
    double squares = 0;
    for (std::size_t j = 0; j < width; ++j) squares += std::pow(x[i / width * width + j], 2);
    CHECK(y[i] ==
          doctest::Approx(double{x[i] * gain[i % width]} / std::sqrt(squares / width + 1e-6)));
  }
  layer.backward(lp::view(dy, rows, width));
  test::check_differences(layer.gain.values(), test::values_of(layer.gain.gradient()), dy, forward);
}

TEST_CASE("a user's layer joins an optimizer, and is held to its own forward") {
  examples::rms_norm<lp::fp32, test::executor> layer("norm", 4, test::exec());
  test::optimizer<lp::fp32, lp::sgd> opt({.lr = 0.25F}, {}, test::exec());
  layer.add_to(opt);
  const auto ones = test::filled<float>(8, 1);
  CHECK_REFUSED("needs a forward", layer.backward(lp::view(ones, 2, 4)));
  layer.forward(lp::view(ones, 2, 4));
  layer.backward(lp::view(ones, 2, 4));
  opt.step();
  CHECK(opt.get_weights("norm.weight")[3] == doctest::Approx(0.5));
  CHECK_REFUSED("its weights have changed", layer.backward(lp::view(ones, 2, 4)));
  CHECK_REFUSED("cannot run -1 items", lp::launch(test::exec(), -1, 4, layer.saved));
}
