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
    if (layer.bias().size() > 0) results.push_back(test::values_of(layer.bias().gradient()));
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

TEST_CASE_TEMPLATE("the layers of Llama and GPT-2 agree with PyTorch", P, lp::fp32,
                   lp::mixed_fp16) {
  using Exec = test::executor;
  using T = typename P::activation;
  using test::values_of;
  const auto exec = test::exec();
  check_layer<P>("rms_norm", nn::rms_norm<P, Exec>("norm", 19, {.eps = 0.01F}, exec), {2, 19});
  check_layer<P>("silu", nn::silu<P, Exec>("silu", exec), {29});
  check_layer<P>("gelu_tanh", nn::gelu_tanh<P, Exec>("gelu", exec), {29});
  check_layer<P>("swiglu", nn::swiglu<P, Exec>("swiglu", exec), {2, 38});
  const nn::rotary_table<Exec> angles(nn::rotary_frequencies(6, 100), exec);
  check_layer<P>("rotary_embedding", nn::rotary_embedding<P, Exec>("rope", 2, angles), {6, 18}, 3,
                 2);

  const test::vector<std::uint8_t> padding = {0, 1, 1, 1, 1, 0};
  const nn::key_mask mask = lp::view(padding, 2, 3);
  check_layer<P>("grouped attention",
                 nn::causal_attention<P, Exec>("attention", {.heads = 4, .key_heads = 2}, exec),
                 {6, 24}, 3, nn::phase::training, mask);

  nn::scaled_dot_product_attention<P, Exec> cross(
      "cross", {.heads = 2, .key_heads = 1, .scale = 0.75F}, exec);
  const auto [q, k, v, dy] =
      std::array{ripples<T>(1, 24), ripples<T>(2, 18), ripples<T>(3, 18), ripples<T>(9, 24, 1)};
  const auto y = values_of(
      cross.forward(lp::view(q, 4, 6), lp::view(k, 6, 3), lp::view(v, 6, 3), 2, {.mask = mask}));
  const auto dq = values_of(cross.backward(lp::view(dy, 4, 6)));
  check_results<P>("cross attention",
                   {y, dq, values_of(cross.key_gradient()), values_of(cross.value_gradient())});
}

TEST_CASE_TEMPLATE("ignored and smoothed labels, and a tied head, agree with PyTorch", P, lp::fp32,
                   lp::mixed_fp16) {
  using test::values_of;
  const test::vector<int> labels = {3, 7, 0, 4, 7};
  const auto logits = ripples<typename P::activation>(1, 25);
  nn::cross_entropy<P, test::executor> loss({.ignore_index = 7, .label_smoothing = 0.25F},
                                            test::exec());
  loss.forward(lp::view(logits, 5, 5), lp::view(labels));
  check_results<P>("cross_entropy", {{loss.value()}, values_of(loss.backward(1.0F))});
  CHECK(loss.counted() == 3);

  nn::embedding<P, test::executor> table("table", 5, 3, {.padding_idx = 2}, test::exec());
  nn::linear_cross_entropy<P, test::executor> head(
      "head", table.weight(), {.bias = true, .ignore_index = 7, .label_smoothing = 0.25F});
  set_to_ripples(table.weight(), 1), set_to_ripples(head.bias(), 2);
  const test::vector<int> tokens = {1, 4, 1, 2, 0};
  for (int pass = 0; pass < 2; ++pass) {  // of which the second starts afresh
    head.forward(table.forward(lp::view(tokens)), lp::view(labels));
    table.backward(head.backward(1.0F));
    check_results<P>(
        "tied head",
        {{head.value()}, values_of(table.weight().gradient()), values_of(head.bias().gradient())});
  }
}
