#include <algorithm>
#include <bit>
#include <vector>

#include "support/blocks.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

namespace {

// All three products of a layer, which is the convolution `c`, against their definition.
template <class Layer, std::size_t Rank>
void check_mx_layer(test::random& draw, Layer& layer, const test::conv_case& c,
                    const lp::index_t (&shape)[Rank]) {
  auto xs = draw.values<lp::bfloat16>(c.x[0] * c.x[1] * c.x[2] * c.x[3], 3000);
  auto dys = draw.values<lp::bfloat16>(c.x[0] * c.positions(1) * c.positions(2) * c.w[0], 1e-9F);
  for (lp::bfloat16& each : xs) each *= draw.one_in(40) ? 4096 : 1;
  for (lp::bfloat16& each : dys) each *= draw.one_in(40) ? 4096 : 1;
  const auto both_ways = [](const auto& array, lp::index_t columns) {
    const auto in = [&](lp::blocks direction) {
      return test::through_blocks<lp::float8_e4m3fn>(test::values_of(array), columns, direction,
                                                     lp::block_scaling::fitted)
          .values;
    };
    return std::pair{in(lp::blocks::along_rows), in(lp::blocks::down_columns)};
  };
  const auto x = both_ways(lp::view(xs), c.x[3]);
  const auto w = both_ways(layer.weight().values(), c.w[3]);
  const auto dy = both_ways(lp::view(dys), c.w[0]);
  std::vector<test::exact_sum> y(dys.size());
  std::vector<test::exact_sum> dx(xs.size());
  std::vector<test::exact_sum> dw(w.first.size());
  c.for_each_term([&](lp::index_t i, lp::index_t j, lp::index_t out) {
    y.begin()[out].add(x.first.begin()[i], w.first.begin()[j]);
    dx.begin()[i].add(dy.first.begin()[out], w.second.begin()[j]);
    dw.begin()[j].add(dy.second.begin()[out], x.second.begin()[i]);
  });

  const auto output = layer.forward(lp::array_view<lp::bfloat16, Rank>(xs.data(), shape));
  CHECK(test::agrees(y, output));
  std::ranges::fill(xs, lp::bfloat16(test::nan));  // the layer has its own 8-bit copy
  CHECK(test::agrees(
      dx, layer.backward(lp::array_view<lp::bfloat16, Rank>(dys.data(), output.shape()))));
  CHECK(test::agrees(dw, layer.weight().gradient()));
}

template <class Matmul>
struct under : lp::mixed_bf16 {
  using matmul = Matmul;
};

// A linear layer's three products, from its operands as each of them takes them.
struct linear_case {
  static constexpr lp::index_t rows = 35;
  static constexpr lp::index_t inputs = 133;
  static constexpr lp::index_t outputs = 21;
  using floats = std::vector<float>;

  test::random draw{83};
  test::vector<lp::bfloat16> x = draw.values<lp::bfloat16>(rows * inputs, 30);
  test::vector<lp::bfloat16> dy = draw.values<lp::bfloat16>(rows * outputs, 1e-6F);

  void check(auto& layer, const floats& w, const floats (&xs)[2], const floats (&dys)[2]) {
    std::vector<test::exact_sum> y(dy.size());
    std::vector<test::exact_sum> dx(x.size());
    std::vector<test::exact_sum> dw(w.size());
    const test::conv_case product{{rows, 1, 1, inputs}, {outputs, 1, 1, inputs}, {}};
    product.for_each_term([&](lp::index_t i, lp::index_t j, lp::index_t out) {
      y.begin()[out].add(xs[0].begin()[i], w.begin()[j]);
      dx.begin()[i].add(dys[0].begin()[out], w.begin()[j]);
      dw.begin()[j].add(dys[1].begin()[out], xs[1].begin()[i]);
    });
    CHECK(test::agrees(y, layer.forward(lp::view(x, rows, inputs))));
    CHECK(test::agrees(dx, layer.backward(lp::view(dy, rows, outputs))));
    CHECK(test::agrees(dw, layer.weight().gradient()));
  }
};

// Each whole band of 16 rows, by the manual's matrix.
std::vector<float> rotated_rows(const std::vector<float>& values, std::size_t columns) {
  std::vector<float> result = values;
  for (std::size_t i = 0; i < values.size() / columns / 16 * 16 * columns; ++i) {
    const std::size_t row = i / columns % 16;
    double sum = 0;
    for (std::size_t j = 0; j < 16; ++j) {
      const int flips = std::popcount(j & row) + std::popcount(j & j >> 1U);
      sum += (flips % 2 == 0 ? 0.25 : -0.25) * double{values[i - row * columns + j * columns]};
    }
    result[i] = lp::bfloat16(static_cast<float>(sum));
  }
  return result;
}

}  // namespace

TEST_CASE("blockwise fp8 takes weights in squares, and the rest along each sum") {
  linear_case c;
  nn::linear<under<lp::blockwise_fp8>, test::executor> fc(
      "fc", linear_case::inputs, linear_case::outputs, {.bias = false}, test::exec());
  const auto in = [](const auto& array, lp::index_t columns, lp::blocks direction) {
    return test::through_format<lp::fp8_blocks>(test::values_of(array), columns, direction);
  };
  c.check(fc, in(fc.weight().values(), linear_case::inputs, lp::blocks::squares),
          {in(lp::view(c.x), linear_case::inputs, lp::blocks::along_rows),
           in(lp::view(c.x), linear_case::inputs, lp::blocks::down_columns)},
          {in(lp::view(c.dy), linear_case::outputs, lp::blocks::along_rows),
           in(lp::view(c.dy), linear_case::outputs, lp::blocks::down_columns)});
}

