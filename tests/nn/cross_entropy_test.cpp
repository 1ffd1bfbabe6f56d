#include <cmath>
#include <cstdint>
#include <vector>

#include "support/gradients.hpp"

TEST_CASE("cross-entropy agrees with doubles and with finite differences") {
  constexpr lp::index_t classes = 21;
  test::random draw(43);
  auto memory = draw.values<float>(3 * classes, 4);
  const auto logits = lp::view(memory, 3, classes);
  const test::vector<int> labels = {0, 20, 7};
  logits(2, 7) = 5;

  double expected = 0;
  for (lp::index_t row = 0; row < 3; ++row) {
    double sum = 0;
    for (lp::index_t i = 0; i < classes; ++i) sum += std::exp(double{logits(row, i)});
    expected += (std::log(sum) - double{logits(row, labels.begin()[row])}) / 3;
  }
  nn::cross_entropy<lp::fp32, test::executor> loss(test::exec());
  const auto forward = [&] {
    loss.forward(logits, lp::view(labels));
    return lp::view(loss.value_ptr(), 1);
  };
  forward();
  CHECK(loss.value() == doctest::Approx(expected).epsilon(1e-7));
  CHECK(loss.correct() == 1);

  const auto scale = test::filled<float>(1, 2);
  CHECK(test::values_of(loss.backward(scale.data())) == test::values_of(loss.backward(2)));
  test::check_differences(logits, test::values_of(loss.backward(2)), scale, forward);
}

TEST_CASE("cross-entropy copes with half's extremes, masks and ties") {
  test::vector<lp::half> logits;
  for (const float value : {65504.0F, -65504.0F, 0.0F, 2.0F, 2.0F, -test::infinity})
    logits.emplace_back(value);
  const test::vector<std::uint8_t> labels = {1, 1};
  nn::cross_entropy<lp::mixed_fp16, test::executor> loss(test::exec());
  loss.forward(lp::view(logits, 2, 3), lp::view(labels));
  CHECK(loss.value() == doctest::Approx((2 * 65504 + std::log(2)) / 2).epsilon(1e-7));
  CHECK(loss.correct() == 0);
  CHECK(test::values_of(loss.backward(8)) == std::vector<float>{4, -4, 0, 2, -2, 0});

  logits[0] = lp::half(test::infinity);
  loss.forward(lp::view(logits, 2, 3), lp::view(labels));
  CHECK(std::isnan(loss.value()));
  CHECK(std::isnan(test::values_of(loss.backward(1.0F))[1]));
}

TEST_CASE("a label out of range is refused, or on a device makes the loss NaN") {
  const auto logits = test::filled<float>(4, 1);
  const test::vector<int> labels = {1, 2};
  nn::cross_entropy<lp::fp32, test::executor> loss(test::exec());
  if constexpr (lp::detail::backend<test::executor>::is_host_memory) {
    CHECK_REFUSED("row 1 has label 2, but there are 2 classes",
                  loss.forward(lp::view(logits, 2, 2), lp::view(labels)));
  } else {
    loss.forward(lp::view(logits, 2, 2), lp::view(labels));
    CHECK(std::isnan(loss.value()));
    CHECK(std::isnan(test::values_of(loss.backward())[2]));
  }
}
