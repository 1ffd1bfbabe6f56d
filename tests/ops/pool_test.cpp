// Pooling of images and of sequences, against its definitions in double.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "support/exact.hpp"

namespace {

// For each element of the output, the elements of the input that lie in its window.
std::vector<std::vector<std::size_t>> pool_windows(const lp::index_t (&x)[4],
                                                   const lp::index_t (&y)[4],
                                                   const lp::pool2d_options& options) {
  const auto& [window, stride, padding] = options;
  std::vector<std::vector<std::size_t>> windows;
  for (lp::index_t i = 0; i < y[0] * y[1] * y[2] * y[3]; ++i) {
    const lp::index_t pixel = i / y[3];
    auto& under = windows.emplace_back();
    for (lp::index_t tap = 0; tap < window.height * window.width; ++tap) {
      const lp::index_t row =
          pixel / y[2] % y[1] * stride.height - padding.height + tap / window.width;
      const lp::index_t column = pixel % y[2] * stride.width - padding.width + tap % window.width;
      if (row < 0 || row >= x[1] || column < 0 || column >= x[2]) continue;
      const lp::index_t image = pixel / y[2] / y[1];
      under.push_back(
          static_cast<std::size_t>(((image * x[1] + row) * x[2] + column) * x[3] + i % y[3]));
    }
  }
  return windows;
}

// Of equal values, the first.
void keep_largest(std::vector<std::vector<std::size_t>>& windows, const std::vector<double>& x) {
  for (auto& under : windows)
    under = {std::ranges::max(under, {}, [&](std::size_t i) { return x[i]; })};
}

void check_pool2d(bool is_max, const lp::index_t (&shape)[4], const lp::pool2d_options& options) {
  using T = lp::bfloat16;
  INFO(is_max, " ", shape[1], " x ", shape[2], " x ", shape[3]);
  const auto exec = test::exec();
  test::random draw(7);
  const auto input = [&](auto& memory) {
    return lp::view(memory, shape[0], shape[1], shape[2], shape[3]);
  };
  const lp::index_t size = shape[0] * shape[1] * shape[2] * shape[3];
  auto dx = test::filled<T>(size, test::nan);
  const auto out = lp::pool2d_output_shape(input(dx), options);
  const auto output = [&](auto& memory) {
    return lp::view(memory, out[0], out[1], out[2], out[3]);
  };
  const auto windows = pool_windows(shape, {out[0], out[1], out[2], out[3]}, options);
  const double share =
      is_max ? 1 : 1 / static_cast<double>(options.window.height * options.window.width);

  // Both forwards come before the backwards.
  struct pass {
    std::vector<std::vector<std::size_t>> sources;
    test::vector<std::uint16_t> winners;
  } passes[2];
  for (pass& each : passes) {
    const auto x = draw.values<T>(size);
    const auto wide = test::in_double(x);
    auto y = test::filled<T>(std::ssize(windows), test::nan);
    each.sources = windows;
    each.winners.resize(windows.size());
    if (is_max) keep_largest(each.sources, wide);
    std::vector<double> exact;
    for (const auto& under : each.sources) {
      double& sum = exact.emplace_back();
      for (const std::size_t i : under) sum += wide[i] * share;
    }
    if (is_max) {
      lp::max_pool2d(exec, input(x), output(y), {}, options);
      CHECK(test::in_double(y) == exact);
      lp::max_pool2d(exec, input(x), output(y), output(each.winners), options);
    } else {
      lp::avg_pool2d(exec, input(x), output(y), options);
    }
    CHECK(test::rounds_from(y.data(), exact));
  }

  for (const bool adds : {false, true}) {
    const pass& own = passes[adds ? 1 : 0];
    const auto dy = draw.values<T>(std::ssize(windows));
    auto exact = adds ? test::in_double(dx) : std::vector<double>(dx.size());
    for (std::size_t j = 0; j < dy.size(); ++j) {
      for (const std::size_t i : own.sources[j]) exact[i] += double{float{dy[j]}} * share;
    }
    if (is_max) {
      lp::max_pool2d_backward(exec, output(own.winners), output(dy), {input(dx), adds}, options);
    } else {
      lp::avg_pool2d_backward(exec, output(dy), {input(dx), adds}, options);
    }
    CHECK(test::rounds_from(dx.data(), exact));
  }
}

// An empty `mask` is left out.
void check_mean_pool(lp::index_t sequences, lp::index_t length, lp::index_t width,
                     const test::vector<std::uint8_t>& mask) {
  INFO(sequences, " x ", length, " x ", width);
  const auto exec = test::exec();
  test::random draw(9);
  auto x = draw.values<lp::bfloat16>(sequences * length * width);
  const auto dy = draw.values<float>(sequences * width);
  const auto columns = static_cast<std::size_t>(width);
  std::vector<double> exact_y(dy.size());
  std::vector<double> exact_dx(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (!mask.empty() && mask[i / columns] == 0) {
      x[i] = lp::bfloat16(test::nan);
      continue;
    }
    const auto sequence = static_cast<lp::index_t>(i) / width / length;
    const lp::index_t padding = mask.empty()
                                    ? 0
                                    : std::count(mask.begin() + sequence * length,
                                                 mask.begin() + (sequence + 1) * length, 0);
    const std::size_t pooled = static_cast<std::size_t>(sequence) * columns + i % columns;
    exact_y[pooled] += double{float{x[i]}} / static_cast<double>(length - padding);
    exact_dx[i] = double{dy[pooled]} / static_cast<double>(length - padding);
  }

  lp::array_view<const std::uint8_t, 2> real;
  if (!mask.empty()) real = lp::view(mask, sequences, length);
  auto y = test::filled<float>(sequences * width, test::nan);
  lp::mean_pool(exec, lp::view(x, sequences, length, width), real, lp::view(y, sequences, width));
  CHECK(test::rounds_from(y.data(), exact_y));

  auto dx = test::filled<lp::bfloat16>(std::ssize(x), test::nan);
  const auto target = lp::view(dx, sequences, length, width);
  lp::mean_pool_backward(exec, lp::view(dy, sequences, width), real, target);
  CHECK(test::rounds_from(dx.data(), exact_dx));
  for (std::size_t i = 0; i < dx.size(); ++i) exact_dx[i] += double{float{dx[i]}};
  lp::mean_pool_backward(exec, lp::view(dy, sequences, width), real, lp::accumulate_into(target));
  CHECK(test::rounds_from(dx.data(), exact_dx));
}

}  // namespace