TEST_CASE(
    "NVFP4 rotates for the weights' gradient, and draws new noise for gradients in each pass") {
  linear_case c;
  nn::linear<under<lp::nvfp4>, test::executor> fc("fc", linear_case::inputs, linear_case::outputs,
                                                  {.bias = false, .seed = 5}, test::exec());
  using format = lp::nvfp4_blocks;
  const auto x = test::values_of(lp::view(c.x));
  const auto dy = test::values_of(lp::view(c.dy));
  for (const int pass : {1, 2}) {
    const auto by_chance = [&](const std::vector<float>& values, lp::blocks direction,
                               lp::index_t first) {
      return test::through_format<format>(
          values, linear_case::outputs, direction, {}, [&](float value, lp::index_t i) -> float {
            return lp::cast<lp::float4_e2m1fn>(
                value, lp::stochastic{5, lp::detail::stream_of("fc"), pass, first + i});
          });
    };
    c.check(fc,
            test::through_format<format>(test::values_of(fc.weight().values()), linear_case::inputs,
                                         lp::blocks::squares),
            {test::through_format<format>(x, linear_case::inputs, lp::blocks::along_rows),
             test::through_format<format>(rotated_rows(x, linear_case::inputs), linear_case::inputs,
                                          lp::blocks::down_columns)},
            {by_chance(dy, lp::blocks::along_rows, std::ssize(dy)),
             by_chance(rotated_rows(dy, linear_case::outputs), lp::blocks::down_columns, 0)});
  }
}

TEST_CASE("NVFP4 counts the values that it clamps, but not again in a recomputation") {
  using P = under<lp::nvfp4>;
  for (const bool recompute : {false, true}) {
    nn::stack<nn::linear<P, test::executor>, P, test::executor> net({.recompute = recompute},
                                                                    test::exec());
    for (const char* name : {"first", "second"})
      net.emplace_back(name, 16, 16, nn::linear_settings{.bias = false}, test::exec())
          .weight()
          .fill(0);
    // The first row, 6 * 448, makes the tensor's scale 1. The second needs a block scale of 100 /
    // 6, which e4m3 rounds down to 16, so all of that row is clamped.
    auto x = test::filled<lp::bfloat16>(2 * 16, 100);
    std::fill_n(x.begin(), 16, lp::bfloat16(2688));
    const auto dy = test::filled<lp::bfloat16>(2 * 16, 0);
    net.forward(lp::view(x, 2, 16));
    net.backward(lp::view(dy, 2, 16));
    CHECK(net[0].clamped() == 16);
    CHECK(net[1].clamped() == 0);
  }
}

TEST_CASE("an mxfp8 linear layer quantises along the axis that each product sums over") {
  test::random draw(81);
  for (const auto& [rows, inputs, outputs] :
       {std::array{40, 70, 35}, {1, 33, 1}, {66, 1, 3}, {2, 64, 40}}) {
    lp::nn::linear<under<lp::mxfp8>, test::executor> fc("fc", inputs, outputs, {.bias = false},
                                                        test::exec());
    check_mx_layer(draw, fc, {{rows, 1, 1, inputs}, {outputs, 1, 1, inputs}, {}}, {rows, inputs});
  }
}

TEST_CASE("so does an mxfp8 convolution") {
  test::random draw(82);
  std::vector<test::conv_case> cases = {{{2, 6, 6, 40}, {40, 3, 3, 40}, {.padding = {1, 1}}},
                                        {{1, 5, 5, 72}, {6, 2, 2, 24}, {.groups = 3}}};
  while (cases.size() < 16) {
    const test::conv_case c = test::random_conv(draw);
    if (c.w[0] * c.w[3] > 0) cases.push_back(c);
  }
  for (const test::conv_case& c : cases) {
    const auto& [stride, padding, dilation, groups] = c.options;
    lp::nn::conv2d<under<lp::mxfp8>, test::executor> conv(
        "conv", c.x[3], c.w[0], {c.w[1], c.w[2]}, {stride, padding, dilation, groups, false},
        test::exec());
    check_mx_layer(draw, conv, c, c.x);
  }
}

TEST_CASE("under mxfp8 an infinity ends in a skipped step") {
  lp::nn::linear<under<lp::mxfp8>, test::executor> fc("fc", 3, 2, {.bias = false}, test::exec());
  test::optimizer<lp::mixed_bf16, lp::sgd> opt({.lr = 0}, {}, test::exec());
  fc.add_to(opt);
  for (const float input : {1.0F, test::infinity}) {
    const auto x = test::filled<lp::bfloat16>(3, input);
    const auto dy = test::filled<lp::bfloat16>(2, 1);
    fc.forward(lp::view(x, 1, 3));
    fc.backward(lp::view(dy, 1, 2));
    CHECK(opt.step().applied() == (input == 1));
  }
}
