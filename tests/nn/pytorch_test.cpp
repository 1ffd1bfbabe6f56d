// The same passes as record_pytorch.py's `layers`.
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "support/gradients.hpp"
#include "support/pytorch.hpp"

namespace {

template <class T>
test::vector<T> ripples(std::size_t number, lp::index_t count, float size = 2) {
  test::vector<T> values;
  while (std::ssize(values) < count)
    values.emplace_back(size * test::ripple(number, values.size()));
  return values;
}

template <class Parameter>
void set_to_ripples(Parameter& parameter, std::size_t number) {
  const auto flat = lp::reshaped(parameter.values(), parameter.values().size());
  const auto values = ripples<typename decltype(flat)::value_type>(number, flat.size());
  lp::convert(test::exec(), lp::view(values), flat);
}

// The ripples are exact in 16 bits, so only the results are rounded.
template <class P>
void check_results(const char* run, const std::vector<std::vector<float>>& ours) {
  const double tolerance = sizeof(typename P::activation) == 4 ? 1e-6 : 2e-3;
  const auto theirs = test::pytorch_run(run).get<std::vector<std::vector<float>>>();
  REQUIRE(ours.size() == theirs.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const double size = test::largest_difference(theirs[i], std::vector<float>(theirs[i].size()));
    CHECK_MESSAGE(test::largest_difference(ours[i], theirs[i]) <= tolerance * size, run,
                  ", result ", i);
  }
}

template <class P, class Layer, std::size_t Rank, class... More>
void check_layer(const char* run, Layer&& layer, const lp::index_t (&shape)[Rank],
                 const More&... more) {
  using array = lp::array_view<const typename P::activation, Rank>;
  constexpr bool has_weights = requires { layer.weight(); };
  if constexpr (has_weights) set_to_ripples(layer.weight(), 2), set_to_ripples(layer.bias(), 3);
  const auto x = ripples<typename P::activation>(
      1, std::reduce(shape, shape + Rank, lp::index_t{1}, std::multiplies{}));
  const array y = layer.forward(array(x.data(), shape), more...);
  const auto dy = ripples<typename P::activation>(9, y.size(), 1);
  std::vector results{test::values_of(y),
                      test::values_of(layer.backward(array(dy.data(), y.shape())))};
  if constexpr (has_weights) {
    results.push_back(test::values_of(layer.weight().gradient()));
    results.push_back(test::values_of(layer.bias().gradient()));
  }
  check_results<P>(run, results);
}

}  // namespace

TEST_CASE_TEMPLATE("layers agree with PyTorch, forwards and backwards", P, lp::fp32,
                   lp::mixed_fp16) {
  const auto exec = test::exec();
  check_layer<P>("gelu", nn::gelu<P, test::executor>("gelu", exec), {29});
  check_layer<P>("softmax", nn::softmax<P, test::executor>("softmax", exec), {2, 19});
  check_layer<P>("layer_norm", nn::layer_norm<P, test::executor>("norm", 19, {}, exec), {2, 19});
  check_layer<P>("attention", nn::causal_attention<P, test::executor>("attention", 2, exec),
                 {10, 18}, 5);
  check_layer<P>("avg_pool2d",
                 nn::avg_pool2d<P, test::executor>("pool", {3, 2}, {{2, 1}, {1, 1}}, exec),
                 {1, 4, 3, 2});
  nn::batch_norm<P, test::executor> norm("norm", 3, {}, exec);
  check_layer<P>("batch_norm", norm, {7, 3});
  norm.keep_statistics();
  check_layer<P>("batch_norm, evaluating", norm, {7, 3}, lp::phase::evaluation);
}

TEST_CASE_TEMPLATE("an embedding, a residual and the squared error agree with PyTorch", P, lp::fp32,
                   lp::mixed_fp16) {
  using test::values_of;
  const auto x = ripples<typename P::activation>(1, 12);
  const auto dy = ripples<typename P::activation>(9, 15, 1);

  nn::embedding<P, test::executor> table("table", 4, 3, {}, test::exec());
  set_to_ripples(table.weight(), 1);
  const test::vector<int> indices = {3, 0, 3, 1, 3};
  const auto rows = values_of(table.forward(lp::view(indices)));
  table.backward(lp::view(dy, 5, 3));
  check_results<P>("embedding", {rows, values_of(table.weight().gradient())});

  nn::residual<P, test::executor> join("join", test::exec());
  nn::gelu<P, test::executor> branch("gelu", test::exec());
  const auto sum =
      values_of(join.forward(lp::view(x.data(), 11), branch.forward(lp::view(x.data(), 11))));
  const auto d_sum = lp::view(dy.data(), 11);
  check_results<P>("residual", {sum, values_of(join.backward(d_sum, branch.backward(d_sum)))});

  nn::mean_squared_error<P, test::executor> loss(test::exec());
  const auto targets = ripples<float>(5, 12, 1);
  loss.forward(lp::view(x, 3, 4), lp::view(targets, 3, 4));
  check_results<P>("mean_squared_error", {{loss.value()}, values_of(loss.backward(1.0F))});
}
