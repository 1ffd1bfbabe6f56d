// Steps that must not be taken, for other reasons than a gradient that is not finite.
#include <algorithm>
#include <cstdint>
#include <string>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

namespace {

constexpr bool is_on_host = lp::detail::backend<test::executor>::is_host_memory;

struct falling_scaler {
  struct state {
    float scale;
  };
  static state start(const lp::scaler_settings& /*settings*/) { return {1}; }
  LOWPREC_HOST_DEVICE static void update(state& now, const lp::scaler_settings& /*settings*/,
                                         lp::gradient_range /*gradients*/) {
    now.scale -= 1;
  }
  LOWPREC_HOST_DEVICE static bool is_at_floor(const state& /*now*/,
                                              const lp::scaler_settings& /*settings*/) {
    return false;
  }
};

struct with_falling_scale : lp::fp32 {
  using scaler = falling_scaler;
};

// Its whole change is computed once for a step.
struct rate_in_terms {
  float lr = 1;
  float weight_decay = 0;
  static constexpr int moments = 0;

  LOWPREC_HOST_DEVICE float at_step(std::int64_t /*step*/) const { return lr + weight_decay; }

  template <class Lane>
  LOWPREC_LANEWISE Lane apply(const Lane& /*weight*/, const Lane& /*gradient*/,
                              Lane (&/*moment*/)[1], float change) const {
    return change;
  }
};

}  // namespace

TEST_CASE("a bad rate in memory skips the step, and the report says so") {
  for (const float bad : {test::nan, -1.0F, test::infinity}) {
    test::one_tensor<lp::mixed_fp16, lp::sgd> run(3, 1, {}, {.initial = 8});
    test::one_tensor<lp::fp32, lp::sgd> other(3, 1, {});
    auto rate = test::filled<float>(1, bad);
    run.opt.read_lr_from(rate.data());
    CHECK(run.step(8).culprit() == "the learning rate (read_lr_from)");
    other.opt.rule().weight_decay = 1;
    CHECK(lp::step({}, other.opt, run.opt).culprit() == "the learning rate (read_lr_from)");
    CHECK(run.step(8).stuck());
    CHECK((run.mean_weight() == 1 && other.mean_weight() == 1 && run.opt.loss_scale() == 8));
    rate[0] = 1;
    CHECK((run.step(8).applied() && run.mean_weight() == 0));
  }
}

TEST_CASE("so does a scale that a user's scaler has spoilt") {
  test::one_tensor<with_falling_scale, lp::sgd> run(3, 1, {.lr = 1});
  CHECK(run.step(1).applied());
  CHECK(run.step(0).culprit() == "the loss scale");
  CHECK(run.step(1).culprit() == "the loss scale");
  CHECK(run.mean_weight() == 0);
}

TEST_CASE("a borrowed scaler that nobody updates is stuck, and one that is updated seldom is not") {
  lp::scaler<lp::dynamic_scaler, test::executor> scaler;
  auto w = test::filled<lp::half>(1, 0);
  const auto g = test::filled<lp::half>(1, test::infinity);
  test::optimizer<lp::mixed_fp16, lp::sgd> opt({}, scaler);
  opt.add("w", lp::view(w), lp::view(g));
  for (int step = 1; step <= 50; ++step) {
    CHECK_FALSE(opt.step().stuck());
    if (step % 5 == 0) scaler.update();
  }
  for (int step = 0; step < 99; ++step) opt.step();
  CHECK(opt.step().stuck());
}

TEST_CASE("a report does not tell of a later step") {
  test::one_tensor<lp::fp32, lp::sgd> run(1, 0, {});
  const auto first = run.step(test::nan);
  run.step(1);
  if (is_on_host) {
    CHECK((!first.applied() && first.culprit() == "w"));
  } else {
    CHECK_REFUSED("a later step has replaced it", first.applied());
  }
}

TEST_CASE("a last micro-batch that was not accumulated is not lost in silence") {
  test::one_tensor<lp::mixed_bf16, lp::sgd> run(8200, 0, {.lr = 1});
  std::ranges::fill(run.g, lp::bfloat16(1));
  run.opt.accumulate();
  run.g[8199] = lp::bfloat16(2);
  if (is_on_host) {
    CHECK_REFUSED("the gradient of 'w' changed after the last accumulate", run.opt.step());
  } else {
    CHECK(run.opt.step().culprit() == "a micro-batch that was not accumulated");
    run.opt.accumulate();  // a skip clears the sums
  }
  CHECK(run.mean_weight() == 0);

  run.opt.accumulate();
  CHECK(run.step(0).applied());  // clearing the gradients is no micro-batch
  CHECK(run.w[0] == -2.0F);
}

TEST_CASE("sums of micro-batches outlast a change of the scale, and of the policy") {
  lp::scaler<lp::dynamic_scaler, test::executor> scaler({.growth_interval = 1});
  auto w = test::filled<lp::half>(1, 0);
  auto g = test::filled<lp::half>(1, 0.25F * 65536);
  test::optimizer<lp::mixed_fp16, lp::sgd> opt({.lr = 1}, scaler);
  opt.add("w", lp::view(w), lp::view(g));
  opt.accumulate();

  const test::temporary_file file;
  lp::save(file.path(), opt);
  test::one_tensor<lp::mixed_bf16, lp::sgd> unscaled(1, 0, {.lr = 1});
  lp::load(file.path(), unscaled.opt);
  unscaled.opt.step();
  CHECK(unscaled.mean_weight() == -0.25);

  scaler.inspect(lp::view(g));
  scaler.update();
  g[0] = lp::half(0.25F * opt.loss_scale());
  opt.accumulate();
  CHECK(opt.step().grad_norm() == 0.5);
  CHECK((w[0] == -0.5F && opt.loss_scale() == 131072));
}

TEST_CASE("at_step sees the settings that its tensor steps with") {
  test::one_tensor<lp::fp32, rate_in_terms> run(1, 0, {});
  auto w = test::filled<float>(1, 0);
  run.opt.add("grouped", lp::view(w), lp::view(run.g),
              run.opt.add_group({.lr_factor = 2, .weight_decay = 100}));
  const auto rate = test::filled<float>(1, 3);
  run.opt.read_lr_from(rate.data());
  run.opt.step();
  CHECK((run.w[0] == 3 && w[0] == 106));
}
