#include <cmath>
#include <string_view>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

namespace {

struct statically_scaled : lp::mixed_fp16 {
  using scaler = lp::static_scaler;
};

// A user's scaler: each overflow divides the scale by one more than the last did.
struct impatient_scaler {
  struct state {
    float scale;
    float divisor;
  };
  static state start(const lp::scaler_settings& settings) { return {settings.initial, 1}; }
  LOWPREC_HOST_DEVICE static void update(state& now, const lp::scaler_settings& /*settings*/,
                                         lp::gradient_range gradients) {
    if (!gradients.finite) now.scale /= ++now.divisor;
  }
  LOWPREC_HOST_DEVICE static bool is_at_floor(const state& /*now*/,
                                              const lp::scaler_settings& /*settings*/) {
    return false;
  }
};

struct impatient_fp16 : lp::mixed_fp16 {
  using scaler = impatient_scaler;
};

using shared_scaler = lp::scaler<lp::dynamic_scaler, test::executor>;

// The scale after each step of a pattern, in which 'x' is an overflow.
template <class P = lp::mixed_fp16>
std::vector<float> scales_after(std::string_view pattern, const lp::scaler_settings& settings) {
  test::one_tensor<P, lp::sgd> run(3, 1, {}, settings);
  std::vector<float> scales;
  for (const char step : pattern) {
    const float before = run.opt.loss_scale();
    CHECK(run.step(step == 'x' ? test::infinity : 1).loss_scale() == before);
    scales.push_back(run.opt.loss_scale());
  }
  return scales;
}

}  // namespace

TEST_CASE("a dynamic scale backs off at an overflow and grows after a clean run") {
  CHECK(scales_after("..x...xx.", {.initial = 8, .growth_interval = 3}) ==
        std::vector<float>{8, 8, 4, 4, 4, 8, 4, 2, 2});
  CHECK(scales_after(".x", {.initial = 8, .growth = 4, .backoff = 0.125F, .growth_interval = 1}) ==
        std::vector<float>{32, 4});
}

TEST_CASE("hysteresis forgives the first overflows since the scale grew") {
  CHECK(scales_after("x.xx..x", {.initial = 8, .growth_interval = 2, .hysteresis = 2}) ==
        std::vector<float>{8, 8, 4, 2, 2, 4, 4});
}

TEST_CASE("growth that falls due at the largest scale leaves it") {
  CHECK(scales_after("..", {.initial = 0x1p127F, .growth_interval = 1}) ==
        std::vector{0x1p127F, 0x1p127F});
  CHECK(scales_after("..", {.initial = 8, .growth_interval = 1, .max = 16}) ==
        std::vector<float>{16, 16});
}

TEST_CASE("200 steps of NaN leave the weights, end at the floor and are reported as stuck") {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(3, 1, {});
  for (int step = 0; step < 200; ++step) CHECK(run.step(test::nan).stuck() == (step >= 16));
  CHECK(run.mean_weight() == 1);
  CHECK(run.opt.loss_scale() == 1);
  CHECK(run.opt.steps() == 0);
  CHECK(run.opt.skipped_steps() == 200);
  CHECK_FALSE(run.step(1).stuck());
  CHECK_FALSE(run.step(test::nan).stuck());
}

TEST_CASE("fixed scalers ignore the settings that they do not use") {
  CHECK(scales_after<statically_scaled>("x.", {.initial = 0.5F, .growth_interval = 0}) ==
        std::vector{0.5F, 0.5F});
  CHECK(scales_after<lp::mixed_bf16>("x.", {.initial = 0, .growth_interval = 1}) ==
        std::vector<float>{1, 1});
}

