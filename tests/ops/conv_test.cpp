#include "support/products.hpp"

namespace {

struct position_only {
  LOWPREC_HOST_DEVICE float operator()(float /*sum*/, lp::index_t row, lp::index_t column) const {
    return static_cast<float>(1000 * row + column);
  }
};

bool holds_positions(const test::vector<float>& values, lp::index_t columns) {
  lp::index_t i = 0;
  return std::ranges::all_of(values, [&](float value) {
    const lp::index_t number = i++;
    return value == position_only{}(0, number / columns, number % columns);
  });
}

}  // namespace

TEST_CASE("all three convolutions agree with doubles on random geometries") {
  test::try_convs<float, float>(test::exec(), 1, 120);
  test::try_convs<lp::bfloat16, float>(test::exec(), 2, 120);
  test::try_convs<lp::half, lp::half>(test::exec(), 3, 30);
}

TEST_CASE("all three convolutions agree with doubles where they are cut into blocks") {
  test::try_large_convs<float, float>(test::exec(), 4);
  test::try_large_convs<lp::bfloat16, float>(test::exec(), 5);
}

TEST_CASE("all three convolutions agree with doubles in depthwise and small groups") {
  test::try_direct_convs<float, float>(test::exec(), 10, 40);
  test::try_direct_convs<lp::bfloat16, float>(test::exec(), 11, 40);
  test::try_direct_convs<lp::half, lp::half>(test::exec(), 12, 20);
}

TEST_CASE("all three convolutions agree with doubles on many geometries" *
          doctest::test_suite("long")) {
  test::try_convs<float, float>(test::exec(), 6, 3000);
  test::try_convs<lp::bfloat16, float>(test::exec(), 7, 3000);
  test::try_direct_convs<float, float>(test::exec(), 13, 600);
  test::try_direct_convs<lp::bfloat16, float>(test::exec(), 14, 600);
  test::random draw(8);
  test::try_conv<lp::bfloat16, float>(test::exec(), draw, {{9, 26, 26, 32}, {64, 3, 3, 32}, {}});
  test::try_conv<float, float>(test::exec(), draw,
                               {{3, 14, 14, 200}, {140, 3, 3, 200}, {.padding = {1, 1}}});
}

TEST_CASE("a convolution's epilogue sees pixels or filters as rows") {
  const lp::conv2d_options options{.stride = {2, 1}, .padding = {1, 1}, .groups = 2};
  auto x_memory = test::filled<float>(2 * 5 * 4 * 6, 1);
  auto w_memory = test::filled<float>(4 * 3 * 2 * 3, 1);
  auto y_memory = test::filled<float>(2 * 3 * 5 * 4, 1);
  const auto x = lp::view(x_memory, 2, 5, 4, 6);
  const auto w = lp::view(w_memory, 4, 3, 2, 3);
  const auto y = lp::view(y_memory, 2, 3, 5, 4);
  CHECK(lp::conv2d_output_shape(x, w, options) == std::array<lp::index_t, 4>{2, 3, 5, 4});

  lp::conv2d(test::exec(), x, w, y, options, position_only{});
  lp::conv2d_backward_data(test::exec(), y, w, x, options, position_only{});
  lp::conv2d_backward_weights(test::exec(), x, y, w, options, position_only{});
  CHECK(holds_positions(y_memory, 4));
  CHECK(holds_positions(x_memory, 6));
  CHECK(holds_positions(w_memory, 18));

  // From one channel to several, the input's gradient takes another way.
  const auto lone = lp::view(x_memory, 2, 12, 10, 1);
  lp::conv2d_backward_data(test::exec(), y, lp::view(w_memory.data(), 4, 4, 2, 1), lone,
                           {.stride = {4, 2}}, position_only{});
  CHECK(holds_positions(x_memory, 1));
}

TEST_CASE_TEMPLATE("a convolution in small groups adds each channel's own bias", Out, float,
                   lp::bfloat16, lp::half) {
  constexpr int channels = 604;
  test::random draw(9);
  const auto x = test::filled<lp::bfloat16>(4 * 5 * channels, 1);
  const auto w = test::filled<lp::bfloat16>(channels * 3 * 3 * 4, 0.5F);
  const auto bias = draw.values<lp::bfloat16>(channels);
  auto y = test::filled<Out>(4 * 5 * channels, 0);
  for (const int size : {1, 4}) {
    for (const int side : {1, 3}) {
      const auto output = lp::view(y.data(), 1, 5 - side, 6 - side, channels);
      lp::conv2d(test::exec(), lp::view(x, 1, 4, 5, channels),
                 lp::view(w.data(), channels, side, side, size), output,
                 {.groups = channels / size}, lp::bias{lp::view(bias)});
      const float sum = 0.5F * static_cast<float>(side * side * size);
      int number = 0;
      CHECK(std::all_of(y.begin(), y.begin() + output.size(), [&](Out value) {
        return value == Out(sum + bias.begin()[number++ % channels]);
      }));
    }
  }
}

TEST_CASE("a split sum over groups that do not fill their registers keeps its tasks apart") {
  constexpr lp::index_t channels = 240;
  const auto ones = test::filled<float>(64 * 64 * channels, 1);
  auto dw = test::filled<float>(channels * 3 * 3 * 3, 0);
  lp::conv2d_backward_weights(test::exec(), lp::view(ones, 1, 64, 64, channels),
                              lp::view(ones, 1, 64, 64, channels), lp::view(dw, channels, 3, 3, 3),
                              {.padding = {1, 1}, .groups = channels / 3});
  // A tap at the filter's edge misses one row, or one column, of the positions.
  const auto positions = [](int tap) { return tap == 1 ? 64.0F : 63.0F; };
  int number = 0;
  CHECK(std::ranges::all_of(dw, [&](float sum) {
    const int tap = number++ / 3 % 9;
    return sum == positions(tap / 3) * positions(tap % 3);
  }));
}

TEST_CASE("convolutions refuse wrong geometries") {
  auto x_memory = test::filled<float>(64, 1);
  auto w_memory = test::filled<float>(72, 1);
  auto y_memory = test::filled<float>(8, 1);
  const auto x = lp::view(x_memory, 1, 4, 4, 4);
  const auto w = lp::view(w_memory, 2, 3, 3, 4);
  const auto y = lp::view(y_memory, 1, 2, 2, 2);
  const auto exec = test::exec();
  CHECK_REFUSED("y has shape [1, 2, 2, 2] but must have [1, 4, 4, 2]",
                lp::conv2d(exec, x, w, y, {.padding = {1, 1}}));
  CHECK_REFUSED("stride along the width", lp::conv2d(exec, x, w, y, {.stride = {1, 0}}));
  CHECK_REFUSED("padding along the height", lp::conv2d(exec, x, w, y, {.padding = {-1, 0}}));
  CHECK_REFUSED("does not fit", lp::conv2d_backward_data(exec, y, w, x, {.dilation = {2, 2}}));
  CHECK_REFUSED("do not make 2 group", lp::conv2d_backward_weights(exec, x, y, w, {.groups = 2}));
  CHECK_REFUSED("overlaps x", lp::conv2d(exec, x, w, lp::view(x_memory.data(), 1, 2, 2, 2)));
}