TEST_CASE("max and average pooling agree with their definitions") {
  for (const bool is_max : {false, true}) {
    check_pool2d(is_max, {2, 5, 4, 19}, {.window = {2, 2}, .stride = {2, 2}});
    check_pool2d(is_max, {2, 5, 7, 3}, {.window = {3, 2}, .stride = {2, 1}, .padding = {1, 1}});
    check_pool2d(is_max, {1, 4, 7, 8}, {.window = {1, 2}, .stride = {2, 3}});
    check_pool2d(is_max, {0, 2, 2, 3}, {.window = {2, 2}, .stride = {1, 1}});
    check_pool2d(is_max, {1, 2, 2, 0}, {.window = {2, 2}, .stride = {1, 1}});
  }
}

TEST_CASE("mean pooling takes the real rows of each sequence, and reads no padding") {
  check_mean_pool(4, 3, 19, {1, 1, 1, 0, 7, 0, 0, 0, 0, 1, 1, 0});
  check_mean_pool(2, 5, 8, {});
  check_mean_pool(2, 2, 300, {1, 0, 1, 1});
  check_mean_pool(2, 0, 3, {});
  check_mean_pool(0, 2, 3, {});
}

TEST_CASE("pooling refuses arrays and windows that do not fit") {
  const auto exec = test::exec();
  auto memory = test::filled<lp::bfloat16>(32, 1);
  const auto at = [&](int first, int side) {
    return lp::view(memory.data() + first, 1, side, side, 1);
  };
  const lp::pool2d_options halving{.window = {2, 2}};
  CHECK_REFUSED("max_pool2d: y has shape [1, 3, 3, 1] but must have [1, 2, 2, 1]",
                lp::max_pool2d(exec, at(0, 4), at(16, 3), {}, halving));
  CHECK_REFUSED("y overlaps x", lp::avg_pool2d(exec, at(0, 4), at(15, 2), halving));
  CHECK_REFUSED("the window along the height must be",
                lp::avg_pool2d(exec, at(0, 4), at(16, 2), {}));
  CHECK_REFUSED("at most 65536", lp::max_pool2d(exec, lp::view(memory.data(), 0, 257, 257, 1),
                                                at(16, 1), {}, {.window = {257, 257}}));
  CHECK_REFUSED("winners has shape [0, 0, 0, 0]",
                lp::max_pool2d_backward(exec, {}, at(16, 2), at(0, 4), halving));
  CHECK_REFUSED("dy has shape", lp::avg_pool2d_backward(exec, at(16, 3), at(0, 4), halving));
  CHECK_NOTHROW(lp::avg_pool2d_backward(exec, at(16, 2), {}, halving));

  const test::vector<std::uint8_t> mask(6, 1);
  auto floats = test::filled<float>(8, 1);
  const auto x = lp::view(memory.data(), 2, 3, 4);
  CHECK_REFUSED("mean_pool: the mask has shape [3, 2] but must have [2, 3]",
                lp::mean_pool(exec, x, lp::view(mask, 3, 2), lp::view(floats, 2, 4)));
  CHECK_REFUSED("dy has shape [4, 2]", lp::mean_pool_backward(exec, lp::view(floats, 4, 2), {}, x));
}
