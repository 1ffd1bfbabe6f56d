#include <string>

#include "support/training.hpp"

namespace {

// The tensors "0" to "3", of one weight each.
template <class Rule>
struct four_weights {
  test::vector<lp::bfloat16> w = test::filled<lp::bfloat16>(4, 1);
  test::vector<lp::bfloat16> g = test::filled<lp::bfloat16>(4, 1);
  test::optimizer<lp::mixed_bf16, Rule> opt;

  explicit four_weights(const Rule& rule) : opt(rule, {}, test::exec()) {
    for (std::size_t i = 0; i < 4; ++i)
      opt.add(std::to_string(i), lp::view(&w[i], 1), lp::view(&g[i], 1));
  }

  bool are(const std::vector<float>& expected) const {
    return test::largest_difference(w, expected) == 0;
  }
};

}  // namespace

TEST_CASE("a gradient may move between steps, and its old place may become weights") {
  four_weights<lp::sgd> run({.lr = 0.25F});
  auto moved = test::filled<lp::bfloat16>(2, 2);
  run.opt.step();
  run.opt.set_gradient("1", lp::view(moved.data(), 1));
  CHECK(run.opt.step().applied());
  CHECK(run.are({0.5F, 0.25F, 0.5F, 0.5F}));

  run.opt.add("4", lp::view(&run.g[1], 1), lp::view(&moved[1], 1));
  CHECK_REFUSED("overlaps", run.opt.add("5", lp::view(moved.data(), 1), lp::view(&moved[1], 1)));
  CHECK_REFUSED("'1' overlaps weights", run.opt.set_gradient("1", lp::view(run.w.data(), 1)));
  CHECK_REFUSED("'1' must be contiguous with shape [1]",
                run.opt.set_gradient("1", lp::view(moved)));
  const auto floats = test::filled<float>(1, 0);
  CHECK_REFUSED("'1' must keep its type", run.opt.set_gradient("1", lp::view(floats)));
}

TEST_CASE("groups have their own rate and decay, which may change, and share one norm") {
  four_weights<lp::sgd> run({.lr = 0.25F, .weight_decay = 1});
  const lp::group_id slow = run.opt.add_group({.lr_factor = 0.5F});
  const lp::group_id apart = run.opt.add_group({.lr = 1, .weight_decay = 0});
  run.opt.set_group("0", slow);
  run.opt.set_group("2", apart);
  run.opt.set_group("3", slow);
  CHECK(run.opt.step().grad_norm() == 2);
  CHECK(run.are({0.75F, 0.5F, 0, 0.75F}));

  const auto rate = test::filled<float>(1, 2);
  run.opt.read_lr_from(rate.data());
  run.opt.group(slow).weight_decay = 0;
  run.opt.step();
  CHECK(run.are({-0.25F, -2.5F, -1, -0.25F}));

  CHECK_REFUSED("there is no group 3", run.opt.set_group("1", lp::group_id{3}));
  CHECK_REFUSED("lr_factor must", run.opt.add_group({.lr_factor = -1}));
  run.opt.group(apart).lr = test::nan;
  CHECK_REFUSED("optimizer group: lr must", run.opt.step());
}

TEST_CASE("a frozen tensor and one with no gradient are neither read nor changed") {
  four_weights<lp::sgd> run({.lr = 0.25F, .weight_decay = 1});
  run.opt.freeze("0");
  run.opt.no_gradient("1");
  run.opt.set_group("3", run.opt.add_group({.frozen = true}));
  run.g[0] = run.g[1] = run.g[3] = lp::bfloat16(test::nan);
  CHECK(run.opt.step().grad_norm() == 1);
  CHECK(run.are({1, 1, 0.5F, 1}));
  CHECK(run.opt.step().culprit() == "1");
  run.opt.unfreeze("0");
  CHECK(run.opt.step().culprit() == "0");
  CHECK_REFUSED("freeze: there is no tensor '4'", run.opt.freeze("4"));
}

TEST_CASE("a tensor that joins late starts with the step of a new one") {
  four_weights<lp::adamw> run({.lr = 0.125F, .weight_decay = 0});
  auto w = test::filled<lp::bfloat16>(1024, 1);
  const auto g = w;
  const std::size_t before = run.opt.bytes();
  const lp::group_id late = run.opt.add_group({.frozen = true});
  run.opt.add("thawed", lp::view(w.data(), 1000), lp::view(g.data(), 1000), late);
  CHECK(run.opt.bytes() - before < 8100);  // no moments yet
  for (const float gradient : {1.0F, test::nan, 1.0F, 1.0F}) {
    run.g[0] = lp::bfloat16(gradient);
    run.opt.step();
  }
  run.opt.group(late).frozen = false;
  run.opt.add("added", lp::view(&w[1000], 24), lp::view(g.data(), 24));
  run.opt.step();
  CHECK(test::same_numbers(w, test::filled<lp::bfloat16>(1024, 0.875F)));
}

TEST_CASE("1024 micro-batches of gradient 1 in bfloat16 sum to 1024") {
  test::one_tensor<lp::mixed_bf16, lp::sgd> run(9, 0, {.lr = 1});
  std::ranges::fill(run.g, lp::bfloat16(1));
  for (int batch = 0; batch < 1024; ++batch) run.opt.accumulate();
  CHECK(run.opt.step().grad_norm() == 3 * 1024);
  CHECK(run.mean_weight() == -1024);
  run.step(8);
  CHECK(run.mean_weight() == -1032);
}

TEST_CASE("micro-batches have weights, may lack gradients, and are forgotten after a skip") {
  four_weights<lp::sgd> run({.lr = 1, .weight_decay = 1});
  run.g[0] = lp::bfloat16(test::infinity);
  run.opt.accumulate();
  run.g[0] = lp::bfloat16(1);
  run.opt.accumulate();
  CHECK(run.opt.step().culprit() == "0");

  for (const char* absent : {"1", "2"}) {
    run.opt.no_gradient(absent);
    run.opt.no_gradient("3");
    run.opt.accumulate(0.25F);
  }
  run.opt.step();
  CHECK(run.are({-0.5F, -0.25F, -0.25F, 1}));
  CHECK_REFUSED("the weight must", run.opt.accumulate(test::nan));
}
