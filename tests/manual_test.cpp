// The manual's fragments, line for line, each in a setting that runs it.
#include "support/training.hpp"

TEST_CASE("the manual's format of your own") {
  using e3m4 = lp::basic_float<lp::float_format<3, 4>>;
  CHECK(std::numeric_limits<e3m4>::max() == 15.5F);
}

TEST_CASE("the manual's groups and micro-batches") {
  std::vector<float> b = {1};
  std::vector<float> db = {0};
  lp::optimizer<lp::fp32, lp::sgd> opt({.lr = 1, .weight_decay = 9});
  const lp::group_id no_decay = opt.add_group({.weight_decay = 0});
  opt.add("fc.bias", lp::view(b), lp::view(db), no_decay);
  opt.group(no_decay).lr_factor = 0.5F;

  const std::vector<float> parts = {1, 3};
  const auto my_backward = [&](float part, float scale) { db[0] = part * scale; };
  for (const auto& part : parts) {
    my_backward(part, opt.loss_scale());
    opt.accumulate(1 / static_cast<float>(parts.size()));
  }
  opt.step();
  CHECK(b[0] == 0);
}

TEST_CASE("the manual's scaler, alone and shared") {
  lp::scaler<> scaler({.initial = 8, .growth_interval = 1});
  std::vector<lp::half> g(1);
  std::vector<float> g_in_float(1);
  std::vector<float> w(1);
  lp::optimizer<lp::fp32, lp::sgd> their_optimizer({.lr = 1});
  their_optimizer.add("w", lp::view(w), lp::view(g_in_float));
  const auto my_backward = [&](float scale) { g[0] = lp::half(3 * scale); };

  my_backward(scaler.loss_scale());
  scaler.unscale(lp::view(g), lp::view(g_in_float));
  if (scaler.finite()) their_optimizer.step();
  scaler.update();
  CHECK(w[0] == -3);

  lp::optimizer<lp::mixed_fp16, lp::adam> critic({}, scaler);
  lp::optimizer<lp::mixed_fp16, lp::adam> actor({}, scaler);
  critic.step();
  actor.step();
  scaler.update();
  CHECK(scaler.loss_scale() == 32);
}

TEST_CASE("the manual's calibration") {
  const auto inputs = test::filled<lp::bfloat16>(4, 3);
  const std::vector some_batches = {lp::view(inputs, 1, 4)};
  lp::nn::linear<lp::mixed_bf16> layer("fc", 4, 1, {.bias = false});
  layer.weight().fill(0.5F);

  for (const auto& x : some_batches) layer.forward(x, lp::phase::calibration);
  layer.freeze_to_fp8();
  const auto y = layer.forward(some_batches[0]);
  CHECK(y(0, 0) == 6.0F);
}
