// Finite differences, for arrays in the executor's memory.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "support/products.hpp"
#include "support/training.hpp"

namespace nn = lp::nn;

namespace test {

template <class T, std::size_t Rank>
std::vector<float> values_of(const lp::array_view<T, Rank>& array) {
  vector<float> values(static_cast<std::size_t>(array.size()));
  lp::convert(exec(), lp::reshaped(array, array.size()), lp::view(values));
  return {values.begin(), values.end()};
}

template <class T>
void set_element(T* element, float value) {
  const auto source = filled<float>(1, value);
  lp::convert(exec(), lp::view(source), lp::view(element, 1));
}

// Compares `gradient` with central differences of sum(forward() * dy) in each element of `moved`.
template <std::size_t Rank, class Forward>
void check_differences(const lp::array_view<float, Rank>& moved, const std::vector<float>& gradient,
                       const vector<float>& dy, const Forward& forward) {
  constexpr float h = 0x1p-8F;
  const auto loss_at = [&](std::size_t i, float value) {
    set_element(moved.data() + i, value);
    const auto y = values_of(forward());
    return std::inner_product(y.begin(), y.end(), dy.begin(), 0.0, std::plus{},
                              [](double a, double b) { return a * b; });
  };
  const auto start = values_of(moved);
  double worst = 0;
  for (std::size_t i = 0; i < start.size(); ++i) {
    const double slope = (loss_at(i, start[i] + h) - loss_at(i, start[i] - h)) / (2 * double{h});
    set_element(moved.data() + i, start[i]);
    worst = std::max(worst, std::abs(slope - double{gradient.at(i)}));
  }
  CHECK(worst < 5e-4);
}

// Values that are further from each other, and from zero, than a difference's step.
inline vector<float> distinct_values(random& draw, index_t count) {
  vector<float> values;
  for (index_t i = 0; i < count; ++i) {
    values.insert(values.begin() + draw.between(0, i),
                  static_cast<float>(2 * i - (count | 1)) / 128);
  }
  return values;
}

template <class Layer, std::size_t Rank, class... More>
void check_gradients(Layer layer, const index_t (&shape)[Rank], float spread = 1,
                     const More&... more) {
  random draw(41);
  auto x_memory =
      distinct_values(draw, std::reduce(shape, shape + Rank, index_t{1}, std::multiplies{}));
  for (float& each : x_memory) each *= spread;
  const lp::array_view<float, Rank> x(x_memory.data(), shape);
  const auto forward = [&] { return layer.forward(x, more...); };
  const auto y = forward();
  const auto dy_memory = draw.values<float>(y.size());
  const lp::array_view<const float, Rank> dy(dy_memory.data(), y.shape());

  const auto dx = values_of(layer.backward(dy));
  check_differences(x, dx, dy_memory, forward);
  if constexpr (requires { layer.weight(); }) {
    check_differences(layer.weight().values(), values_of(layer.weight().gradient()), dy_memory,
                      forward);
    check_differences(layer.bias().values(), values_of(layer.bias().gradient()), dy_memory,
                      forward);
  }

  forward();
  // A compiler may fuse the addition with the product before it.
  const float slack = spread == 1 ? 0 : 3e-7F;
  auto sum = filled<float>(x.size(), 1);
  layer.backward(dy, lp::array_view<float, Rank>(sum.data(), shape), {.input = nn::write::add});
  CHECK(std::ranges::equal(sum, dx, [slack](float added, float alone) {
    return std::abs(added - (alone + 1)) <= slack;
  }));
  forward();
  CHECK(layer.backward(dy, {.input = nn::write::skip}).size() == 0);
}

// For a layer's bfloat16 result.
template <std::size_t Rank, class T>
bool agrees(const std::vector<exact_sum>& sums, const lp::array_view<T, Rank>& result) {
  const std::vector<float> values = values_of(result);
  const std::vector<lp::bfloat16> on_host(values.begin(), values.end());
  return count_wrong(sums, lp::view(on_host)) == 0;
}

}  // namespace test
