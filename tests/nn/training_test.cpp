#include "support/gradients.hpp"
#include "support/small_net.hpp"

// nvcc takes a quarter of a minute for each, so its builds deal them out to three files.
#define RARER_POLICIES lp::fast_bf16, test::autocast_bf16
#if defined(TEST_ONE_POLICY)
#define POLICIES lp::mixed_fp8
#elif defined(TEST_PRESETS)
#define POLICIES PRESETS
#elif defined(TEST_RARER_POLICIES)
#define POLICIES RARER_POLICIES
#else
#define POLICIES PRESETS, lp::mixed_fp8, RARER_POLICIES
#endif

TEST_CASE_TEMPLATE("a convolutional net learns", P, POLICIES) {
  test::small_net<P> net(8, test::exec());
  net.step();
  CHECK(net.loss() > 0.5F);
  while (net.optimizer().steps() < 25) net.step();
  CHECK(net.loss() < 0.05F);
  // The scale starts too high for half, and the other presets ignore it.
  CHECK((net.optimizer().skipped_steps() > 0) == std::is_same_v<P, lp::mixed_fp16>);
}

namespace {

// Tells which of two kinds of letter a text of 16 has, first as a sequence and then as an image.
template <class P>
struct every_layer {
  using on = test::executor;
  static constexpr lp::index_t batch = 4;
  static constexpr lp::index_t length = 16;
  static constexpr lp::index_t width = 8;

  nn::embedding<P, on> embedding{"embedding", 4, width};
  nn::layer_norm<P, on> layer_norm{"layer_norm", width};
  nn::linear<P, on> qkv{"qkv", width, 3 * width};
  nn::causal_attention<P, on> attention{"attention", 2};
  nn::gelu<P, on> gelu;
  nn::residual<P, on> residual;
  nn::conv2d<P, on> conv{"conv", width, width, {3, 3}, {.padding = {1, 1}}};
  nn::batch_norm<P, on> batch_norm{"batch_norm", width};
  nn::relu<P, on> relu;
  nn::max_pool2d<P, on> max_pool{"max_pool", {2, 2}};
  nn::avg_pool2d<P, on> avg_pool{"avg_pool", {2, 2}};
  nn::dropout<P, on> dropout{"dropout", 0.05F};
  nn::linear<P, on> head{"head", width, 2};
  nn::softmax<P, on> softmax;
  nn::mean_squared_error<P, on> loss;
  test::vector<int> letters;
  test::vector<float> targets = {1, 0, 0, 1, 1, 0, 0, 1};

  every_layer() {
    test::random draw(52);
    for (lp::index_t i = 0; i < batch * length; ++i)
      letters.push_back(static_cast<int>(i / length % 2 * 2 + draw.between(0, 1)));
  }

  void for_each_weighted(const auto& f) {
    f(embedding), f(layer_norm), f(qkv), f(conv), f(batch_norm), f(head);
  }

  float forward(lp::phase now) {
    const auto x = embedding.forward(lp::view(letters));
    const auto branch =
        gelu.forward(attention.forward(qkv.forward(layer_norm.forward(x), now), length));
    const auto image = lp::reshaped(residual.forward(x, branch), batch, 4, 4, width);
    const auto maps = relu.forward(batch_norm.forward(conv.forward(image, now), now));
    const auto features = lp::reshaped(avg_pool.forward(max_pool.forward(maps)), batch, width);
    loss.forward(softmax.forward(head.forward(dropout.forward(features, now), now)),
                 lp::view(targets, batch, 2));
    return loss.value();
  }

  void backward(const float* scale) {
    const auto d_features = dropout.backward(head.backward(softmax.backward(loss.backward(scale))));
    const auto d_maps =
        max_pool.backward(avg_pool.backward(lp::reshaped(d_features, batch, 1, 1, width)));
    const auto d_sum = lp::reshaped(conv.backward(batch_norm.backward(relu.backward(d_maps))),
                                    batch * length, width);
    embedding.backward(residual.backward(
        d_sum, layer_norm.backward(qkv.backward(attention.backward(gelu.backward(d_sum))))));
  }
};

}  // namespace

TEST_CASE_TEMPLATE("a net of every layer learns, in all of its weights", P, POLICIES) {
  every_layer<P> net;
  test::optimizer<P, lp::adamw> opt({.lr = 0.03F, .weight_decay = 0}, {.initial = 256});
  std::vector<std::vector<float>> initial;
  net.for_each_weighted([&](auto& layer) {
    layer.add_to(opt);
    initial.push_back(opt.get_weights(layer.weight().name()));
  });
  CHECK(net.forward(lp::phase::evaluation) > 0.15F);
  for (int step = 0; step < 20; ++step) {
    net.forward(lp::phase::training);
    net.backward(opt.loss_scale_ptr());
    CHECK(opt.step().applied());
  }
  CHECK(net.forward(lp::phase::evaluation) < 0.02F);
  auto before = initial.begin();
  net.for_each_weighted([&](auto& layer) {
    CHECK(test::largest_difference(opt.get_weights(layer.weight().name()), *before++) > 0.03);
  });
}

#if !defined(TEST_ONE_POLICY) && !defined(TEST_PRESETS)
TEST_CASE("the gradient through every layer agrees with finite differences") {
  every_layer<lp::fp32> net;
  const auto one = test::filled<float>(1, 1);
  net.forward(lp::phase::evaluation);
  net.backward(one.data());
  const auto gradient = test::values_of(net.embedding.weight().gradient());
  const auto weights = net.embedding.weight().values();
  const auto start = test::values_of(weights);
  const auto largest =
      static_cast<std::size_t>(std::ranges::max_element(gradient) - gradient.begin());
  const auto loss_at = [&](float shift) {
    test::set_element(weights.data() + largest, start[largest] + shift);
    return net.forward(lp::phase::evaluation);
  };
  constexpr float h = 0x1p-7F;
  CHECK((loss_at(h) - loss_at(-h)) / (2 * h) / gradient[largest] ==
        doctest::Approx(1).epsilon(0.01));
}
#endif
