#include <cfloat>
#include <cmath>
#include <vector>

#include "support/training.hpp"

namespace {

// The algorithms of torch.optim's manual, in doubles.
struct textbook_weight {
  double w;
  double m = 0;
  double v = 0;

  void step(const lp::sgd& rule, double g, int /*t*/) {
    const double momentum = rule.momentum;
    g += double{rule.weight_decay} * w;
    m = momentum * m + g;
    w -= double{rule.lr} * (rule.nesterov ? g + momentum * m : m);
  }

  void step(const lp::adam& rule, double g, int t) {
    const double beta1 = rule.beta1;
    const double beta2 = rule.beta2;
    g += double{rule.weight_decay} * w;
    m = beta1 * m + (1 - beta1) * g;
    v = beta2 * v + (1 - beta2) * g * g;
    w -= double{rule.lr} * m / (1 - std::pow(beta1, t)) /
         (std::sqrt(v / (1 - std::pow(beta2, t))) + double{rule.eps});
  }

  void step(const lp::adamw& rule, double g, int t) {
    w *= 1 - double{rule.lr} * double{rule.weight_decay};
    step(lp::adam{rule.lr, rule.beta1, rule.beta2, rule.eps, 0}, g, t);
  }
};

template <class P, class Rule>
void check_against_textbook(const Rule& rule) {
  constexpr lp::index_t size = 8300;  // more than one chunk, with a ragged end
  test::random draw(31);
  test::one_tensor<P, Rule> run(size, 0, rule, {.initial = 256});
  const auto start = draw.values<float>(size);
  run.opt.set_weights("w", lp::view(start));
  std::vector<textbook_weight> expected;
  for (const float w : start) expected.push_back({w});

  for (int t = 1; t <= 12; ++t) {
    run.opt.rule().lr = rule.lr / static_cast<float>(t);
    const float scale = run.opt.loss_scale();
    for (std::size_t i = 0; i < expected.size(); ++i) {
      run.g[i] = typename P::gradient((2 + draw.real()) * (draw.one_in(2) ? scale : -scale));
      expected[i].step(run.opt.rule(), double{run.g[i] / scale}, t);
    }
    REQUIRE(run.opt.step().applied());
  }

  const auto masters = run.opt.get_weights("w");
  double worst = 0;
  test::vector<typename P::weight> narrowed;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    worst = std::max(worst, std::abs(double{masters[i]} - expected[i].w));
    narrowed.emplace_back(masters[i]);
  }
  CHECK(worst < 1e-6);
  CHECK(test::same_numbers(run.w, narrowed));
}

// A user's rule, with no moments and none of the optional members.
struct sign_descent {
  float lr;
  static constexpr int moments = 0;

  template <class Lane>
  LOWPREC_LANEWISE Lane apply(const Lane& /*weight*/, const Lane& gradient,
                              Lane (&/*moments*/)[1]) const {
    return lp::lane::select(gradient < 0.0F, Lane(lr), -lr);
  }
};

}  // namespace

TEST_CASE("sgd follows the textbook") {
  check_against_textbook<lp::fp32>(lp::sgd{.lr = 0.1F});
  check_against_textbook<lp::mixed_fp16>(
      lp::sgd{.lr = 0.02F, .momentum = 0.9F, .weight_decay = 0.1F});
  check_against_textbook<lp::mixed_bf16>(lp::sgd{.lr = 0.02F, .momentum = 0.8F, .nesterov = true});
}

TEST_CASE("adam and adamw follow the textbook") {
  check_against_textbook<lp::fp32>(lp::adam{.lr = 0.1F, .weight_decay = 0.3F});
  check_against_textbook<lp::mixed_fp16>(
      lp::adamw{.lr = 0.1F, .beta1 = 0.7F, .beta2 = 0.9F, .eps = 0.1F});
  check_against_textbook<lp::mixed_bf16>(lp::adamw{.lr = 0.1F, .weight_decay = 0.3F});
}

TEST_CASE("a user's rule runs under a policy") {
  static_assert(lp::update_rule<sign_descent> && lp::update_rule<lp::adamw> &&
                lp::update_rule<lp::adafactor> && !lp::update_rule<lp::step_options>);
  test::one_tensor<test::block8_bf16, sign_descent> lean(9, 1, {.lr = 0.25F});
  lean.step(7);
  CHECK(lean.mean_weight() == 0.75);
  test::one_tensor<lp::mixed_bf16, sign_descent> run(9, 1, {.lr = 0.25F});
  run.step(-7);
  CHECK(run.mean_weight() == 1.25);
}

TEST_CASE("sgd keeps a moment from the step that first has momentum") {
  test::one_tensor<lp::fp32, lp::sgd> run(1024, 0, {.lr = 1});
  run.step(1);
  const std::size_t before = run.opt.bytes();
  run.opt.rule().momentum = 0.5F;
  run.step(1);
  run.step(1);
  CHECK(run.opt.bytes() - before == 4096);
  CHECK(run.mean_weight() == -3.5);
}

TEST_CASE("a zero gradient changes nothing, though eps is too small for half") {
  for (const float eps : {1e-8F, 0.0F}) {
    test::one_tensor<lp::mixed_fp16, lp::adamw> run(5, 0.5F, {.eps = eps, .weight_decay = 0});
    CHECK(run.step(0).applied());
    CHECK(run.mean_weight() == 0.5);
  }
}

TEST_CASE_TEMPLATE("finite gradients never make a weight or a moment non-finite", P, PRESETS,
                   LEAN_POLICIES) {
  const float largest = std::numeric_limits<typename P::gradient>::max();
  const auto stays_finite = [&]<class Rule>(const Rule& rule) {
    test::one_tensor<P, Rule> run(19, 1, rule, {.initial = 1e-30F, .min = 1e-30F});
    bool finite = true;
    for (const float gradient : {largest, largest, -largest, 0.0F, largest, 1.0F}) {
      const auto report = run.step(gradient);
      finite = finite && report.applied() && std::isfinite(report.grad_norm()) &&
               std::isfinite(run.mean_weight()) && std::isfinite(run.opt.get_weights("w")[18]);
    }
    return finite;
  };
  CHECK(stays_finite(lp::sgd{.lr = 1e30F, .momentum = 0.9F, .weight_decay = 1e30F}));
  CHECK(stays_finite(lp::adamw{.lr = FLT_MAX, .beta2 = 0, .eps = 0, .weight_decay = 10}));

  test::one_tensor<P, lp::adamw> run(19, 1, {.lr = 0.25F, .weight_decay = 0}, {.initial = 1});
  run.step(largest);
  CHECK(run.mean_weight() == doctest::Approx(0.75).epsilon(0.002));
}

TEST_CASE("wrong settings are refused, at the start or at the step") {
  using with_adamw = test::optimizer<lp::fp32, lp::adamw>;
  using with_sgd = test::optimizer<lp::fp32, lp::sgd>;
  CHECK_REFUSED("adamw: lr must be finite and at least 0, not -1", with_adamw({.lr = -1}));
  CHECK_REFUSED("beta2", with_adamw({.beta2 = 1}));
  CHECK_REFUSED("eps", with_adamw({.eps = test::nan}));
  CHECK_REFUSED("nesterov needs a momentum", with_sgd({.nesterov = true}));

  test::one_tensor<lp::fp32, lp::sgd> run(1, 1, {});
  CHECK_REFUSED("clip_norm", run.step(1, {.clip_norm = -1}));
  run.opt.rule().lr = test::nan;
  CHECK_REFUSED("sgd: lr", run.step(1));
  CHECK(run.mean_weight() == 1);
}