TEST_CASE("wrong scaler settings are refused") {
  CHECK_REFUSED("initial must be finite and from min to max, not 0",
                scales_after("", {.initial = 0}));
  CHECK_REFUSED("growth must", scales_after("", {.growth = 0.5F}));
  CHECK_REFUSED("backoff", scales_after("", {.backoff = 1}));
  CHECK_REFUSED("growth_interval", scales_after("", {.growth_interval = 0}));
  CHECK_REFUSED("hysteresis", scales_after("", {.hysteresis = -1}));
  CHECK_REFUSED("min", scales_after("", {.min = 0}));
  CHECK_REFUSED("initial", scales_after<statically_scaled>("", {.initial = test::nan}));
}

TEST_CASE("logmax finds the scale in one step, and then seldom overflows") {
  test::one_tensor<test::logmax_fp16, lp::sgd> run(3, 1, {});
  run.step(0x1p-30F * run.opt.loss_scale());
  CHECK(run.opt.loss_scale() == 0x1p45F);

  test::random draw(33);
  for (int step = 0; step < 300; ++step) {
    const float exponent = -30 + 2 * (draw.real() + draw.real() + draw.real());
    run.step(std::exp2(exponent) * run.opt.loss_scale());
  }
  CHECK(run.opt.skipped_steps() <= 2);
  // The exponents have a deviation of 2, so about 7 binades stay free.
  CHECK((run.opt.loss_scale() >= 0x1p37F && run.opt.loss_scale() <= 0x1p39F));
}

TEST_CASE("logmax stays finite when all gradients are zero") {
  test::one_tensor<test::logmax_fp16, lp::sgd> run(3, 1, {}, {.initial = 8});
  for (int step = 0; step < 3; ++step) run.step(0);
  CHECK(run.opt.loss_scale() == 8);
  run.step(8);
  CHECK(run.opt.loss_scale() == 0x1p15F);
}

TEST_CASE("logmax stays under an overflow that the gradients did not foretell, and within bounds") {
  test::one_tensor<test::logmax_fp16, lp::sgd> run(3, 1, {}, {.growth_interval = 50});
  for (int step = 0; step < 100; ++step) {
    const float scale = run.opt.loss_scale();
    run.step(scale > 0x1p20F ? test::nan : 0x1p-10F * scale);
  }
  CHECK(run.opt.skipped_steps() == 6);
  CHECK(scales_after<test::logmax_fp16>(".xxx", {.initial = 8, .min = 4, .max = 16}) ==
        std::vector<float>{16, 8, 4, 4});
}

TEST_CASE_TEMPLATE("any scaler goes on from a checkpoint", P, test::logmax_fp16, impatient_fp16) {
  const test::temporary_file file;
  test::one_tensor<P, lp::sgd> saved(1, 1, {}, {.initial = 120});
  for (const float gradient : {test::nan, 300.0F, 7.0F}) saved.step(gradient);
  lp::save(file.path(), saved.opt);
  test::one_tensor<P, lp::sgd> loaded(1, 1, {}, {.initial = 4});
  CHECK(lp::load(file.path(), loaded.opt).is_exact());
  for (const float gradient : {60000.0F, 60000.0F, test::nan, 1.0F}) {
    CHECK(loaded.step(gradient).loss_scale() == saved.step(gradient).loss_scale());
  }
}

TEST_CASE("a user's scaler runs in the step") {
  CHECK(scales_after<impatient_fp16>("x.xx", {.initial = 120}) ==
        std::vector<float>{60, 60, 20, 5});
}

TEST_CASE("a scaler alone unscales for somebody else's optimizer") {
  shared_scaler scaler({.initial = 8, .growth_interval = 2}, test::exec());
  auto g = test::filled<lp::half>(8200, 4);
  auto unscaled = test::filled<float>(8200, 0);
  scaler.unscale(lp::view(g), lp::view(unscaled));
  CHECK(test::same_numbers(unscaled, test::filled<float>(8200, 0.5F)));
  CHECK(scaler.finite());
  scaler.update();
  scaler.update();  // has seen nothing, so it is no clean step
  CHECK(scaler.loss_scale() == 8);

  g[8199] = lp::half(test::nan);
  scaler.inspect(lp::view(g));
  scaler.inspect(lp::view(g.data(), 5));
  CHECK_FALSE(scaler.finite());
  CHECK(scaler.loss_scale() == 8);
  scaler.update();
  CHECK((scaler.finite() && scaler.loss_scale() == 4));
  CHECK_REFUSED("the target has shape", scaler.unscale(lp::view(g), lp::view(unscaled.data(), 3)));
}

