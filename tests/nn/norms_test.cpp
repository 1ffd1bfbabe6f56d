#include <cmath>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"

namespace {

template <class P>
using batch_norm = nn::batch_norm<P, test::executor>;

template <class Norm>
Norm with_uneven_gain(Norm norm) {
  norm.weight().fill_uniform(1, 1);
  return norm;
}

}  // namespace

TEST_CASE("the norms agree with finite differences") {
  const auto exec = test::exec();
  test::check_gradients(
      with_uneven_gain(nn::layer_norm<lp::fp32, test::executor>("norm", 19, {}, exec)), {2, 2, 19},
      2);
  test::check_gradients(with_uneven_gain(batch_norm<lp::fp32>("norm", 3, {}, exec)), {2, 3, 2, 3},
                        4);
  test::check_gradients(with_uneven_gain(batch_norm<lp::fp32>("norm", 17, {}, exec)), {2, 17}, 2,
                        lp::phase::evaluation);
}

TEST_CASE("statistics are not lost beside a large mean, nor in half's range") {
  constexpr lp::index_t rows = 1500;
  constexpr lp::index_t columns = 26;
  // Like a chessboard: 60000 plus or minus 512.
  test::vector<lp::half> x;
  std::vector<float> expected;
  for (lp::index_t i = 0; i < rows * columns; ++i) {
    expected.push_back((i / columns + i) % 2 == 0 ? 1 : -1);
    x.emplace_back(60000 + 512 * expected.back());
  }
  const auto check = [&](auto norm) {
    CHECK(test::values_of(norm.forward(lp::view(x, rows, columns))) == expected);
    norm.backward(lp::view(x, rows, columns), {.input = nn::write::skip});
    norm.backward(lp::view(x, rows, columns), {nn::write::skip, nn::write::add, nn::write::skip});
    CHECK(test::values_of(norm.bias().gradient()) == std::vector<float>(columns, 60000 * rows));
    CHECK(test::largest_difference(test::values_of(norm.weight().gradient()),
                                   std::vector<float>(columns, 2 * 512 * rows)) < 2);
    CHECK_REFUSED("norm: x has shape [26, 1500] but its last axis must be 26",
                  norm.forward(lp::view(x, columns, rows)));
  };
  check(nn::layer_norm<lp::mixed_fp16, test::executor>("norm", columns, {}, test::exec()));
  check(batch_norm<lp::mixed_fp16>("norm", columns, {}, test::exec()));
}

TEST_CASE("running statistics change only on an applied step, and are checkpointed") {
  batch_norm<lp::mixed_fp16> norm("norm", 1, {.momentum = 0.5F}, test::exec());
  test::optimizer<lp::mixed_fp16, lp::sgd> opt({.lr = 0}, {}, test::exec());
  norm.add_to(opt);
  const auto pass = [&](float a, float b) {
    const test::vector<lp::half> x = {lp::half(a), lp::half(b)};
    norm.backward(norm.forward(lp::view(x, 2, 1)));
  };
  const auto statistics = [](const auto& of) {
    return std::vector{test::values_of(of.running_mean())[0],
                       test::values_of(of.running_variance())[0]};
  };
  pass(1, 3);
  CHECK(statistics(norm) == std::vector<float>{0, 1});
  opt.step();
  CHECK(statistics(norm) == std::vector<float>{1, 1.5});

  pass(100, 300);
  pass(1, test::infinity);
  CHECK_FALSE(opt.step().applied());
  CHECK(statistics(norm) == std::vector<float>{1, 1.5});

  pass(3, 3);
  pass(4, 4);
  const test::temporary_file file;
  lp::save(file.path(), norm, opt);
  opt.step();
  CHECK(statistics(norm) == std::vector<float>{3, 0.375});

  batch_norm<lp::mixed_fp16> loaded("norm", 1, {}, test::exec());
  CHECK(lp::load(file.path(), loaded).is_exact());
  CHECK(statistics(loaded) == std::vector<float>{1, 1.5});
  loaded.keep_statistics();
  CHECK(statistics(loaded) == statistics(norm));

  const auto one = test::filled<lp::half>(1, 1);
  CHECK_REFUSED("more than one value", norm.forward(lp::view(one, 1, 1)));
  CHECK_REFUSED("momentum must", batch_norm<lp::fp32>("norm", 1, {.momentum = 2}, test::exec()));
}

