// The layer that the manual writes with the public kernels.
#include <cmath>

#include "common/rms_norm.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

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