TEST_CASE("a borrowed scaler hears of each optimizer's step, and changes only in update") {
  shared_scaler scaler({.initial = 8, .growth_interval = 1}, test::exec());
  auto w = test::filled<lp::half>(2, 0);
  auto g = test::filled<lp::half>(2, 8);
  test::optimizer<lp::mixed_fp16, lp::sgd> critic({.lr = 1}, scaler);
  test::optimizer<lp::mixed_fp16, lp::sgd> actor({.lr = 1}, scaler);
  critic.add("critic", lp::view(w.data(), 1), lp::view(g.data(), 1));
  actor.add("actor", lp::view(&w[1], 1), lp::view(&g[1], 1));

  g[0] = lp::half(test::infinity);
  CHECK_FALSE(critic.step().applied());
  CHECK(actor.step().applied());
  CHECK((w[0] == 0.0F && w[1] == -1.0F && actor.loss_scale() == 8));
  scaler.update();
  CHECK((critic.loss_scale() == 4 && actor.loss_scale() == 4));
  actor.step();
  scaler.update();
  CHECK((w[1] == -3.0F && critic.loss_scale() == 8));
}

TEST_CASE("a joint step has one norm and one verdict") {
  test::one_tensor<lp::fp32, lp::sgd> a(1, 0, {.lr = 1});
  test::one_tensor<lp::mixed_fp16, lp::sgd> b(1, 0, {.lr = 10}, {.initial = 16});
  test::one_tensor<lp::mixed_fp16, lp::adamw> c(1, 0, {}, {.initial = 16});
  auto w = test::filled<lp::half>(1, 0);
  auto g = test::filled<lp::half>(1, 0);
  b.opt.add("other", lp::view(w), lp::view(g));
  a.g[0] = 3;
  b.g[0] = lp::half(4 * 16);
  CHECK(lp::step({.clip_norm = 1}, a.opt, b.opt, c.opt).grad_norm() == 5);
  CHECK(a.w[0] == doctest::Approx(-0.6));
  CHECK(b.w[0] == -8.0F);

  g[0] = lp::half(test::nan);
  CHECK(lp::step({}, a.opt, b.opt, c.opt).culprit() == "other");
  CHECK_FALSE(lp::step({}, a.opt, b.opt, c.opt).stuck());
  CHECK((a.opt.steps() == 1 && a.w[0] == doctest::Approx(-0.6) && b.w[0] == -8.0F));
  CHECK((b.opt.loss_scale() == 4 && c.opt.loss_scale() == 4));

  CHECK_REFUSED("passed twice", lp::step({}, a.opt, a.opt));
  b.opt.rule().lr = -1;
  CHECK_REFUSED("sgd: lr", lp::step({}, a.opt, b.opt));
  CHECK(a.opt.skipped_steps() == 2);
}

TEST_CASE("in a joint step, a scaler sees the others' gradients under its own scale") {
  const auto scale_beside = [](float other_scale) {
    test::one_tensor<test::logmax_fp16, lp::sgd> own(1, 0, {}, {.initial = 4});
    test::one_tensor<lp::mixed_fp16, lp::sgd> other(1, 0, {}, {.initial = other_scale});
    own.g[0] = lp::half(4);
    other.g[0] = lp::half(2 * other_scale);
    lp::step({}, own.opt, other.opt);
    return own.opt.loss_scale();
  };
  CHECK(scale_beside(4) > 4);
  CHECK(scale_beside(1024) == scale_beside(4));
}