TEST_CASE("a batch that overflows leaves no trace in statistics that are kept by hand") {
  lp::nn::batch_norm<lp::fp32, test::executor> norm("norm", 1, {.momentum = 0.5F}, test::exec());
  for (const float value : {test::infinity, 4.0F}) {
    const auto x = test::filled<float>(2, value);
    norm.forward(lp::view(x, 2, 1));
    norm.keep_statistics();
    CHECK(lp::detail::fetch(test::exec(), norm.running_mean().data()) == (value == 4 ? 2 : 0));
  }
}

TEST_CASE("a forward without a backward leaves no trace, however the layer was registered") {
  for (const int way : {0, 1, 2, 3}) {
    CAPTURE(way);
    batch_norm<lp::fp32> norm("norm", 1, {.momentum = 0.5F});
    test::optimizer<lp::fp32, lp::sgd> opt({.lr = 0});
    if (way == 0) norm.add_to(opt);
    if (way == 1) norm.weight().add_to(opt), norm.bias().add_to(opt, opt.add_group());
    if (way == 2) opt.add("shift", norm.bias().values(), norm.bias().gradient());
    const auto forward = [&](float mean) {
      const test::vector<float> x = {mean - 1, mean + 1};
      return norm.forward(lp::view(x, 2, 1));
    };
    const auto running_mean = [&] { return test::values_of(norm.running_mean())[0]; };
    const auto y = forward(8);
    norm.backward(y), norm.backward(y);
    CHECK(running_mean() == (way == 3 ? 4 : 0));
    opt.step();
    for (int i = 0; i < 20; ++i) forward(100);
    norm.backward(forward(8));
    opt.step();
    CHECK(running_mean() == 6);

    forward(10), forward(12);
    norm.keep_statistics();
    CHECK(running_mean() == 10);
  }
}

TEST_CASE("the norms are right over all of float's range") {
  const auto normalized = [](auto norm, const test::vector<float>& x, lp::index_t columns) {
    return test::values_of(norm.forward(lp::view(x, std::ssize(x) / columns, columns)));
  };
  using layer_norm = nn::layer_norm<lp::fp32, test::executor>;
  for (const float value : {1000.1F, 0.3F, -1e20F, 3e38F}) {
    const auto x = test::filled<float>(768, value);
    CHECK(normalized(layer_norm("norm", 768), x, 768) == std::vector<float>(768));
    CHECK(normalized(batch_norm<lp::fp32>("norm", 1), x, 1) == std::vector<float>(768));
  }
  for (const float size : {1e20F, 3e38F, 1e-25F, 1e-37F}) {
    CAPTURE(size);
    const float eps = size > 1 ? 1e-5F : 0;
    const test::vector<float> x = {size, -size};
    const std::vector<float> expected = {1, -1};
    CHECK(test::largest_difference(normalized(layer_norm("norm", 2, {eps}), x, 2), expected) <
          1e-6);
    CHECK(test::largest_difference(normalized(batch_norm<lp::fp32>("norm", 1, {eps}), x, 1),
                                   expected) < 1e-6);
  }

  // Scaling the input divides its gradient by as much.
  const auto gradient = [](float size) {
    layer_norm norm("norm", 3, {0});
    const test::vector<float> x = {size, 2 * size, -4 * size};
    const test::vector<float> dy = {size, 0, 0};
    norm.forward(lp::view(x, 1, 3));
    return test::values_of(norm.backward(lp::view(dy, 1, 3)));
  };
  CHECK(test::largest_difference(gradient(0x1p80F), gradient(1)) < 1e-6);
}

TEST_CASE("an outlier does not spoil a batch's variance, wherever it lies") {
  constexpr std::size_t size = 100'000;
  for (const std::size_t place : {0U, 64U, 77U}) {
    test::vector<float> x;
    for (std::size_t i = 0; i < size; ++i)
      x.push_back(i == place ? 100 : (i % 2 == 0 ? 0.1F : -0.1F));
    const double mean = std::accumulate(x.begin(), x.end(), 0.0) / size;
    double squares = 0;
    for (const double each : x) squares += (each - mean) * (each - mean);

    batch_norm<lp::fp32> norm("norm", 1, {.momentum = 1});
    norm.forward(lp::view(x, size, 1));
    norm.keep_statistics();
    CHECK(test::values_of(norm.running_variance())[0] / (squares / (size - 1)) ==
          doctest::Approx(1).epsilon(1e-4));
  }
}
