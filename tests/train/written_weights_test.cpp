// Whoever wrote a weight, the optimizer goes on from it.
#include <algorithm>
#include <cmath>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"

TEST_CASE_TEMPLATE("weights that are loaded into a layer survive the next step", P, PRESETS,
                   LEAN_POLICIES) {
  const test::temporary_file file;
  const std::vector<float> pretrained = {5};
  lp::save(file.path(), lp::named("fc.weight", lp::view(pretrained, 1, 1)));
  nn::linear<P, test::executor> fc("fc", 1, 1, {.bias = false});
  fc.weight().fill(1);
  test::optimizer<P, lp::adamw> opt({.weight_decay = 0});
  fc.add_to(opt);

  lp::load(file.path(), fc);
  CHECK(opt.get_weights("fc.weight") == pretrained);
  opt.step();
  CHECK(test::values_of(fc.weight().values()) == pretrained);
}

TEST_CASE_TEMPLATE("a step, save and get_weights start from what was written in mid-run", P,
                   PRESETS, LEAN_POLICIES) {
  using weight = typename P::weight;
  constexpr lp::index_t size = 3001;
  test::random draw(35);
  test::one_tensor<P, lp::adamw> run(size, 0, {.lr = 0}, {.initial = 1});
  const auto exact = draw.values<float>(size, 8);
  run.opt.set_weights("w", std::vector(exact.begin(), exact.end()));
  const std::vector<float> before = run.opt.get_weights("w");

  // Every second one, with values of all sizes.
  for (std::size_t i = 0; i < size; i += 2)
    run.w[i] =
        weight(std::ldexp(i % 3 == 0 ? 1 : draw.real(), static_cast<int>(draw.between(-9, 4))));
  run.w[0] = weight(0);
  const auto written = run.w;
  const std::vector<float> known = run.opt.get_weights("w");
  int wrong = 0;
  for (std::size_t i = 0; i < size; ++i) {
    // A split master or a compensation may keep what lies below the new weight's last place.
    const float slack = std::abs(written[i]) * 0x1p-8F + 0x1p-25F;
    wrong +=
        (i % 2 == 0 ? std::abs(known[i] - written[i]) <= slack : known[i] == before[i]) ? 0 : 1;
  }
  CHECK(wrong == 0);

  const test::temporary_file file;
  lp::save(file.path(), run.opt);
  test::one_tensor<P, lp::adamw> loaded(size, 7, {.lr = 0});
  lp::load(file.path(), loaded.opt);
  CHECK(test::largest_difference(loaded.w, written) == 0);
  std::vector<float> in_float(size);
  lp::load(file.path(), lp::named("w", in_float));
  CHECK(test::largest_difference(in_float, known) < 0.04);

  run.step(1);
  CHECK(test::largest_difference(run.w, written) == 0);
}

TEST_CASE_TEMPLATE("two optimizers take turns on one array", P, lp::mixed_bf16, lp::mixed_fp16) {
  test::one_tensor<P, lp::sgd> first(1, 0, {.lr = 1}, {.initial = 1});
  const auto g = test::filled<typename P::gradient>(1, 2);
  test::optimizer<P, lp::sgd> second({.lr = 1}, {.initial = 1});
  second.add("w", lp::view(first.w), lp::view(g));
  for (int step = 0; step < 10; ++step) first.step(1), second.step();
  CHECK(first.mean_weight() == -30);
}

namespace {

template <class P, class Rule>
void check_non_finite_weights() {
  using weight = typename P::weight;
  for (const float bad : {test::nan, test::infinity, -test::infinity}) {
    test::one_tensor<P, Rule> run(40, 1, {.lr = 0.1F, .weight_decay = 0.1F}, {.initial = 1});
    run.step(1);
    run.w[3] = weight(bad);
    CHECK(run.step(1).applied());
    CHECK(test::same_number(float{run.w[3]}, bad));
    CHECK(test::same_number(run.opt.get_weights("w")[3], bad));
    // Neither its neighbours nor its own moments have suffered.
    run.w[3] = run.w[4];
    run.step(1);
    CHECK(test::largest_difference(run.w, test::filled<float>(40, 0.7F)) < 0.08);
  }
}

}  // namespace

TEST_CASE_TEMPLATE("a weight that is not finite stays so, and spoils nothing", P, PRESETS,
                   LEAN_POLICIES) {
  check_non_finite_weights<P, lp::adamw>();
}

TEST_CASE("nor under rules that mix the weight into the gradient or the step size") {
  check_non_finite_weights<lp::mixed_bf16, lp::sgd>();
  check_non_finite_weights<lp::mixed_bf16, lp::adafactor>();
}

TEST_CASE("a layer that is frozen to fp8 follows its weights, whoever writes them") {
  const auto x = test::filled<lp::bfloat16>(1, 1);
  nn::linear<lp::mixed_bf16, test::executor> fc("fc", 1, 1, {.bias = false});
  const auto output = [&] { return test::values_of(fc.forward(lp::view(x, 1, 1)))[0]; };
  fc.weight().fill(1);
  fc.forward(lp::view(x, 1, 1), lp::phase::calibration);
  fc.freeze_to_fp8();
  CHECK(output() == 1);
  fc.weight().fill(2);
  CHECK(output() == 2);

  const test::temporary_file file;
  const std::vector<float> pretrained = {4};
  lp::save(file.path(), lp::named("fc.weight", lp::view(pretrained, 1, 1)));
  lp::load(file.path(), fc.weight());
  CHECK(output() == 4);

  test::optimizer<lp::mixed_bf16, lp::sgd> opt;
  fc.add_to(opt);
  opt.set_weights("fc.weight", {1024});
  CHECK(output() == 1024);
  lp::load(file.path(), opt);
  CHECK(output() == 4);
  const auto weights = fc.weight().values();
  CHECK(output() == 4);
  test::set_element(weights.data(), 8);
  CHECK(output() == 8);
}

TEST_CASE("an optimizer refuses the weights of a layer that is gone") {
  test::optimizer<lp::fp32, lp::sgd> opt;
  nn::linear<lp::fp32, test::executor>("fc", 1, 1).add_to(opt);
  CHECK_REFUSED("the layer that owned 'fc.weight' has been destroyed", opt.step());
  CHECK_REFUSED("has been destroyed", opt.get_weights("fc.bias"));
}
