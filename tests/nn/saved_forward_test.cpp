// A backward gets the forward that it belongs to, or throws.
#include <algorithm>
#include <vector>

#include "support/gradients.hpp"

namespace {

template <template <class, class> class Layer>
using in_fp32 = Layer<lp::fp32, test::executor>;

// f(layer, forward) for every layer that saves something. `forward` takes a phase where it can.
template <class F>
void for_each_layer(test::vector<float>& x, const F& f) {
  const auto rows = lp::view(x, 4, 6);
  const auto image = lp::view(x, 1, 2, 2, 6);
  const auto run = [&](auto layer, const auto& input, const auto&... more) {
    CAPTURE(layer.name());
    f(layer, [&](lp::phase now = lp::phase::training) {
      if constexpr (sizeof...(more) == 0 && requires { layer.forward(input, now); }) {
        return layer.forward(input, now);
      } else {
        return layer.forward(input, more...);
      }
    });
  };
  run(in_fp32<nn::linear>("linear", 6, 2), rows);
  run(in_fp32<nn::conv2d>("conv2d", 6, 2, {1, 2}), image);
  run(in_fp32<nn::causal_attention>("attention", 1), rows, 2);
  run(in_fp32<nn::layer_norm>("layer_norm", 6), rows);
  run(in_fp32<nn::batch_norm>("batch_norm", 6), rows);
  run(in_fp32<nn::relu>(), rows);
  run(in_fp32<nn::gelu>(), rows);
  run(in_fp32<nn::softmax>(), rows);
  run(in_fp32<nn::max_pool2d>("max_pool2d", {2, 2}), image);
  run(in_fp32<nn::avg_pool2d>("avg_pool2d", {2, 2}), image);
  run(in_fp32<nn::dropout>("dropout", 0.5F), rows);
}

}  // namespace

TEST_CASE("one object at two places of a net is refused, and a repeated backward is not") {
  auto x = test::random(43).values<float>(24);
  for_each_layer(x, [&](auto& layer, const auto& forward) {
    const auto dy = forward();
    const auto once = test::values_of(layer.backward(dy));
    CHECK(test::values_of(layer.backward(dy)) == once);
    forward(), forward();
    layer.backward(dy);
    CHECK_REFUSED(layer.name() + ": it ran forward twice and then backward twice",
                  layer.backward(dy));
  });

  const auto labels = test::filled<int>(4, 1);
  const auto twice = [](const auto& f) { f(), f(); };
  in_fp32<nn::embedding> words("words", 2, 6);
  twice([&] { words.forward(lp::view(labels)); });
  CHECK_REFUSED("words: it ran forward twice", twice([&] { words.backward(lp::view(x, 4, 6)); }));
  in_fp32<nn::cross_entropy> entropy;
  twice([&] { entropy.forward(lp::view(x, 4, 6), lp::view(labels)); });
  CHECK_REFUSED("cross_entropy: it ran forward twice", twice([&] { entropy.backward(); }));
  in_fp32<nn::mean_squared_error> error;
  twice([&] { error.forward(lp::view(x, 4, 6), lp::view(x, 4, 6)); });
  CHECK_REFUSED("mean_squared_error: it ran forward twice", twice([&] { error.backward(); }));
}

TEST_CASE("evaluation between a training forward and its backward is refused") {
  auto x = test::random(44).values<float>(24);
  int with_phases = 0;
  for_each_layer(x, [&](auto& layer, const auto& forward) {
    const auto dy = forward();
    forward(lp::phase::evaluation), forward(lp::phase::calibration);
    const std::string refusal = test::error_of([&] { layer.backward(dy); });
    if (!refusal.starts_with(layer.name() + ": a forward in another phase")) return;
    ++with_phases;
    // It has a backward of its own, and does not hinder the steps around it.
    layer.backward(forward(lp::phase::evaluation));
    forward(lp::phase::evaluation), forward();
    layer.backward(dy), layer.backward(dy);
  });
  CHECK(with_phases == 4);
}

TEST_CASE("the user may overwrite an input after the forward") {
  auto x = test::random(45).values<float>(24);
  const auto start = x;
  const auto gradients = [&](auto& layer, const auto& dy) {
    std::vector<float> all = test::values_of(layer.backward(dy));
    if constexpr (requires { layer.weight(); }) {
      for (const float each : test::values_of(layer.weight().gradient())) all.push_back(each);
    }
    return all;
  };
  for_each_layer(x, [&](auto& layer, const auto& forward) {
    std::ranges::copy(start, x.begin());
    const auto dy = forward();
    const auto expected = gradients(layer, dy);
    std::ranges::fill(x, test::nan);
    CHECK(gradients(layer, dy) == expected);
  });

  std::ranges::fill(x, 0.0F);
  const auto labels = test::filled<int>(1, 1);
  in_fp32<nn::cross_entropy> loss;
  loss.forward(lp::view(x.data(), 1, 2), lp::view(labels));
  x[0] = 9;
  CHECK(test::values_of(loss.backward()) == std::vector{0.5F, -0.5F});
}

TEST_CASE("an input that its layer has overwritten is refused, and so are changed weights") {
  const auto x = test::filled<float>(8, 1);
  const auto dy = lp::view(x.data(), 2, 2);
  in_fp32<nn::relu> first;
  in_fp32<nn::linear> second("second", 2, 2);
  test::optimizer<lp::fp32, lp::sgd> opt;
  second.add_to(opt);
  for (const lp::index_t rows : {2, 4}) {  // the second moves the memory
    second.forward(first.forward(dy));
    first.forward(lp::view(x.data(), rows, 2));
    CHECK_REFUSED("second: its input has changed", second.backward(dy));
  }
  second.forward(in_fp32<nn::residual>().forward(dy, dy));
  CHECK_REFUSED("second: its input has changed", second.backward(dy));

  second.forward(dy);
  opt.step();
  second.backward(dy, {.input = nn::write::skip});  // which does not read them
  CHECK_REFUSED("second: its weights have changed", second.backward(dy));

  second.forward(dy);
  opt.freeze("second.weight");
  opt.step();
  CHECK(second.backward(dy).size() == 4);
}
